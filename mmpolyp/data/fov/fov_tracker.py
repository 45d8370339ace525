"""Tracking the field of view through a recording whose screen layout may change."""

from collections.abc import Sequence

import numpy as np

from mmpolyp.data.fov.border_detection import mask_similar_pixels
from mmpolyp.data.fov.field_of_view import (
    AnyFrame,
    FieldOfView,
    detect_fov_box,
    find_picture,
    get_frame_size,
    sample_coarse_grid,
)
from mmpolyp.data.fov.frame_quality import THUMBNAIL_SIZE, measure_frame_quality
from mmpolyp.structures.boxes import Box

# Fraction of the default box inside a frame's box. Below it, a panel may cover the remainder.
_MIN_DEFAULT_COVERAGE = 0.95
# Fraction of a frame's box inside the default box. Below it, the field of view has moved or grown.
_MIN_FRAME_COVERAGE = 0.85
_MIN_CACHE_COVERAGE = 0.97  # mutual coverage of two boxes, for the cached outline to be reused
_CHANGE_TOLERANCE = 16  # grey levels from the median sample


class FieldOfViewTracker:
    """Returns each frame's field of view, so that it can be stored or shown without the side panel.

    Args:
        samples: Frames from throughout the recording, all of one size.

    Attributes:
        default_fov: The field of view of ``samples``, or None if they have none. It is returned for
            every frame that agrees with it, since detection on one frame is less reliable.
    """

    def __init__(self, samples: Sequence[AnyFrame] = ()) -> None:
        self.default_fov: FieldOfView | None = None
        self._cache: tuple[Box, FieldOfView] | None = None
        if samples and (fov := find_picture(samples)).is_detected:
            self.default_fov, self._frame_size = fov, get_frame_size(samples[0])
            coarse_samples = [sample_coarse_grid(sample) for sample in samples]
            self._median_sample = np.median(coarse_samples, axis=0).astype(np.uint8)

    def __call__(self, frame: AnyFrame) -> FieldOfView:
        """Return the field of view of ``frame``."""
        box = detect_fov_box(frame)
        if self.default_fov is None or get_frame_size(frame) != self._frame_size:
            return self._detect_cached(frame, box)
        default_box = self.default_fov.box
        has_shrunk = compute_coverage(default_box, box) < _MIN_DEFAULT_COVERAGE
        has_grown = compute_coverage(box, default_box) < _MIN_FRAME_COVERAGE
        if has_grown and self._has_changed_outside(frame, box, default_box):
            # A full-screen menu enlarges the box too, and may show a patient's name.
            fov = self._detect_cached(frame, box)
            if measure_frame_quality(
                fov.crop(frame, THUMBNAIL_SIZE), fov.get_mask(THUMBNAIL_SIZE)
            ).is_in_body:
                return fov
        elif has_shrunk:
            return self._detect_cached(frame, box)
        return self.default_fov

    def _detect_cached(self, frame: AnyFrame, box: Box) -> FieldOfView:
        """Detect the field of view in ``frame`` alone. That is slow, so only if ``box`` moved."""
        if self._cache:
            cached_box, fov = self._cache
            if fov.is_detected and compute_mutual_coverage(box, cached_box) > _MIN_CACHE_COVERAGE:
                return fov
        self._cache = box, find_picture(frame)
        return self._cache[1]

    def _has_changed_outside(self, frame: AnyFrame, box: Box, default_box: Box) -> bool:
        """Return whether over half of ``box`` outside ``default_box`` differs from the samples.

        A static, textured panel does not.
        """
        scale = np.array(get_frame_size(self._median_sample) * 2) / (self._frame_size * 2)
        is_outside = np.zeros(self._median_sample.shape[:2], bool)
        for corners, value in ((box, True), (default_box, False)):
            x1, y1, x2, y2 = (corners * scale).round().astype(int)
            is_outside[y1:y2, x1:x2] = value
        sample = sample_coarse_grid(frame)
        is_changed = mask_similar_pixels(sample, self._median_sample, _CHANGE_TOLERANCE) == 0
        return bool((is_changed & is_outside).sum() > is_outside.sum() / 2)


def compute_coverage(box: Box, other: Box) -> float:
    """Return the fraction of ``box`` that lies inside ``other`` (intersection over area)."""
    width = min(box[2], other[2]) - max(box[0], other[0])
    height = min(box[3], other[3]) - max(box[1], other[1])
    return max(width, 0) * max(height, 0) / ((box[2] - box[0]) * (box[3] - box[1]))


def compute_mutual_coverage(box: Box, other: Box) -> float:
    """Return the intersection of two boxes over the area of the larger one."""
    return min(compute_coverage(box, other), compute_coverage(other, box))
