"""Bounding box formats (xywh, xyxy, cxcywh; pixels or normalised), and conversion between them.

The checks that guess whether a file uses the wrong format all build on this module:
``check_box_format`` for imported labels, ``coco_dialects`` for COCO files, and
``evaluation.result_validation`` for detections.
"""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from mmpolyp.utils.errors import MMPolypError


class BoxFormat(Enum):
    """The meaning of a box's four numbers. The value is its notation in messages."""

    XYWH = '[x, y, width, height]'  # COCO; x and y are the top-left corner
    XYXY = '[x1, y1, x2, y2]'  # Pascal VOC, and OpenMMLab's models
    CXCYWH = '[centre x, centre y, width, height]'  # YOLO, which also normalises it


_ROUNDING_TOLERANCE = 0.01  # as a fraction of the image size
_MIN_OUTSIDE_POSITIONS = 5
_MIN_OUTSIDE_FRACTION = 0.01
# (the format that a reader assumed, the format that the file may really have): the explanation
_FORMAT_CONFUSIONS = {
    (BoxFormat.XYWH, BoxFormat.CXCYWH): 'x and y are its centre, and not its corner',
    (BoxFormat.CXCYWH, BoxFormat.XYWH): 'x and y are its corner, and not its centre',
    (BoxFormat.CXCYWH, BoxFormat.XYXY): 'its numbers are two corners, and not a centre and a size',
}


def convert_boxes(
    boxes: np.ndarray, source_format: BoxFormat, target_format: BoxFormat
) -> np.ndarray:
    """Convert ``(n, 4)`` boxes to another format, in the same unit. Returns a new array."""
    xy, size = boxes[:, :2], boxes[:, 2:]
    if source_format is BoxFormat.XYXY:
        size = size - xy
    elif source_format is BoxFormat.CXCYWH:
        xy = xy - size / 2
    if target_format is BoxFormat.XYXY:
        return np.hstack([xy, xy + size])
    if target_format is BoxFormat.CXCYWH:
        return np.hstack([xy + size / 2, size])
    return np.hstack([xy, size])


def normalise_boxes(boxes: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Convert boxes from pixels to fractions of ``image_sizes``, rows of (width, height)."""
    return boxes / np.tile(image_sizes, 2)


def denormalise_boxes(boxes: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Convert boxes from fractions of ``image_sizes``, rows of (width, height), to pixels."""
    return boxes * np.tile(image_sizes, 2)


def is_normalised(boxes: np.ndarray, max_value: float = 1) -> bool:
    """Guess whether boxes are in fractions of the image size: none exceeds ``max_value``."""
    return bool(0 < boxes.max(initial=0) <= max_value)


def check_box_format(rows: Sequence[Sequence[float]] | np.ndarray, source: object) -> None:
    """Raise an error if boxes exceed their images, and none does in another ``BoxFormat``.

    Args:
        rows: (x1, y1, x2, y2, image width, image height) of each box, as it was parsed.
        source: The file or directory to name in the error.
    """
    boxes, image_sizes = np.hsplit(np.reshape(rows, (-1, 6)), [4])
    boxes = normalise_boxes(boxes, image_sizes)
    outside = boxes[~_is_inside_unit_square(boxes)]
    # One lesion at the edge of a video is outside in many frames, but at one position.
    positions = np.unique(((outside[:, :2] + outside[:, 2:]) / 2).round(1), axis=0)
    if len(positions) < _MIN_OUTSIDE_POSITIONS or len(outside) < _MIN_OUTSIDE_FRACTION * len(boxes):
        return
    for (assumed_format, actual_format), explanation in _FORMAT_CONFUSIONS.items():
        stored_values = convert_boxes(boxes, BoxFormat.XYXY, assumed_format)
        reinterpreted = convert_boxes(stored_values, actual_format, BoxFormat.XYXY)
        if _is_inside_unit_square(reinterpreted).all():
            raise MMPolypError(
                f'{source}: {len(outside)} of {len(boxes)} boxes reach out of their image, and no '
                f'box does if {explanation}; convert them to the box format of their label format'
            )


def _is_inside_unit_square(xyxy: np.ndarray) -> np.ndarray:
    start, end = xyxy[:, :2], xyxy[:, 2:]
    is_inside = (start >= -_ROUNDING_TOLERANCE) & (start <= end) & (end <= 1 + _ROUNDING_TOLERANCE)
    return np.asarray(is_inside.all(1))
