import io
import struct
import time
from pathlib import Path

import av
import cv2
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from helpers.recordings import make_image_tags, truncate_file, write_dicom, write_test_video
from mmpolyp.data.curation.pool_builder import make_pool
from mmpolyp.data.curation.summary import format_pool_summary
from mmpolyp.data.io.dicom import iter_dicom_images
from mmpolyp.data.io.images import encode_jpeg, read_image, read_image_size
from mmpolyp.data.sources.media_files import scan_source
from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.data.video.reader import Video
from mmpolyp.utils.errors import MMPolypError

IMAGES = [frame.image for frame in SyntheticClip(12, (160, 128))]
RGB_IMAGES = np.array(IMAGES)[..., ::-1]
SERIES_TAGS = make_image_tags(IMAGES[0], NumberOfFrames=12, FrameTime=40)
JPEG_OPTIONS = {
    'transfer_syntax': uid.JPEGBaseline8Bit,
    'PhotometricInterpretation': 'YBR_FULL_422',
}


def write_embedded_video(path, suffix, codec, transfer_syntax):
    stream = write_test_video(path.with_name(f'.stream.{suffix}'), IMAGES, codec).read_bytes()
    return write_dicom(path, [stream[:1000], stream[1000:]], transfer_syntax, **SERIES_TAGS)


def encode_lossless_jpeg(samples, precision):
    """Encode ``(height, width, channels)`` samples by ITU-T T.81, process 14, predictor 1."""
    height, width, channel_count = samples.shape
    samples = samples.astype(int)
    first_column = np.vstack([[2 ** (precision - 1)] * channel_count, samples[:-1, 0]])
    bits = ''
    for value in np.diff(samples, axis=1, prepend=first_column[:, None]).ravel().tolist():
        size = value.bit_length()  # its Huffman code is the same number in 5 bits
        bits += f'{size:05b}' + f'{(value - (value < 0)) % 2**size:0{size}b}'[:size]
    bits += '1' * (-len(bits) % 8)
    ids = range(1, channel_count + 1)
    segments = {
        0xFFC3: struct.pack('>BHHB', precision, height, width, channel_count)
        + b''.join(bytes([index, 0x11, 0]) for index in ids),
        0xFFC4: bytes([0, 0, 0, 0, 0, 17, *[0] * 11, *range(17)]),
        0xFFDA: bytes([channel_count, *(byte for index in ids for byte in (index, 0)), 1, 0, 0]),
    }
    header = b''.join(
        struct.pack('>HH', key, len(data) + 2) + data for key, data in segments.items()
    )
    scan = int(bits, 2).to_bytes(len(bits) // 8, 'big').replace(b'\xff', b'\xff\0')
    return b'\xff\xd8' + header + scan + b'\xff\xd9'


def write_fragmented_series(path):
    frames = list(map(encode_jpeg, IMAGES))
    fragments = [part for frame in frames for part in (frame[:1000], frame[1000:])]
    return write_dicom(path, fragments, **SERIES_TAGS | JPEG_OPTIONS)


RECORDING_WRITERS = {
    'deflated': lambda path: write_dicom(
        path, RGB_IMAGES.tobytes(), uid.DeflatedExplicitVRLittleEndian, **SERIES_TAGS
    ),
    'fragmented': write_fragmented_series,
    'uncompressed': lambda path: write_dicom(path, RGB_IMAGES.tobytes(), **SERIES_TAGS),
    'jpeg': lambda path: write_dicom(
        path, list(map(encode_jpeg, IMAGES)), **SERIES_TAGS | JPEG_OPTIONS
    ),
    'h264': lambda path: write_embedded_video(path, 'mp4', 'libx264', uid.MPEG4HP41F),
    'mpeg2': lambda path: write_embedded_video(path, 'ts', 'mpeg2video', uid.MPEG2MPMLF),
}


@pytest.mark.parametrize('write_recording', RECORDING_WRITERS.values(), ids=RECORDING_WRITERS)
def test_recording_yields_frames_and_times(tmp_path, write_recording):
    video = Video(write_recording(tmp_path / 'IM0001'))
    frames = list(video)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(12) / 25)
    assert cv2.absdiff(frames[7].to_bgr(), IMAGES[7]).mean() < 3.5
    assert len(video.sample()) > 4 and video.damage is None
    assert [frame.index for frame in video.iter_frames_from(10, frames[10].seek_point)] == [10, 11]


def test_reads_rgb_jpeg_and_12_bit_stills(tmp_path):
    tags = make_image_tags(IMAGES[0])
    rgb_path = write_dicom(tmp_path / 'a.dcm', RGB_IMAGES[0].tobytes(), **tags)
    np.testing.assert_array_equal(read_image(rgb_path), IMAGES[0])
    assert read_image_size(rgb_path) == (160, 128)
    jpeg_path = write_dicom(tmp_path / 'b.dcm', [encode_jpeg(IMAGES[0])], **tags | JPEG_OPTIONS)
    assert cv2.absdiff(read_image(jpeg_path), IMAGES[0]).mean() < 3
    grey = IMAGES[0][..., 1]
    tags |= {'SamplesPerPixel': 1, 'PhotometricInterpretation': 'MONOCHROME1'}
    tags |= {'BitsAllocated': 16, 'BitsStored': 12}
    grey_path = write_dicom(tmp_path / 'c.dcm', (4095 - grey.astype('<u2') * 16).tobytes(), **tags)
    assert cv2.absdiff(read_image(grey_path)[..., 0], grey).max() <= 1


@pytest.mark.parametrize('channel_count', [1, 3])
@pytest.mark.parametrize('precision', [8, 10, 12, 16])
def test_lossless_jpeg_needs_no_optional_package(tmp_path, channel_count, precision):
    rgb = RGB_IMAGES[0, 40:64, 40:72, :channel_count]
    data = encode_lossless_jpeg(np.round(rgb / 255 * (2**precision - 1)), precision)
    tags = make_image_tags(rgb, SamplesPerPixel=channel_count, BitsStored=precision)
    tags['BitsAllocated'] = 8 if precision == 8 else 16
    tags['PhotometricInterpretation'] = 'RGB' if channel_count == 3 else 'MONOCHROME2'
    image = read_image(write_dicom(tmp_path / 'a.dcm', [data], uid.JPEGLosslessSV1, **tags))
    np.testing.assert_array_equal(image[..., ::-1], np.broadcast_to(rgb, image.shape))


@pytest.mark.parametrize(
    ('name', 'reference_name', 'tolerance'),
    [
        ('SC_rgb_jpeg_gdcm', 'SC_rgb_rle', 0),
        ('SC_rgb_jls_lossy_line', 'SC_rgb_rle', 2),
        ('MR_small_jpeg_ls_lossless', 'MR_small', 0),
    ],
)
def test_files_of_other_encoders_match_their_originals(name, reference_name, tolerance):
    directory = Path(pydicom.__file__).parent / 'data/test_files'
    image, reference = (read_image(directory / f'{stem}.dcm') for stem in (name, reference_name))
    assert cv2.absdiff(image, reference).max() <= tolerance


@pytest.mark.parametrize('colour_space', ['YBR_FULL', 'YBR_PARTIAL_422', 'YBR_PARTIAL_420'])
def test_ybr_colours_match_ffmpeg(tmp_path, colour_space):
    image = np.full((16, 16, 3), (40, 90, 220), np.uint8)
    pixel_format = 'yuvj444p' if colour_space == 'YBR_FULL' else 'yuv444p'
    planes = av.VideoFrame.from_ndarray(image, 'bgr24').to_ndarray(format=pixel_format)
    y, cb, cr = planes[:, 0, 0].tolist()
    tags = make_image_tags(image, PhotometricInterpretation=colour_space)
    if colour_space == 'YBR_PARTIAL_420':
        jpeg = io.BytesIO()
        Image.new('YCbCr', (16, 16), (y, cb, cr)).save(jpeg, 'JPEG', quality=100)
        path = write_dicom(tmp_path / 'a.dcm', [jpeg.getvalue()], uid.JPEGBaseline8Bit, **tags)
    else:
        data = bytes([y, cb, cr] * 256 if colour_space == 'YBR_FULL' else [y, y, cb, cr] * 128)
        path = write_dicom(tmp_path / 'a.dcm', data, **tags)
    assert cv2.absdiff(read_image(path), image).max() <= 2


def test_series_without_offset_table_is_read_in_linear_time(tmp_path):
    image, durations = IMAGES[0][:8, :8], []
    for frame_count in 100, 1600:
        tags = make_image_tags(image, NumberOfFrames=frame_count) | JPEG_OPTIONS
        path = write_dicom(tmp_path / 'a.dcm', [encode_jpeg(image)] * frame_count, **tags)
        start_time = time.process_time()
        assert len(list(iter_dicom_images(path, range(frame_count)))) == frame_count
        durations.append((time.process_time() - start_time) / frame_count)
    assert durations[1] < 3 * durations[0]


def test_12_bit_data_declared_as_16_bit_is_scaled_uniformly(tmp_path):
    samples = RGB_IMAGES.astype('<u2') * 16
    samples[0] //= 32
    tags = SERIES_TAGS | {'BitsAllocated': 16, 'BitsStored': 16}
    frames = list(Video(write_dicom(tmp_path / 'a.dcm', samples.tobytes(), **tags)))
    assert frames[0].to_bgr().max() < 12
    assert cv2.absdiff(frames[7].to_bgr(), IMAGES[7]).mean() < 2
    truncate_file(tmp_path / 'a.dcm')
    assert len(list(Video(tmp_path / 'a.dcm'))) == 7


def test_series_applies_frame_time_vector_and_pixel_aspect_ratio(tmp_path):
    tags = make_image_tags(IMAGES[0], NumberOfFrames=3, FrameTimeVector=[0, 100, 400])
    video = Video(
        write_dicom(tmp_path / 'a.dcm', RGB_IMAGES[:3].tobytes(), PixelAspectRatio=[2, 3], **tags)
    )
    assert [frame.time for frame in video] == [0, 0.1, 0.5]
    assert (video.fps, video.width, video.height) == (4, 240, 128)


def test_still_with_uid_ending_in_video_suffix_is_listed_as_still(tmp_path):
    write_dicom(tmp_path / '1.2.840.264', RGB_IMAGES[0].tobytes(), **make_image_tags(IMAGES[0]))
    write_test_video(tmp_path / 'bare.h264', IMAGES).rename(tmp_path / 'bare.264')
    media = scan_source(tmp_path)
    assert (media.stills, media.recordings) == (['1.2.840.264'], ['bare.264'])


@pytest.mark.parametrize('encoding', ['uncompressed', 'jpeg'])
def test_truncated_files_are_reported(tmp_path, encoding):
    truncate_file(RECORDING_WRITERS[encoding](tmp_path / 'a.dcm'))
    video = Video(tmp_path / 'a.dcm')
    assert len(list(video)) == 7 and 'truncated' in video.damage
    truncate_file(
        write_dicom(tmp_path / 'b.dcm', RGB_IMAGES[0].tobytes(), **make_image_tags(IMAGES[0]))
    )
    with pytest.raises(MMPolypError, match='b.dcm: unreadable DICOM'):
        read_image(tmp_path / 'b.dcm')


def test_make_pool_reads_or_reports_every_archive_file(tmp_path):
    (archive := tmp_path / 'archive').mkdir()
    RECORDING_WRITERS['h264'](archive / '1.2.840.1')
    write_dicom(archive / 'IM0002', RGB_IMAGES[0].tobytes(), **make_image_tags(IMAGES[0]))
    write_dicom(archive / 'report.dcm', None)
    write_test_video(archive / 'a.flv', IMAGES[::-1])
    (archive / 'b.heic').write_text('unknown')
    media = scan_source(archive)
    assert (media.recordings, media.stills) == (['1.2.840.1', 'a.flv'], ['IM0002'])
    summary = make_pool(archive, archive / 'pool')
    assert [video['read'] for video in summary['videos']] == [12, 12, 1]
    assert 'report.dcm' in format_pool_summary(summary) and 'b.heic' in format_pool_summary(summary)
    assert make_pool(archive, archive / 'pool')['notes'] == summary['notes']
    assert not any(b'JANE' in path.read_bytes() for path in archive.glob('pool/**/*.*'))
