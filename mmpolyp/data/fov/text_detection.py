"""Detection of burnt-in text: thin strokes that form glyphs on a common baseline.

This is morphology and geometry without OCR, so it needs no model and takes milliseconds.
Glare produces such strokes too, but seldom four similar ones in a row.

Images are ``(height, width, 3)`` uint8 BGR. Masks are ``(height, width)`` uint8, 0 or 255. Glyphs
are ``(n, 4)`` int32 rows of x, y, width and height. Boxes are ``(x1, y1, x2, y2)`` in pixels.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from statistics import median
from typing import NamedTuple

import cv2
import numpy as np

from mmpolyp.structures.boxes import Box
from mmpolyp.utils.resizing import Size

# Strokes and glyphs
_MIN_PYRAMID_SIZE = 60  # pixels on the longer edge; each level has a quarter of the previous size
_MIN_STATIC_PYRAMID_SIZE = 400  # at a smaller size, a cap or an instrument is a static stroke
_STROKE_KERNEL = np.ones((7, 7), np.uint8)  # a stroke is thinner than this
_MIN_CONTRAST_TO_NOISE_RATIO = 3  # a stroke's contrast over the image's mean contrast
_NOISE_ROW_STRIDE = 8  # that mean is estimated from one row in this many
_MIN_GLYPH_HEIGHT, _MAX_GLYPH_HEIGHT = 5, 48  # pixels
_RIM_FRACTION = 0.01  # of the longer edge; the width of the field of view's static rim
_MAX_BATCH_GLYPH_COUNT = 500  # bounds the pairwise matrices

# Lines and blocks
_MAX_NEIGHBOUR_GAP = 3  # glyph heights
_BLOCK_VERTICAL_GAP_FACTOR = 3  # multiplies that gap in a block, since forms have empty rows
_BASELINE_TOLERANCE_DIVISOR = 10  # a glyph is off its baseline by at most its height over this
_MIN_LINE_LETTER_COUNT = 4  # for a row to be text on its own
_MIN_DISTANT_WORD_LETTER_COUNT = 3  # for a word in the same block as a line
_MIN_ADJACENT_WORD_LETTER_COUNT = 2  # for a word next to a line
_MAX_GROWTH_STEP_COUNT = 3  # from a line to its neighbours; more would spread across glare
# Text has a clear row above and below it, while glare and vessels continue there.
_MAX_MARGIN_DENSITY_RATIO = 0.15  # stroke density in those rows over that in the line
_MAX_GLYPH_ASPECT_RATIO = 1.5  # median width over height in a line; highlights are often flat
_LINE_MARGIN_FRACTION = 0.4  # of the mean glyph height, for accents, ascenders and descenders

# Text that the camera films may be slanted. Each slope is another chance of a false positive on
# glare, so the limits are stricter.
_BASELINE_SLOPES = np.tan(np.radians(np.arange(-45, 46, 5)))[:, None]
_MIN_SLANTED_GLYPH_COUNT = 6
_MIN_SLANTED_GLYPH_HEIGHT = 9  # pixels


class _Polarity(NamedTuple):
    """How to extract strokes that are lighter, or darker, than their background."""

    morphology_operation: int
    min_contrast: int  # grey levels


_LIGHT_TEXT = _Polarity(cv2.MORPH_TOPHAT, 30)
_DARK_TEXT = _Polarity(cv2.MORPH_BLACKHAT, 45)  # stricter: vessels and folds are dark strokes too


def detect_text(image: np.ndarray) -> list[Box]:
    """Return boxes around the lines of light or dark text, slanted by up to 45 degrees."""
    boxes = []
    for stroke_mask in _iter_stroke_masks(image, _MIN_PYRAMID_SIZE):
        glyphs = _find_glyphs(stroke_mask)
        # Glyphs are ordered by row, so a batch holds whole lines.
        for start in range(0, len(glyphs) - 1, _MAX_BATCH_GLYPH_COUNT):
            batch = glyphs[start : start + _MAX_BATCH_GLYPH_COUNT]
            text_glyphs = batch[_classify_glyphs(batch, stroke_mask)]
            boxes += _merge_into_lines(text_glyphs, stroke_mask, image.shape[1::-1])
    return boxes


def detect_static_text(images: Sequence[np.ndarray], fov_mask: np.ndarray) -> list[Box]:
    """Return boxes around the strokes that have the same position in over half of ``images``.

    This finds an overlay in any script, however short. An isolated glyph is ignored, since it may
    be dirt on the lens.

    Args:
        images: Images of one size that show different tissue.
        fov_mask: Their field of view. Its rim is static too, and is excluded.
    """
    boxes = []
    rim_width = round(_RIM_FRACTION * max(fov_mask.shape))
    rim_kernel = np.ones((2 * max(rim_width, len(_STROKE_KERNEL) - 1) + 1,) * 2, np.uint8)
    interior_mask = cv2.erode(fov_mask, rim_kernel, borderValue=0)
    pyramids = (_iter_stroke_masks(image, _MIN_STATIC_PYRAMID_SIZE) for image in images)
    for levels in zip(*pyramids, strict=True):
        vote_counts = reduce(cv2.add, (stroke_mask & 1 for stroke_mask in levels))
        static_mask = cv2.compare(vote_counts, len(images) // 2, cv2.CMP_GT)
        size = static_mask.shape[::-1]
        static_mask &= cv2.resize(interior_mask, size, interpolation=cv2.INTER_NEAREST)
        glyphs = _find_glyphs(static_mask)[:_MAX_BATCH_GLYPH_COUNT]
        has_neighbour = _GlyphPairs(glyphs).is_near.sum(1) > 1  # each glyph is near itself
        boxes += _merge_into_lines(glyphs[has_neighbour], static_mask, fov_mask.shape[::-1])
    return boxes


def _iter_stroke_masks(image: np.ndarray, min_size: int) -> Iterator[np.ndarray]:
    """Yield the light and the dark strokes at each level of a pyramid, so at any font size."""
    # In these channels, text contrasts best with red tissue.
    blue, green, _ = cv2.split(image)
    for grey, polarity in (cv2.max(blue, green, blue), _LIGHT_TEXT), (green, _DARK_TEXT):
        yield _segment_strokes(grey, polarity)
        while max(grey.shape) >= 4 * min_size:
            grey = _halve_image(_halve_image(grey))
            yield _segment_strokes(grey, polarity)


def _segment_strokes(grey: np.ndarray, polarity: _Polarity) -> np.ndarray:
    """Return a mask of the thin structures that are lighter or darker than their surroundings."""
    contrast = cv2.morphologyEx(grey, polarity.morphology_operation, _STROKE_KERNEL)
    noise_level = cv2.mean(contrast[::_NOISE_ROW_STRIDE])[0]
    min_contrast = max(polarity.min_contrast, _MIN_CONTRAST_TO_NOISE_RATIO * noise_level)
    cv2.threshold(contrast, min_contrast, 0, cv2.THRESH_TOZERO, contrast)
    # Threshold at half of each stroke's peak, so that blurred glyphs stay separate.
    if len(rows := _find_occupied_rows(contrast, len(_STROKE_KERNEL) // 2)):
        strokes = contrast[rows]
        peak = cv2.dilate(strokes, _STROKE_KERNEL)  # the array is reused for both results
        contrast[rows] = cv2.compare(strokes, cv2.subtract(peak, strokes, peak), cv2.CMP_GT, peak)
    return contrast


def _find_occupied_rows(mask: np.ndarray, gap: int) -> np.ndarray:
    """Return the indices of the non-zero rows, and of ``gap`` rows after each. Most are zero."""
    return np.convolve(mask.max(1) > 0, np.ones(gap + 1))[: len(mask)].nonzero()[0]


def _halve_image(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (max(1, image.shape[1] // 2), max(1, image.shape[0] // 2)))


def _find_contour_bounds(mask: np.ndarray) -> np.ndarray:
    """Return the ``(n, 4)`` x, y, width and height of every contour, including holes."""
    if not len(rows := _find_occupied_rows(mask, 1)):
        return np.zeros((0, 4), np.int32)
    contours, _ = cv2.findContours(mask[rows], cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    points = np.concatenate(contours)[:, 0]
    points[:, 1] = rows[points[:, 1]]
    starts = list(accumulate(map(len, contours[:-1]), initial=0))
    top_left = np.minimum.reduceat(points, starts)
    bottom_right = np.maximum.reduceat(points, starts)
    return np.concatenate([top_left, bottom_right - top_left + 1], axis=1)


def _find_glyphs(stroke_mask: np.ndarray) -> np.ndarray:
    bounds = _find_contour_bounds(stroke_mask)
    heights = bounds[:, 3]
    return bounds[(heights >= _MIN_GLYPH_HEIGHT) & (heights <= _MAX_GLYPH_HEIGHT)]


class _GlyphPairs:
    """Pairwise geometry of glyphs, as ``(n, n)`` matrices in pixels. A negative gap is overlap."""

    def __init__(self, glyphs: np.ndarray) -> None:
        left, top, width, height = np.ascontiguousarray(glyphs.T, np.int16)
        right, bottom = left + width, top + height
        self.max_height = np.maximum(height, height[:, None])
        self.min_height = np.minimum(height, height[:, None])
        self.min_width = np.minimum(width, width[:, None])
        self.gap_x = np.maximum(left, left[:, None]) - np.minimum(right, right[:, None])
        self.gap_y = np.maximum(top, top[:, None]) - np.minimum(bottom, bottom[:, None])
        self.baseline_offset = bottom - bottom[:, None]
        self.is_near = np.maximum(self.gap_x, self.gap_y) < _MAX_NEIGHBOUR_GAP * self.max_height


def _classify_glyphs(glyphs: np.ndarray, stroke_mask: np.ndarray) -> np.ndarray:
    """Return ``(n,)`` bool: whether each glyph is in a line of text or in its block."""
    # Ratios are written as integer products, which keeps the matrices in int16.
    pairs = _GlyphPairs(glyphs)
    has_similar_height = 3 * pairs.min_height >= 2 * pairs.max_height
    is_similar_neighbour = pairs.is_near & has_similar_height
    # An overlap of half the narrower glyph means that one is nested in the other.
    is_adjacent = is_similar_neighbour & (2 * pairs.gap_x > -pairs.min_width)
    is_on_baseline = is_adjacent & (
        _BASELINE_TOLERANCE_DIVISOR * np.abs(pairs.baseline_offset) <= pairs.max_height
    )
    letter_counts = (glyphs[:, 2] / glyphs[:, 3]).clip(1, 2)  # a wide glyph is two touching letters
    row_letter_counts = letter_counts + is_on_baseline @ letter_counts
    is_level_text = row_letter_counts >= _MIN_LINE_LETTER_COUNT
    is_slanted_text = _classify_slanted_glyphs(
        glyphs, is_adjacent & ~is_level_text[:, None], pairs.baseline_offset
    )
    is_text, is_rejected = np.zeros((2, len(glyphs)), bool)

    def verify_rows(is_candidate: np.ndarray) -> None:
        for index in (is_candidate & ~is_text & ~is_rejected).nonzero()[0]:
            if not is_text[index]:
                is_in_row = (is_adjacent if is_slanted_text[index] else is_on_baseline)[index]
                row = [index, *is_in_row.nonzero()[0]]
                is_valid = _is_text_row(glyphs[row].tolist(), stroke_mask)
                is_text[row] |= is_valid
                is_rejected[index] = not is_valid

    verify_rows(is_level_text | is_slanted_text)
    if not is_text.any():
        return is_text

    # Two glyphs of a row overlap vertically by half, and their heights are within a factor of 2.
    is_same_row = (-2 * pairs.gap_y > pairs.min_height) & (pairs.max_height <= 2 * pairs.min_height)
    block_gap = np.maximum(pairs.gap_x, pairs.gap_y // _BLOCK_VERTICAL_GAP_FACTOR)
    is_same_block = block_gap < _MAX_NEIGHBOUR_GAP * pairs.max_height
    is_word = (row_letter_counts >= _MIN_ADJACENT_WORD_LETTER_COUNT)[:, None]
    is_long_word = (row_letter_counts >= _MIN_DISTANT_WORD_LETTER_COUNT)[:, None]
    is_linked = (
        (pairs.is_near & is_same_row)
        | (is_similar_neighbour & is_word)
        | (is_same_block & has_similar_height & is_long_word)
    )
    for _ in range(_MAX_GROWTH_STEP_COUNT):
        verify_rows(is_linked[:, is_text].any(1))
    return is_text


def _is_text_row(glyphs: list[list[int]], stroke_mask: np.ndarray) -> bool:
    """Return whether a row of glyphs is shaped like text, and is clear of other strokes."""
    if median(width / height for _, _, width, height in glyphs) > _MAX_GLYPH_ASPECT_RATIO:
        return False
    corners = [(x, y, x + width, y + height) for x, y, width, height in glyphs]
    lefts, tops, rights, bottoms = zip(*corners, strict=True)
    columns, top, bottom = stroke_mask[:, min(lefts) : max(rights)], min(tops), max(bottoms)
    margin_count = np.count_nonzero(columns[max(top - 2, 0) : max(top - 1, 0)])
    margin_count += np.count_nonzero(columns[bottom + 1 : bottom + 2])
    count_per_row = np.count_nonzero(columns[top:bottom]) / (bottom - top)
    return bool(margin_count <= 2 * _MAX_MARGIN_DENSITY_RATIO * count_per_row)


def _classify_slanted_glyphs(
    glyphs: np.ndarray, is_adjacent: np.ndarray, baseline_offset: np.ndarray
) -> np.ndarray:
    """Return ``(n,)`` bool: whether each glyph is in a line with one of ``_BASELINE_SLOPES``."""
    left, _, width, height = glyphs.T
    has_enough_neighbours = 1 + is_adjacent.sum(1) >= _MIN_SLANTED_GLYPH_COUNT
    is_in_line = (height >= _MIN_SLANTED_GLYPH_HEIGHT) & has_enough_neighbours
    centre_x = left + width / 2
    for index in is_in_line.nonzero()[0]:
        offsets_x = centre_x[is_adjacent[index]] - centre_x[index]
        offsets_y = baseline_offset[index, is_adjacent[index]]
        residuals = np.abs(offsets_y - _BASELINE_SLOPES * offsets_x)  # (slopes, neighbours)
        is_inlier = residuals <= height[index] / _BASELINE_TOLERANCE_DIVISOR
        is_in_line[index] = 1 + is_inlier.sum(1).max() >= _MIN_SLANTED_GLYPH_COUNT
    return is_in_line


def _merge_into_lines(glyphs: np.ndarray, stroke_mask: np.ndarray, image_size: Size) -> list[Box]:
    """Merge glyphs into padded line boxes, scaled from ``stroke_mask``'s size to ``image_size``."""
    if not len(glyphs):
        return []
    line_mask = np.zeros_like(stroke_mask)
    for x, y, width, height in glyphs.tolist():
        # Wider, so that neighbours merge; and shorter, so that adjacent lines do not.
        rectangle = (x - height, y + 1, width + 2 * height, height - 2)
        cv2.rectangle(line_mask, rectangle, 255, cv2.FILLED)
    lines = _find_contour_bounds(line_mask)
    margin = 1 + _LINE_MARGIN_FRACTION * glyphs[:, 3].mean()
    boxes = np.hstack([lines[:, :2] - margin, lines[:, :2] + lines[:, 2:] + margin])
    scale = np.divide(image_size, stroke_mask.shape[::-1])
    return list(map(tuple, (boxes * np.tile(scale, 2)).round().astype(int).tolist()))
