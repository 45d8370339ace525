"""Frame quality: detection of blurred, overexposed, blank, out-of-body and uninformative frames.

The thresholds were set on stills of Kvasir-SEG's training split, EDD2020 and the gastric polyp
set, all of which are informative, and on PolypGen's centres 1 to 4.

Images are ``(height, width, 3)`` uint8 BGR. Masks are ``(height, width)`` uint8, 0 or 255. HSV
values are OpenCV's: hue from 0 to 180, saturation and value from 0 to 255.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from mmpolyp.utils.resizing import resize_image

THUMBNAIL_SIZE = (128, 128)  # pixels; the thresholds of measure_frame_quality assume this size
# Why a frame may be dropped from a pool. Pools store these strings, and --keep takes them.
DROP_REASONS = ('near-copy', 'blurred', 'washed-out', 'blank', 'outside', 'unreadable')

_HsvRange = tuple[tuple[int, int, int], tuple[int, int, int]]  # lower and upper bound, inclusive

# Colour
_COLOUR_SAMPLE_SIZE = (32, 32)  # pixels
_MIN_LIT_VALUE = 30
_LIT_HSV_RANGE = ((0, 0, _MIN_LIT_VALUE), (180, 255, 255))
_MUCOSA_HSV_RANGES = (
    ((0, 40, _MIN_LIT_VALUE), (29, 255, 255)),  # red to yellow
    ((156, 40, _MIN_LIT_VALUE), (180, 255, 255)),  # pink to red
    ((30, 15, _MIN_LIT_VALUE), (94, 255, 255)),  # green, in narrow-band imaging
)
_DYE_HSV_RANGES = (((95, 30, _MIN_LIT_VALUE), (155, 255, 255)),)
_WHITE_BGR_RANGE = ((220, 220, 220), (255, 255, 255))
_MIN_LIT_FRACTION = 0.25  # of the field of view
_MAX_WHITE_FRACTION = 0.4  # of the field of view
_MIN_MUCOSA_FRACTION = 0.4  # of the lit area
_MIN_MUCOSA_OR_DYE_FRACTION = 0.75  # of the lit area
_MAX_GREYSCALE_CHROMA = 5  # mean range of B, G and R, in grey levels; a grey room has more

# Texture of the green channel. Sharpness is its mean absolute Laplacian, in grey levels.
_RIM_KERNEL = np.ones((7, 7), np.uint8)  # erodes the mask, to exclude the field of view's edge
_MIN_CONTRAST = 3  # standard deviation, in grey levels
_MIN_SHARPNESS = 2.2
_MIN_SHARPNESS_PER_GREY_LEVEL = 0.035  # of the mean brightness; applies instead, if it is lower
_MIN_MENU_SHARPNESS = 4
_MIN_MENU_FLAT_FRACTION = 0.45  # of the field of view, with a Laplacian of exactly 0
_COLOUR_GRID_SIZE = (16, 16)  # cells

# Uninformative frames
_CENTRE_MARGIN_DIVISOR = 8  # the width or height over this is ignored at each edge
_CENTRE_SIZE = (96, 96)  # pixels
_MIN_NON_BLACK_LEVEL = 15  # grey levels
_SMOOTHING_SIZE, _SMOOTHING_SIGMA = (9, 9), 1.5  # pixels; the Gaussian before the Laplacian
# The absolute Laplacian of Gaussian, in grey levels, that counts as detail. Its upper quartile
# exceeds 0.53 in every lesion image, and is at most 0.34 in PolypGen's red-outs.
_MIN_DETAIL_RESPONSE = 0.45
_MIN_DETAIL_RESPONSE_PER_GREY_LEVEL = 0.004  # of the mean brightness; applies to dim images
_MIN_DETAIL_FRACTION = 0.25  # of the non-black pixels
# Light that has passed through the wall is deep orange. It fills up to 83% of a lesion image.
_RED_OUT_HSV_RANGE = ((0, 180, 170), (20, 255, 255))
_MAX_RED_OUT_FRACTION = 0.9  # of the non-black pixels


@dataclass(frozen=True)
class FrameQuality:
    """The quality measurements of one frame.

    Attributes:
        fault: ``'blurred'``, ``'washed-out'``, ``'blank'`` or ``'outside'``; None if it is usable.
        sharpness: The mean absolute Laplacian of the green channel, in grey levels.
        colour_grid: ``(16, 16, 3)`` uint8 mean BGR colours, for detecting a change of view.
        is_blue: Whether it counts as mucosa only if its blue is dye, and not a drape or a gown.
    """

    fault: str | None
    sharpness: float
    colour_grid: np.ndarray
    is_blue: bool

    @property
    def is_in_body(self) -> bool:
        """Whether the frame shows mucosa, even if blurred."""
        return self.fault in (None, 'blurred')

    def compute_max_difference(self, other: 'FrameQuality') -> float:
        """Return the largest difference between the two colour grids, in grey levels.

        Unlike the mean, it responds in full to a small lesion.
        """
        return cv2.norm(self.colour_grid, other.colour_grid, cv2.NORM_INF)

    def compute_mean_difference(self, other: 'FrameQuality') -> float:
        """Return the mean absolute difference between the two colour grids, in grey levels."""
        return cv2.norm(self.colour_grid, other.colour_grid, cv2.NORM_L1) / self.colour_grid.size


def is_uninformative_frame(image: np.ndarray) -> bool:
    """Return whether ``image`` is dark or featureless, as when the lens touches the wall.

    Colour is ignored, because a lesion in a blood-tinged field has the colour of a red-out.

    Args:
        image: A field of view in BGR, of any size, such as a network's input. Only its centre is
            examined, since the rim has overlay text and glare.
    """
    grey, non_black = _convert_to_masked_grey(_crop_centre(image))
    if not non_black.any():
        return True
    smoothed = cv2.GaussianBlur(grey.astype(np.float32), _SMOOTHING_SIZE, _SMOOTHING_SIGMA)
    response = np.abs(cv2.Laplacian(smoothed, -1))
    brightness = cv2.mean(grey, non_black)[0]
    min_response = min(_MIN_DETAIL_RESPONSE, _MIN_DETAIL_RESPONSE_PER_GREY_LEVEL * brightness)
    detail_mask = cv2.inRange(response, min_response, math.inf)
    return _compute_fraction(detail_mask, non_black) < _MIN_DETAIL_FRACTION


def measure_frame_quality(thumbnail: np.ndarray, mask: np.ndarray) -> FrameQuality:
    """Measure the quality of a frame, and classify its fault if it has one.

    Args:
        thumbnail: The field of view as a BGR image of ``THUMBNAIL_SIZE``.
        mask: The mask of the field of view, of the same size.
    """
    mask = cv2.erode(mask, _RIM_KERNEL, borderValue=0)
    green = cv2.extractChannel(thumbnail, 1)  # vessels and folds have the highest contrast in green
    laplacian = cv2.convertScaleAbs(cv2.Laplacian(green, cv2.CV_16S))
    sharpness = cv2.mean(laplacian, mask)[0]
    brightness, contrast = (value.item() for value in cv2.meanStdDev(green, mask=mask))
    min_sharpness = min(_MIN_SHARPNESS, _MIN_SHARPNESS_PER_GREY_LEVEL * brightness)
    small_bgr = cv2.resize(thumbnail, _COLOUR_SAMPLE_SIZE)
    small_mask = cv2.resize(mask, _COLOUR_SAMPLE_SIZE)
    small_hsv = cv2.cvtColor(small_bgr, cv2.COLOR_BGR2HSV)

    def compute_hsv_fraction(ranges: Iterable[_HsvRange]) -> float:
        masks = (cv2.inRange(small_hsv, lower, upper) for lower, upper in ranges)
        return sum(_compute_fraction(range_mask, small_mask) for range_mask in masks)

    lit_fraction = compute_hsv_fraction([_LIT_HSV_RANGE])
    mucosa_fraction = compute_hsv_fraction(_MUCOSA_HSV_RANGES)
    is_greyscale = cv2.mean(np.ptp(small_bgr, axis=2), small_mask)[0] < _MAX_GREYSCALE_CHROMA
    shows_mucosa = is_greyscale or mucosa_fraction >= _MIN_MUCOSA_FRACTION * lit_fraction
    is_blue = not shows_mucosa and (
        mucosa_fraction + compute_hsv_fraction(_DYE_HSV_RANGES)
        > _MIN_MUCOSA_OR_DYE_FRACTION * lit_fraction
    )
    # A menu is sharp, yet flat between its strokes. A camera image is never both.
    is_menu = (
        sharpness > _MIN_MENU_SHARPNESS
        and cv2.mean(cv2.inRange(laplacian, 0, 0), mask)[0] > _MIN_MENU_FLAT_FRACTION * 255
    )
    white_fraction = _compute_fraction(cv2.inRange(small_bgr, *_WHITE_BGR_RANGE), small_mask)
    if lit_fraction < _MIN_LIT_FRACTION:
        fault = 'blank'
    elif white_fraction > _MAX_WHITE_FRACTION:
        fault = 'washed-out'
    elif is_menu or not (shows_mucosa or is_blue):
        fault = 'outside'
    elif contrast < _MIN_CONTRAST:
        fault = 'blank'
    elif sharpness < min_sharpness or is_uninformative_frame(thumbnail) or _is_red_out(thumbnail):
        fault = 'blurred'
    else:
        fault = None
    colour_grid = cv2.resize(thumbnail, _COLOUR_GRID_SIZE, interpolation=cv2.INTER_AREA)
    return FrameQuality(fault, sharpness, colour_grid, is_blue)


def _is_red_out(image: np.ndarray) -> bool:
    """Return whether the centre of ``image`` has the colour of light that has passed the wall."""
    centre = _crop_centre(image)
    red_out_mask = cv2.inRange(cv2.cvtColor(centre, cv2.COLOR_BGR2HSV), *_RED_OUT_HSV_RANGE)
    _, non_black = _convert_to_masked_grey(centre)
    return _compute_fraction(red_out_mask, non_black) > _MAX_RED_OUT_FRACTION


def _crop_centre(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    margin_y, margin_x = height // _CENTRE_MARGIN_DIVISOR, width // _CENTRE_MARGIN_DIVISOR
    return resize_image(
        image[margin_y : height - margin_y, margin_x : width - margin_x], _CENTRE_SIZE
    )


def _convert_to_masked_grey(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the greyscale image, and the mask of its non-black pixels."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    # Eroded, so that the edge of the black border does not count as detail.
    non_black = cv2.inRange(grey, _MIN_NON_BLACK_LEVEL, 255)
    return grey, cv2.erode(non_black, np.ones(_SMOOTHING_SIZE, np.uint8))


def _compute_fraction(mask: np.ndarray, region_mask: np.ndarray) -> float:
    """Return the fraction of the pixels of ``region_mask`` that are set in ``mask``."""
    return cv2.mean(mask, region_mask)[0] / 255
