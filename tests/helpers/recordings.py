"""Writers of test recordings in many containers and codecs, built on PyAV and pydicom."""

import av
import pydicom.encaps

FPS = 25
EXPLICIT_VR_LITTLE_ENDIAN = '1.2.840.10008.1.2.1'
ENDOSCOPIC_IMAGE_STORAGE = '1.2.840.10008.5.1.4.1.1.77.1.1'


def write_test_video(
    path,
    images,
    codec='libx264',
    pix_fmt='yuv420p',
    options=None,
    configure_stream=None,
    **container_options,
):
    """Encode uint8 BGR ``images`` at ``FPS``, and return ``path``.

    ``options`` are the codec's. ``configure_stream`` is called with the stream before encoding.
    """
    with av.open(str(path), 'w', options=container_options) as container:
        stream = container.add_stream(codec, FPS, options or {})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt, stream.codec_context.bit_rate = pix_fmt, 2_000_000
        if configure_stream:
            configure_stream(stream)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, 'bgr24')))
        container.mux(stream.encode(None))
    return path


def truncate_file(path, fraction=0.6):
    """Truncate a file to ``fraction`` of its size, and return its original content."""
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * fraction)])
    return data


def write_dicom(path, pixel_data, transfer_syntax=EXPLICIT_VR_LITTLE_ENDIAN, **tags):
    """Write a DICOM file for the patient DOE^JANE, and return ``path``.

    ``pixel_data`` is bytes, a list of fragments to encapsulate, or None for a file without pixels.
    """
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.update({'SOPClassUID': ENDOSCOPIC_IMAGE_STORAGE, 'SOPInstanceUID': '1.2.3'})
    dataset.update({'PatientName': 'DOE^JANE', **tags})
    if isinstance(pixel_data, list):
        dataset.add_new('PixelData', 'OB', pydicom.encaps.encapsulate(pixel_data, has_bot=False))
        dataset['PixelData'].is_undefined_length = True
    elif pixel_data is not None:
        dataset.add_new('PixelData', 'OB', pixel_data)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_image_tags(image, **tags):
    """Return the DICOM tags of an 8-bit RGB image of this size, updated with ``tags``."""
    return {
        'Rows': image.shape[0],
        'Columns': image.shape[1],
        'SamplesPerPixel': 3,
        'PhotometricInterpretation': 'RGB',
        'PlanarConfiguration': 0,
        'BitsAllocated': 8,
        'BitsStored': 8,
        'PixelRepresentation': 0,
        **tags,
    }
