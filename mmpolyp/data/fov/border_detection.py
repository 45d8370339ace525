"""Segmentation of the field of view from the black border, the side panel and their text.

The input is one or more *samples*: small ``(height, width, 3)`` uint8 BGR images, subsampled from a
frame by nearest neighbour. Area averaging would merge lines of text into a solid block.

Masks are ``(height, width)`` uint8 with the values 0 and 255. Contours are OpenCV's
``(n, 1, 2)`` int32 arrays of x and y. Tolerances are in grey levels (0 to 255) for each channel.
"""

from functools import lru_cache
from itertools import pairwise

import cv2
import numpy as np

# Background: the border and the side panel
_BACKGROUND_TOLERANCE = 5
_DARK_CORNER_LEVEL_LIMIT = 40  # every channel of a dark corner is below this grey level
_DARK_CORNER_SPREAD_LIMIT = 6  # and its channels differ by fewer grey levels than this
_POINTS_PER_LINE = 16  # sampled to decide whether a row or a column has a uniform colour
_FLAT_TOLERANCE = 2  # between adjacent points of such a line
_MIN_FLAT_FRACTION = 0.4  # of those pairs, for the line to be a candidate
_UNIFORM_TOLERANCE = 1  # from a line's median, or between two columns of a panel
_MIN_UNIFORM_FRACTION = 0.6  # of the row's or the column's points
_COLUMN_OFFSET_DIVISOR = 16  # columns are compared at an offset of the width divided by this
_TEXT_RADIUS_DIVISOR = 80  # the opening that removes text has a radius of the height over this

# Motion between the samples of a recording
_MOTION_TOLERANCE = 2
_MOTION_FILTER_SIZE = 5  # pixels; the median filter that removes noise from a motion mask
_MIN_MOTION_FRACTION = 0.02  # of the pixels, for two samples to be distinct
_MIN_MOTION_MASK_COUNT = 3
_MIN_VOTE_FRACTION = 0.4  # of the masks, for a pixel to be set in their combination
_MIN_MOVING_SOLIDITY = 0.93  # area of the moving region over that of its convex hull
_MIN_MOVING_HEIGHT_RATIO = 0.7  # height of the moving region over that of the foreground

# Candidate regions
_MIN_LARGE_AREA_FRACTION = 0.1  # of the sample, for a region of any shape
_MIN_SMALL_AREA_FRACTION = 0.02  # of the sample, for a region that passes the next two limits
_MIN_SMALL_FILL_FRACTION = 0.72  # of its bounding box; a circle fills 0.785
_MIN_SMALL_ASPECT_RATIO, _MAX_SMALL_ASPECT_RATIO = 0.75, 1.8  # width over height
_MAX_INSET_AREA_RATIO = 0.5  # area of a separate inset over that of the largest region

# Insets (picture-in-picture) that touch the field of view
_MAX_FOV_ASPECT_RATIO = 1.3  # width over height; anything wider may include a panel or an inset
_MAX_INSET_HEIGHT_FRACTION = 0.35  # of the region's height
_MAX_TRIMMED_WIDTH_FRACTION = 0.95  # of the region's width, once an inset is removed
_MIN_TRIMMED_AREA_FRACTION = 0.75  # of the region's area, once an inset is removed


def find_fov_contour(samples: list[np.ndarray]) -> np.ndarray | None:
    """Return the contour of the field of view, or None if ``samples`` show none.

    The field of view is the largest solid region that has neither the border's nor a panel's
    colour. Given several samples of one recording, it is also the region that moves.
    """
    if len(samples) == 1:
        return _find_largest_contour(_segment_foreground(samples[0]))
    # A menu or a frozen screen counts once, however long it is shown.
    distinct_samples, motion_masks = samples[:1], []
    for previous, current in pairwise(samples):
        unchanged = mask_similar_pixels(previous, current, _MOTION_TOLERANCE)
        motion_mask = cv2.medianBlur(~unchanged, _MOTION_FILTER_SIZE)
        if cv2.countNonZero(motion_mask) / motion_mask.size > _MIN_MOTION_FRACTION:
            distinct_samples.append(current)
            motion_masks.append(motion_mask)
    foregrounds = [_segment_foreground(sample) for sample in distinct_samples]
    foregrounds = [mask for mask in foregrounds if _find_largest_contour(mask) is not None]
    if not foregrounds:
        return None
    foreground = _combine_by_vote(foregrounds)
    contour = _find_largest_contour(foreground)
    if contour is not None and len(motion_masks) >= _MIN_MOTION_MASK_COUNT:
        moving_contour = _find_largest_contour(foreground & _combine_by_vote(motion_masks))
        # Between frames that are close in time only patches move, which understate the extent.
        if moving_contour is not None and _is_complete_fov(moving_contour, contour):
            return moving_contour
    return contour


def find_fov_bounds(sample: np.ndarray) -> tuple[int, int, int, int] | None:
    """Return ``(x, y, width, height)`` around all candidate regions, or None if there are none.

    Two regions of similar size are both included: a screen can show two fields of view, or a panel
    that is larger than the field of view.
    """
    foreground = _segment_foreground(sample)
    contours = _find_candidate_contours(foreground)
    if not contours:
        return None
    areas = [cv2.contourArea(contour) for contour in contours]
    if len(contours) > 1 and areas[1] > _MAX_INSET_AREA_RATIO * areas[0]:
        return cv2.boundingRect(np.concatenate(contours))
    return cv2.boundingRect(_remove_inset(contours[0], foreground))


def mask_similar_pixels(image: np.ndarray, other: np.ndarray, tolerance: int) -> np.ndarray:
    """Return a mask of the pixels that differ by at most ``tolerance`` in all three channels."""
    return cv2.inRange(cv2.absdiff(image, other), (0, 0, 0), (tolerance,) * 3)


def _is_complete_fov(moving_contour: np.ndarray, foreground_contour: np.ndarray) -> bool:
    """Return whether the moving region is convex, and nearly as tall as the foreground."""
    hull_area = cv2.contourArea(cv2.convexHull(moving_contour))
    is_convex = cv2.contourArea(moving_contour) > _MIN_MOVING_SOLIDITY * hull_area
    min_height = _MIN_MOVING_HEIGHT_RATIO * cv2.boundingRect(foreground_contour)[3]
    return is_convex and cv2.boundingRect(moving_contour)[3] > min_height


def _combine_by_vote(masks: list[np.ndarray]) -> np.ndarray:
    return (np.mean(masks, axis=0) > _MIN_VOTE_FRACTION * 255).astype(np.uint8) * 255


def _segment_foreground(sample: np.ndarray) -> np.ndarray:
    """Return a mask of everything except the background and strokes as thin as text."""
    kernel_size = max(1, len(sample) // _TEXT_RADIUS_DIVISOR) * 2 + 1
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    return cv2.morphologyEx(~_segment_background(sample), cv2.MORPH_OPEN, kernel)


def _segment_background(sample: np.ndarray) -> np.ndarray:
    """Return a mask of black, of dark corners' colours, and of uniform rows' and columns'."""
    height, width = sample.shape[:2]
    colours = {(0, 0, 0), *_find_dark_corner_colours(sample), *_find_line_colours(sample)}
    background = np.zeros((height, width), np.uint8)
    for colour in colours:
        lower = tuple(level - _BACKGROUND_TOLERANCE for level in colour)
        upper = tuple(level + _BACKGROUND_TOLERANCE for level in colour)
        background |= cv2.inRange(sample, lower, upper)
    if width > _MAX_FOV_ASPECT_RATIO * height:
        # A panel with a vertical gradient has identical columns.
        offset = max(1, width // _COLUMN_OFFSET_DIVISOR)
        repeated = mask_similar_pixels(sample[:, offset:], sample[:, :-offset], _UNIFORM_TOLERANCE)
        column_means = cv2.reduce(repeated & ~background[:, offset:], 0, cv2.REDUCE_AVG)
        panel_columns = np.flatnonzero(column_means > _MIN_UNIFORM_FRACTION * 255)
        background[:, panel_columns] = 255
        background[:, panel_columns + offset] = 255
    return background


def _find_dark_corner_colours(sample: np.ndarray) -> list[tuple[int, ...]]:
    margin = min(1, len(sample) - 1, sample.shape[1] - 1)
    indices = (margin, -1 - margin)
    colours = (sample[y, x].tolist() for y in indices for x in indices)
    return [
        tuple(colour)
        for colour in colours
        if max(colour) < _DARK_CORNER_LEVEL_LIMIT
        and max(colour) - min(colour) < _DARK_CORNER_SPREAD_LIMIT
    ]


def _find_line_colours(sample: np.ndarray) -> list[tuple[int, ...]]:
    """Return the median BGR colour of each row and column that is nearly uniform and not black."""
    lines = sample.take(_build_line_indices(*sample.shape[:2]))
    # Few lines are flat, so the costly median is computed for those only.
    points = lines.reshape(_POINTS_PER_LINE, -1)
    steps = cv2.absdiff(points[1:], points[:-1]).reshape(lines[1:].shape).max(1)
    is_flat = (steps <= _FLAT_TOLERANCE).sum(0, np.uint8) > _MIN_FLAT_FRACTION * len(steps)
    lines = lines.compress(is_flat & (lines.max(0).max(0) > _BACKGROUND_TOLERANCE // 2), axis=2)
    if not lines.size:
        return []
    lines = lines.astype(np.int32)  # NumPy sorts this type with SIMD
    medians = np.sort(lines, axis=0)[_POINTS_PER_LINE // 2]
    is_near_median = np.abs(lines - medians).max(1) <= _UNIFORM_TOLERANCE
    is_uniform = is_near_median.sum(0) > _MIN_UNIFORM_FRACTION * _POINTS_PER_LINE
    return list(map(tuple, medians.T[is_uniform].tolist()))


@lru_cache(maxsize=256)
def _build_line_indices(height: int, width: int) -> np.ndarray:
    """Return the flat indices of evenly spaced points on every row and column of a sample.

    The shape is ``(_POINTS_PER_LINE, 3, height + width)``: NumPy reduces leading axes fastest.
    """
    offsets = np.arange(0, 3 * height * width, 3, dtype=np.int32).reshape(height, width)
    lines = [
        cv2.resize(grid, (_POINTS_PER_LINE, len(grid)), interpolation=cv2.INTER_NEAREST_EXACT)
        for grid in (offsets, offsets.T)
    ]
    return np.ascontiguousarray(np.concatenate(lines).T[:, None] + np.arange(3)[:, None])


def _find_candidate_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return at most two contours that may be the field of view, by descending area."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    contours = sorted(contours, key=cv2.contourArea, reverse=True)[:2]
    min_area = _MIN_LARGE_AREA_FRACTION * mask.size
    large_contours = [
        contour for contour in contours if cv2.contourArea(cv2.convexHull(contour)) >= min_area
    ]
    return large_contours or [contour for contour in contours[:1] if _is_small_fov(contour, mask)]


def _is_small_fov(contour: np.ndarray, mask: np.ndarray) -> bool:
    """Accept a solid circle, octagon or rectangle; reject a banner or a lit patch of tissue."""
    _, _, width, height = cv2.boundingRect(contour)
    return (
        cv2.contourArea(contour) >= _MIN_SMALL_FILL_FRACTION * (width - 1) * (height - 1)
        and _MIN_SMALL_ASPECT_RATIO <= width / height <= _MAX_SMALL_ASPECT_RATIO
        and width * height >= _MIN_SMALL_AREA_FRACTION * mask.size
    )


def _find_largest_contour(mask: np.ndarray) -> np.ndarray | None:
    contours = _find_candidate_contours(mask)
    return _remove_inset(contours[0], mask) if contours else None


def _remove_inset(contour: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return ``contour`` without an attached inset.

    A field of view is symmetric under a vertical flip, and an inset in a corner is not.
    """
    _, top, width, height = cv2.boundingRect(contour)
    if width <= _MAX_FOV_ASPECT_RATIO * height:
        return contour
    filled = cv2.fillPoly(np.zeros_like(mask), [contour], 255)[top : top + height]
    # A vertically centred inset is symmetric too, but its columns are short.
    is_short = cv2.reduce(filled, 0, cv2.REDUCE_AVG).ravel() < _MAX_INSET_HEIGHT_FRACTION * 255
    filled[:, is_short] = 0
    symmetric_contours, _ = cv2.findContours(
        filled & filled[::-1], cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(0, top)
    )
    trimmed = max(symmetric_contours, key=cv2.contourArea, default=contour)
    is_narrower = cv2.boundingRect(trimmed)[2] < _MAX_TRIMMED_WIDTH_FRACTION * width
    min_area = _MIN_TRIMMED_AREA_FRACTION * cv2.contourArea(contour)
    return trimmed if is_narrower and cv2.contourArea(trimmed) > min_area else contour
