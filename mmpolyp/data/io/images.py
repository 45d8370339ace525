"""Reading and writing image files.

Images are ``(height, width, 3)`` uint8 BGR. The EXIF orientation is applied on reading, as it is by
viewers, labelling tools and OpenMMLab, so that boxes drawn on screen match the pixels.
"""

import io
import os
import struct
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from mmpolyp.data.io.bit_depth import infer_bit_depth
from mmpolyp.data.io.dicom import DICOM_SUFFIXES, has_dicom_magic, iter_dicom_images
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, write_atomically

NON_DICOM_IMAGE_SUFFIXES = frozenset({'.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp'})
IMAGE_SUFFIXES = NON_DICOM_IMAGE_SUFFIXES | DICOM_SUFFIXES
_TIFF_MAGIC = (b'II*\0', b'MM\0*')
_TRANSPOSING_EXIF_ORIENTATIONS = (5, 6, 7, 8)
_END_MARKERS = (b'\xff\xd9', b'IEND\xaeB`\x82')  # JPEG, PNG

_JPEG_SUFFIXES = ('.jpg', '.jpeg')
_DISPLAY_JPEG_QUALITY = 85  # 0 to 100
_JPEG_FLAGS_BY_DOWNSCALE_FACTOR = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_JPEG_MAGIC = b'\xff\xd8'
_JPEG_HEADER_BYTES = 1024  # read in search of the start-of-frame segment
# Marker and segment length; in a start-of-frame segment, then precision, height and width.
_JPEG_SEGMENT_HEADER = struct.Struct('>HHBHH')
_JPEG_MARKER_BYTES = 2
_JPEG_FRAME_MARKERS = (0xFFC0, 0xFFC2)  # baseline, progressive
_JPEG_SKIPPABLE_MARKERS = (0xFFE0, 0xFFDB, 0xFFC4, 0xFFFE)  # JFIF, quantisation, Huffman, comment


class ImageHeader(NamedTuple):
    """An image's stored ``(width, height)``, and its EXIF orientation from 1 to 8."""

    stored_size: tuple[int, int]
    orientation: int = 1

    @property
    def is_transposed(self) -> bool:
        """Whether the orientation swaps width and height."""
        return self.orientation in _TRANSPOSING_EXIF_ORIENTATIONS

    @property
    def size(self) -> tuple[int, int]:
        """The ``(width, height)`` of the image that ``read_image`` returns."""
        return self.stored_size[::-1] if self.is_transposed else self.stored_size


def read_image(path: PathLike, flags: int = cv2.IMREAD_COLOR) -> np.ndarray:
    """Read an image or a DICOM still as ``(height, width, 3)`` uint8 BGR.

    Greyscale is repeated in all channels, and alpha is dropped. A 16-bit file is scaled to 8 bits
    from its effective bit depth, since cameras store 10 or 12 bits in such files.

    Args:
        flags: OpenCV's ``IMREAD_`` flags. With any but the default, the result is OpenCV's, except
            for DICOM and for a TIFF that Pillow rejects.

    Raises:
        MMPolypError: If the file cannot be opened or decoded.
    """
    try:
        with open(path, 'rb', buffering=0) as file:
            data = file.read()
        if has_dicom_magic(data):
            return next(iter_dicom_images(path, [0]))
        image = _decode_malformed_tiff(data) if data.startswith(_TIFF_MAGIC) else None
        if image is None:
            image = _decode_with_opencv(np.frombuffer(data, np.uint8), flags)
    except OSError as error:
        raise MMPolypError(f'{path}: {error.strerror}') from None
    except (cv2.error, Image.DecompressionBombError):
        image = None
    if image is None:
        raise MMPolypError(f'{path}: not a readable image')
    return image


def _decode_with_opencv(data: np.ndarray, flags: int) -> np.ndarray | None:
    if flags != cv2.IMREAD_COLOR:
        return cv2.imdecode(data, flags)
    image = cv2.imdecode(data, flags | cv2.IMREAD_ANYDEPTH)
    if image is None or image.dtype == np.uint8:
        return image
    if image.dtype != np.uint16:
        return cv2.imdecode(data, flags)
    return (image >> (infer_bit_depth(image.max()) - 8)).astype(np.uint8)


def read_downscaled_image(path: PathLike, max_factor: float) -> np.ndarray:
    """Read an image as ``read_image`` does, but downscale a JPEG while decoding, which is faster.

    The factor is the largest of 1, 2, 4 and 8 up to ``max_factor``. Other formats keep their size.
    """
    if os.path.splitext(path)[1].lower() in _JPEG_SUFFIXES:
        for factor, flags in _JPEG_FLAGS_BY_DOWNSCALE_FACTOR.items():
            if factor <= max_factor:
                return read_image(path, flags)
    return read_image(path)


def _decode_malformed_tiff(data: bytes) -> np.ndarray | None:
    """Decode a TIFF that Pillow rejects to BGR. Return None for any other, or on failure.

    CVC-ClinicDB's files are tagged as greyscale but have three samples per pixel, of which OpenCV
    would keep only the red one.
    """
    try:
        Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        import av

        try:
            frames = av.CodecContext.create('tiff', 'r').decode(av.Packet(data))
            return np.ascontiguousarray(frames[0].to_ndarray(format='bgr24'))
        except (av.FFmpegError, IndexError):
            pass
    return None


def read_image_size(path: PathLike) -> tuple[int, int]:
    """Return the ``(width, height)`` of ``read_image(path)``, as ``read_image_header`` finds it."""
    return read_image_header(path).size


def read_image_header(path: PathLike) -> ImageHeader:
    """Read an image's header. A file without an end marker may be truncated, and is decoded too.

    Raises:
        MMPolypError: If the file is unreadable or truncated.
    """
    try:
        with open(path, 'rb', buffering=0) as file:
            jpeg_size = _parse_jpeg_size(file.read(_JPEG_HEADER_BYTES))
            file.seek(-max(map(len, _END_MARKERS)), os.SEEK_END)
            is_complete = file.read().endswith(_END_MARKERS)
        header = ImageHeader(jpeg_size) if jpeg_size else _read_header_with_pillow(path)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        height, width = read_image(path).shape[:2]
        return ImageHeader((width, height))
    if not is_complete:
        read_downscaled_image(path, max(_JPEG_FLAGS_BY_DOWNSCALE_FACTOR))
    return header


def _read_header_with_pillow(path: PathLike) -> ImageHeader:
    with Image.open(path) as image:
        exif = Image.Exif()
        # Not getexif(), which decodes a whole PNG, and applies XMP where OpenCV does not.
        exif.load(image.info.get('exif', b''))
        return ImageHeader(image.size, exif.get(ExifTags.Base.Orientation, 1))


def _parse_jpeg_size(header: bytes) -> tuple[int, int] | None:
    """Return the size of a JPEG without EXIF, such as a video frame; None for any other file.

    This is several times faster than Pillow.
    """
    offset = len(_JPEG_MAGIC)
    while header.startswith(_JPEG_MAGIC) and offset + _JPEG_SEGMENT_HEADER.size <= len(header):
        marker, length, _, height, width = _JPEG_SEGMENT_HEADER.unpack_from(header, offset)
        if marker in _JPEG_FRAME_MARKERS and width and height:
            return width, height
        if marker not in _JPEG_SKIPPABLE_MARKERS:
            break
        offset += _JPEG_MARKER_BYTES + length
    return None


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode a BGR image as a JPEG for display."""
    options = [cv2.IMWRITE_JPEG_QUALITY, _DISPLAY_JPEG_QUALITY]
    return cv2.imencode('.jpg', image, options)[1].tobytes()


def write_image(path: PathLike, image: np.ndarray, quality: int = 95) -> None:
    """Write a BGR image atomically, in the format that the suffix of ``path`` names.

    Args:
        quality: The JPEG quality, from 0 to 100. Other formats ignore it.

    Raises:
        MMPolypError: If the suffix is unsupported, or the image is too large for the format.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in NON_DICOM_IMAGE_SUFFIXES:
        raise MMPolypError(f'{path}: unsupported image suffix {suffix!r}; use .jpg or .png')
    options = [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix in _JPEG_SUFFIXES else []
    # Encoded in memory, because cv2.imwrite does not report a full disk.
    is_encoded, data = cv2.imencode(suffix, image, options)
    if not is_encoded:
        height, width = image.shape[:2]
        raise MMPolypError(f'{path}: an image of {width}x{height} pixels is too large for {suffix}')
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
