"""Outlines: predicted masks as polygons in the unit square, which can be fitted to any box.

They supply the pseudo-labels' masks for a detector with a mask head, such as Mask R-CNN.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from mmpolyp.plugin.datasets.polygons import (
    POLYGON_POINT_COUNT,
    convert_box_to_polygon,
    fit_polygon_to_box,
    resample_polygon,
)

UNIT_BOX = (0, 0, 1, 1)


def make_box_outline() -> Tensor:
    """Return the (points, 2) outline of a mask that fills its box."""
    return torch.from_numpy(resample_polygon(convert_box_to_polygon(UNIT_BOX))).float()


def trace_outlines(masks: Tensor, flip_axes: Sequence[int] = ()) -> Tensor:
    """Return the (N, points, 2) outline of the largest region of each of the (N, H, W) ``masks``.

    Args:
        flip_axes: The axes along which ``masks`` are flipped first. An empty mask gives its box.
    """
    outlines = torch.empty(len(masks), POLYGON_POINT_COUNT, 2)
    for index, mask in enumerate(masks.flip(tuple(flip_axes)).byte().numpy()):
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        contour = max(contours, key=cv2.contourArea, default=None)
        if contour is None or not cv2.contourArea(contour):
            outlines[index] = make_box_outline()
        else:
            polygon = fit_polygon_to_box(contour[:, 0].astype(np.float32), UNIT_BOX)
            outlines[index] = torch.from_numpy(resample_polygon(polygon))
    return outlines
