"""Preprocessing of a frame for a network: the crop and resize of training and of inference."""

from dataclasses import dataclass

import numpy as np

from mmpolyp.data.fov.field_of_view import (
    AnyFrame,
    crop_and_resize,
    detect_fov_box,
    get_frame_size,
    sample_grid,
)
from mmpolyp.structures.boxes import Box
from mmpolyp.utils.resizing import Size

_MAX_CROPPED_AREA_FRACTION = 0.8  # of the frame; a larger field of view has no side panel
_GRID_SIZE = (10, 10)  # points; the outer ones enclose 81% of the frame
_EDGE_CENTRE = slice(3, 7)  # the four central points of an edge of that grid
_MIN_RED_EXCESS = 8  # grey levels by which tissue's red exceeds its blue and green
_MIN_RED_POINT_COUNT = 3  # on each edge
_MIN_RED_RANGE = 4  # grey levels among those points, since tissue is never uniform


def find_input_region(frame: AnyFrame) -> Box:
    """Return the ``(x1, y1, x2, y2)`` region of ``frame`` that a network receives.

    That is the field of view if there is a side panel, and otherwise the full frame. It depends on
    ``frame`` alone.
    """
    width, height = get_frame_size(frame)
    # Tissue at all edges means that there is no panel, which saves the slower detection.
    if not _has_tissue_at_all_edges(frame):
        x1, y1, x2, y2 = detect_fov_box(frame)
        if (x2 - x1) * (y2 - y1) < _MAX_CROPPED_AREA_FRACTION * width * height:
            return x1, y1, x2, y2
    return 0, 0, width, height


def _has_tissue_at_all_edges(frame: AnyFrame) -> bool:
    grid = sample_grid(frame, _GRID_SIZE)
    left, right = grid[_EDGE_CENTRE, 0], grid[_EDGE_CENTRE, -1]
    top, bottom = grid[0, _EDGE_CENTRE], grid[-1, _EDGE_CENTRE]
    for edge in (left, right, top, bottom):
        reds = [
            red for blue, green, red in edge.tolist() if red > max(blue, green) + _MIN_RED_EXCESS
        ]
        if len(reds) < _MIN_RED_POINT_COUNT or max(reds) - min(reds) < _MIN_RED_RANGE:
            return False
    return True


@dataclass(frozen=True, kw_only=True)
class NetworkInput:
    """A transform that crops off a frame's side panel, and resizes the rest with antialiasing.

    Args:
        size: The input's width and height in pixels. With ``keep_ratio``, the limits of its longer
            and shorter edge, in either order.
        keep_ratio: Whether to preserve the aspect ratio.
        crop: Whether to crop. If false, the network receives the full frame.
    """

    size: Size
    keep_ratio: bool = False
    crop: bool = True

    def __call__(self, frame: AnyFrame) -> tuple[np.ndarray, Box]:
        """Return the ``(height, width, 3)`` uint8 BGR input, and its region in ``frame``."""
        region = find_input_region(frame) if self.crop else (0, 0, *get_frame_size(frame))
        x1, y1, x2, y2 = region
        return crop_and_resize(frame, region, self._compute_size(x2 - x1, y2 - y1)), region

    def _compute_size(self, width: int, height: int) -> Size:
        """Return the input's size for a region of this size, rounded as in mmdet's ``Resize``."""
        if not self.keep_ratio:
            return self.size
        scale = min(max(self.size) / max(width, height), min(self.size) / min(width, height))
        return max(1, int(width * scale + 0.5)), max(1, int(height * scale + 0.5))
