"""Binary masks to bounding boxes and polygons: connected components and contours."""

from collections.abc import Iterator

import cv2
import numpy as np

from mmpolyp.data.labels.records import LabelledBox, Polygons

MAX_SPECKLE_AREA = 30  # pixels; a region no larger is noise
MAX_RLE_PIXELS = 2**26  # of a run-length encoded mask
POLYGON_TOLERANCE = 0.005  # as a fraction of a region's longer edge


def simplify_contour(contour: np.ndarray, scale: tuple[float, float] = (1, 1)) -> Polygons:
    """Approximate an OpenCV contour by one polygon, multiplied by ``scale``.

    Returns ``()`` if the contour has no area.
    """
    x, y, width, height = cv2.boundingRect(contour)
    tolerance = max(0.5, POLYGON_TOLERANCE * max(width, height))
    points = cv2.approxPolyDP(contour, tolerance, closed=True)
    # A contour runs through pixel centres, whereas the region extends to the pixel edges.
    stretch_x, stretch_y = width / max(width - 1, 1), height / max(height - 1, 1)
    stretched = (points * (stretch_x, stretch_y) + (x - x * stretch_x, y - y * stretch_y)) * scale
    return (tuple(stretched.ravel().tolist()),) if len(points) >= 3 else ()


def convert_mask_to_box(
    mask: np.ndarray, class_name: str, offset: tuple[int, int] = (0, 0)
) -> LabelledBox | None:
    """Return the box and polygons of one lesion's uint8 mask, or None if the mask is empty.

    Args:
        offset: The ``(x, y)`` of the mask's top left corner in the image.
    """
    x, y, width, height = cv2.boundingRect(mask)
    left, top = offset[0] + x, offset[1] + y
    if not width:
        return None
    polygons = _trace_polygons(mask[y : y + height, x : x + width], (left, top))
    return LabelledBox(left, top, left + width, top + height, class_name, polygons=polygons)


def _trace_polygons(mask: np.ndarray, offset: tuple[int, int]) -> Polygons:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=offset)
    return tuple(polygon for contour in contours for polygon in simplify_contour(contour))


def iter_connected_components(mask: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the left edge, top edge and cropped mask of each component of a uint8 mask."""
    label_count, labels = cv2.connectedComponents(mask)
    if label_count == 2:  # background and one component: the usual case needs no statistics
        yield 0, 0, mask
        return
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
    for label, (x, y, width, height, _) in enumerate(statistics[1:].tolist(), 1):
        yield x, y, (labels[y : y + height, x : x + width] == label).view(np.uint8)
