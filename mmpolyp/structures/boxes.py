"""The pixel box type, and the intersection over union (IoU) of two boxes."""

from collections.abc import Iterable

Box = tuple[int, int, int, int]  # x1, y1, x2, y2; x2 and y2 are exclusive
# A mask whose bounding box has a lower IoU with the lesion's box shows something else.
MIN_MASK_IOU = 0.5


def compute_box_iou(first: Iterable[float], second: Iterable[float]) -> float:
    """Compute the IoU of two (x1, y1, x2, y2) boxes. It is 0 if either is empty."""
    x1, y1, x2, y2 = map(float, first)
    left, top, right, bottom = map(float, second)
    width, height = min(x2, right) - max(x1, left), min(y2, bottom) - max(y1, top)
    intersection = max(width, 0) * max(height, 0)
    area_sum = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top)
    return intersection / (area_sum - intersection) if intersection else 0.0
