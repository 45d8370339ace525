"""Reading DICOM files from a hospital archive (PACS): stills, multi-frame series and video.

Only pixels and timing are read. Tags that identify the patient are never returned.
"""

import io
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np

from mmpolyp.data.io.bit_depth import BIT_DEPTH_SAMPLE_COUNT, MAX_BIT_DEPTH, infer_bit_depth
from mmpolyp.data.io.colour_matrix import build_colour_matrix
from mmpolyp.utils.errors import MMPolypError, summarise_exception
from mmpolyp.utils.files import PathLike

DICOM_SUFFIXES = frozenset({'.dcm', '.dicom'})
_PREAMBLE_BYTES = 128
_MAGIC = b'DICM'  # follows the preamble
_PIXEL_DATA_HEADER_BYTES = 12
_ITEM_TAG = b'\xfe\xff\x00\xe0'  # starts the header of a fragment, and is followed by its length
_ITEM_HEADER_BYTES = 8
_SIGNATURE_BYTES = 3  # with which every compressed frame of a file starts, such as JPEG's FF D8 FF


@dataclass(frozen=True, kw_only=True)
class DicomHeader:
    """The tags of a DICOM file that describe its frames.

    Attributes:
        frame_count: 0 for a file without pixels, such as a report or an index.
        fps: The frame rate, or None if no tag gives one.
        frame_times: Each frame's time in seconds. Empty if the times follow from ``fps``.
        pixel_aspect_ratio: A pixel's width over its height.
        has_embedded_video: Whether the pixel data is an MPEG-2, H.264 or HEVC stream.
    """

    frame_count: int
    fps: float | None
    frame_times: tuple[float, ...]
    pixel_aspect_ratio: float
    has_embedded_video: bool

    @property
    def is_recording(self) -> bool:
        """Whether the file holds a video stream or several frames."""
        return self.has_embedded_video or self.frame_count > 1


def has_dicom_magic(data: bytes) -> bool:
    """Return whether ``data`` starts with DICOM's preamble and magic number."""
    return data.startswith(_MAGIC, _PREAMBLE_BYTES)


def read_dicom_header(path: PathLike) -> DicomHeader | None:
    """Return the header of a DICOM file, or None if ``path`` is not a readable one.

    The suffix is ignored, since archives export files without one.
    """
    with suppress(OSError, ValueError, MMPolypError):
        status = os.stat(path)
        return _read_header_cached(os.fspath(path), status.st_size, status.st_mtime_ns)
    return None


@lru_cache(maxsize=1024)  # a COCO file names its video once for each frame
def _read_header_cached(path: str, *_cache_key: int) -> DicomHeader | None:
    if not os.path.isfile(path):  # opening a named pipe would block
        return None
    with open(path, 'rb') as file:
        if not has_dicom_magic(file.read(_PREAMBLE_BYTES + len(_MAGIC))):
            return None
    with _use_pydicom(path) as pydicom:
        tags = pydicom.dcmread(path, stop_before_pixels=True)
        frame_count = int(tags.get('NumberOfFrames') or 1) if 'Rows' in tags else 0
        # Each value is the interval since the previous frame, so the first is meaningless.
        intervals_ms = _get_tag_values(tags, 'FrameTimeVector', frame_count)[1:]
        if intervals_ms:
            mean_interval_ms = sum(intervals_ms) / len(intervals_ms)
        else:
            mean_interval_ms = float(tags.get('FrameTime') or 0)
        times_ms = accumulate(intervals_ms, initial=0) if any(intervals_ms) else ()
        nominal_fps = tags.get('CineRate') or tags.get('RecommendedDisplayFrameRate') or None
        pixel_height, pixel_width = _get_tag_values(tags, 'PixelAspectRatio', 2) or (1, 1)
        transfer_syntax = tags.file_meta.TransferSyntaxUID
        return DicomHeader(
            frame_count=frame_count,
            fps=1000 / mean_interval_ms if mean_interval_ms > 0 else nominal_fps,
            frame_times=tuple(time_ms / 1000 for time_ms in times_ms),
            pixel_aspect_ratio=(
                pixel_width / pixel_height if min(pixel_width, pixel_height) > 0 else 1
            ),
            has_embedded_video=transfer_syntax in pydicom.uid.MPEGTransferSyntaxes,
        )


def _get_tag_values(tags: Any, name: str, expected_count: int) -> list[float]:
    """Return the values of a multi-valued tag, or ``[]`` unless it has ``expected_count``."""
    is_complete = expected_count > 1 and name in tags and expected_count == tags[name].VM
    return list(map(float, tags[name].value)) if is_complete else []


def iter_dicom_images(path: PathLike, indices: Iterable[int]) -> Iterator[np.ndarray]:
    """Yield the frames at ``indices`` as ``(height, width, 3)`` uint8 BGR.

    Raises:
        MMPolypError: If a frame cannot be decoded. For embedded video, use ``Video``.
    """
    with _use_pydicom(path) as pydicom:
        tags, inferred_depth = pydicom.dcmread(path, stop_before_pixels=True), 0
        for pixels, colour_space in _iter_samples(path, tags, indices):
            bit_depth = tags.BitsStored
            if colour_space == 'PALETTE COLOR':
                pixels = pydicom.pixels.apply_color_lut(pixels, tags)[..., :3]
                bit_depth = 8 * pixels.itemsize
            elif bit_depth == MAX_BIT_DEPTH and 'YBR' not in colour_space:
                bit_depth = inferred_depth = inferred_depth or _infer_file_bit_depth(path, tags)
            pixels = cv2.convertScaleAbs(pixels, alpha=255 / (2**bit_depth - 1))
            if pixels.ndim == 2:
                is_inverted = colour_space == 'MONOCHROME1'  # 0 is white
                yield cv2.cvtColor(255 - pixels if is_inverted else pixels, cv2.COLOR_GRAY2BGR)
            elif colour_space.startswith('YBR_FULL'):
                is_full_range = 'PARTIAL' not in tags.PhotometricInterpretation
                yield cv2.transform(pixels, build_colour_matrix(is_full_range))
            else:
                yield cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)


def _infer_file_bit_depth(path: PathLike, tags: Any) -> int:
    frame_count, max_value = int(tags.get('NumberOfFrames') or 1), 0
    indices = range(0, frame_count, -(-frame_count // BIT_DEPTH_SAMPLE_COUNT))
    with suppress(ValueError):  # a truncated file lacks its last frames
        for pixels, _ in _iter_samples(path, tags, indices):
            max_value = max(max_value, pixels.max())
    return infer_bit_depth(max_value)


def _iter_samples(
    path: PathLike, tags: Any, indices: Iterable[int]
) -> Iterator[tuple[np.ndarray, str]]:
    """Yield the stored samples of the frames at ``indices``, with their colour space.

    ``YBR_PARTIAL`` is reported as ``YBR_FULL``, which has the same layout and is known to pydicom.
    """
    from pydicom import dcmread, encaps, pixels, uid

    syntax = tags.file_meta.TransferSyntaxUID
    colour_space = tags.PhotometricInterpretation.replace('PARTIAL', 'FULL').replace('420', '422')
    options = {'raw': True, 'photometric_interpretation': colour_space}
    if not syntax.is_compressed:
        source = dcmread(path) if syntax.is_deflated else os.fspath(path)
        for samples in pixels.iter_pixels(source, indices=indices, **options):
            yield samples, colour_space
        return
    options = pixels.as_pixel_options(tags, number_of_frames=1, **options)
    options.pop('extended_offsets', None)
    decoder = pixels.get_decoder(syntax)
    # pydicom needs an optional package for these.
    use_ffmpeg = not decoder.is_available or (
        syntax == uid.JPEGExtended12Bit and tags.BitsStored > 8
    )
    with open(path, 'rb') as file:
        # pydicom would search from the first fragment for each frame.
        fragments = _list_fragments(file)
        starts = [i for i, item in enumerate(fragments) if item.signature == fragments[0].signature]
        for index in indices:
            if index >= len(starts):
                raise ValueError(f'frame {index} is missing')
            stop = starts[index + 1] if index + 1 < len(starts) else None
            data = b''.join(fragment.read(file) for fragment in fragments[starts[index] : stop])
            if use_ffmpeg:
                yield _decode_jpeg(data), colour_space
            else:
                samples, properties = decoder.as_array(encaps.encapsulate([data]), **options)
                yield samples, str(properties['photometric_interpretation'])


def _decode_jpeg(data: bytes) -> np.ndarray:
    """Return the samples of a lossless JPEG, a 12-bit JPEG or a JPEG-LS frame, using FFmpeg."""
    import av

    decoder: Any = av.CodecContext.create('mjpeg', 'r')
    decoder.options = {'err_detect': 'explode'}  # or an unsupported scan gives a black frame
    try:
        [frame] = decoder.decode(av.Packet(data))
    except av.FFmpegError as error:
        raise ValueError(f'{error.strerror}; `pip install python-gdcm` may decode it') from None
    components = frame.format.components
    if frame.format.is_rgb:
        return frame.to_ndarray(format='rgb24' if components[0].bits == 8 else 'rgb48le')
    if len(components) > 1:
        raise ValueError(f'{frame.format.name} JPEG frames need `pip install python-gdcm`')
    # FFmpeg aligns greyscale samples at the most significant bit.
    return frame.to_ndarray() >> (components[0].bits - decoder.bits_per_raw_sample)


class _Fragment(NamedTuple):
    """An item of compressed pixel data, at ``offset`` in the file."""

    offset: int
    length: int
    signature: bytes

    def read(self, file: BinaryIO) -> bytes:
        file.seek(self.offset)
        if len(data := file.read(self.length)) < self.length:
            raise ValueError('the pixel data is truncated')
        return data


def _list_fragments(file: BinaryIO) -> list[_Fragment]:
    """Return the fragments of a DICOM file, up to its end or to the first damaged item header."""
    from pydicom import dcmread

    dcmread(file, stop_before_pixels=True)
    offset = file.tell() + _PIXEL_DATA_HEADER_BYTES
    items: list[_Fragment] = []
    while True:
        file.seek(offset)
        header = file.read(_ITEM_HEADER_BYTES + _SIGNATURE_BYTES)
        if not header.startswith(_ITEM_TAG):
            return items[1:]  # the first item is the offset table
        length = int.from_bytes(header[len(_ITEM_TAG) : _ITEM_HEADER_BYTES], 'little')
        items.append(_Fragment(offset + _ITEM_HEADER_BYTES, length, header[_ITEM_HEADER_BYTES:]))
        offset += _ITEM_HEADER_BYTES + length


class EmbeddedVideoStream(io.RawIOBase):
    """A read-only file object for the video stream in a DICOM file, which may be fragmented."""

    def __init__(self, path: PathLike) -> None:
        self._file = open(path, 'rb')  # noqa: SIM115
        with _use_pydicom(path):
            self._fragments = _list_fragments(self._file)
        # Where each fragment starts in the stream. The last offset is the stream's length.
        self._stream_offsets = [0, *accumulate(fragment.length for fragment in self._fragments)]
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        """Read at most ``size`` bytes, and never past the end of the current fragment."""
        index = bisect_right(self._stream_offsets, self._position) - 1
        if not 0 <= index < len(self._fragments):
            return b''
        remaining_bytes = self._stream_offsets[index + 1] - self._position
        self._file.seek(
            self._fragments[index].offset + self._position - self._stream_offsets[index]
        )
        data = self._file.read(remaining_bytes if size < 0 else min(size, remaining_bytes))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Set the position in the stream, and return it."""
        self._position = (0, self._position, self._stream_offsets[-1])[whence] + offset
        return self._position

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True. FFmpeg must seek in an MP4 that has its index at the end."""
        return True

    def close(self) -> None:
        """Close the DICOM file."""
        self._file.close()
        super().close()


@contextmanager
def _use_pydicom(path: PathLike) -> Iterator[Any]:
    """Import pydicom lazily and yield it. Any error becomes an ``MMPolypError`` about ``path``."""
    import pydicom.pixels

    try:
        yield pydicom
    except Exception as error:  # pydicom has no specific exception for a damaged file
        raise MMPolypError(f'{path}: unreadable DICOM ({summarise_exception(error)})') from None
