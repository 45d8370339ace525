"""Fingerprints: a perceptual hash of the field of view, as 8 x 8 sine transform coefficients.

A fingerprint is an ``(8, 8)`` float32 array, indexed by vertical and horizontal frequency. It has
unit norm, so it is invariant to brightness. A flip changes only the coefficients' signs, a rotation
by 90 degrees transposes them, and a slight crop is approximately a linear map of them.
"""

import base64
from functools import lru_cache

import cv2
import numpy as np

from mmpolyp.data.fov.field_of_view import detect_fov_box
from mmpolyp.data.io.images import read_downscaled_image, read_image_size
from mmpolyp.data.video.reader import Video
from mmpolyp.utils.files import PathLike, write_atomically
from mmpolyp.utils.progress import track_progress

FINGERPRINT_SIZE = 8  # frequencies on each axis
FREQUENCIES = np.arange(1, FINGERPRINT_SIZE + 1)  # half periods across the image
# High frequencies are weak in endoscopy, yet they distinguish one view of a lumen from another.
FREQUENCY_WEIGHTS = np.hypot(FREQUENCIES[:, None], FREQUENCIES).astype(np.float32)
_MARGIN_FRACTION = 0.05  # of the width or height, ignored at each edge, where the black border is
_MAX_BLANK_NORM = 0.25  # grey levels; an image with weaker coefficients matches no other
_MIN_DECODED_SIZE = 56  # pixels on the shorter edge, to which a JPEG may be downscaled
_FRAME_SAMPLE_SIZE = (128, 128)  # of a video frame's field of view
_INT8_SCALE = 127  # quantises a coefficient, which is in [-1, 1]


@lru_cache(maxsize=1024)
def build_sine_basis(length: int, start: float = 0, end: float = 1) -> np.ndarray:
    """Return the ``(8, length)`` float32 windowed sine basis for an axis of ``length`` pixels.

    It spans the interval from ``start`` to ``end``, which are fractions of the axis. The array is
    cached, and must not be modified.
    """
    positions = ((np.arange(length) + 0.5) / length - start) / (end - start)
    inner_positions = np.clip((positions - _MARGIN_FRACTION) / (1 - 2 * _MARGIN_FRACTION), 0, 1)
    sines = np.sin(np.pi * FREQUENCIES[:, None] * inner_positions)
    window = sines[0]
    return (sines * window / length).astype(np.float32)


def compute_grey_fingerprint(grey: np.ndarray) -> np.ndarray:
    """Return the fingerprint of a field of view, or zeros if it is blank.

    Args:
        grey: A ``(height, width)`` uint8 image that is already cropped to the field of view.
    """
    height, width = grey.shape
    centred = grey - np.float32(cv2.mean(grey)[0])
    coefficients = build_sine_basis(height) @ centred @ build_sine_basis(width).T
    coefficients = coefficients * FREQUENCY_WEIGHTS
    coefficients[0, 0] = 0  # the brightness term
    norm = np.linalg.norm(coefficients)
    return coefficients / norm if norm > _MAX_BLANK_NORM else np.zeros_like(coefficients)


def compute_fingerprint(image: np.ndarray) -> np.ndarray:
    """Return the fingerprint of the field of view of a ``(height, width, 3)`` uint8 BGR image."""
    x1, y1, x2, y2 = detect_fov_box(image)
    return compute_grey_fingerprint(cv2.cvtColor(image[y1:y2, x1:x2], cv2.COLOR_BGR2GRAY))


def fingerprint_file(path: PathLike, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return the ``(8, 8)`` float32 fingerprint of an image file.

    Args:
        size: The image's width and height, if known. It saves reading the header.

    Raises:
        MMPolypError: If the file cannot be read.
    """
    return compute_fingerprint(
        read_downscaled_image(path, min(size or read_image_size(path)) / _MIN_DECODED_SIZE)
    )


def pack_fingerprint(coefficients: np.ndarray) -> bytes:
    """Quantise a fingerprint to the 64 int8 values that a pool stores."""
    return (_INT8_SCALE * coefficients).round().astype(np.int8).tobytes()


def _unpack_fingerprints(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, FINGERPRINT_SIZE, FINGERPRINT_SIZE) / np.float32(_INT8_SCALE)


def read_packed_fingerprints(path: PathLike) -> np.ndarray:
    """Read a file of concatenated packed fingerprints as ``(n, 8, 8)`` float32."""
    return _unpack_fingerprints(np.fromfile(path, np.int8))


def write_recording_fingerprints(video_path: PathLike, output_path: PathLike) -> None:
    """Write the packed fingerprint of every decodable frame of a recording."""
    video = Video(video_path)
    with write_atomically(output_path) as temporary_path, temporary_path.open('wb') as file:
        for frame in track_progress(video, 'Fingerprinting frames', video.frame_count):
            grey = frame.sample_grey(detect_fov_box(frame), _FRAME_SAMPLE_SIZE)
            file.write(pack_fingerprint(compute_grey_fingerprint(grey)))


def format_fingerprint(coefficients: np.ndarray) -> str:
    """Return a fingerprint as Base64 text, for a JSON file."""
    return base64.b64encode(pack_fingerprint(coefficients)).decode()


def parse_fingerprint(text: str) -> np.ndarray:
    """Invert ``format_fingerprint``. Raise ``ValueError`` if ``text`` is not its result."""
    [coefficients] = _unpack_fingerprints(np.frombuffer(base64.b64decode(text), np.int8))
    return coefficients
