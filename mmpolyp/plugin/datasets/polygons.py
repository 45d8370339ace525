"""Instance masks as polygons of shape (points, 2), which affine warps map exactly."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmdet.datasets.transforms import LoadAnnotations
from mmengine.registry import TRANSFORMS
from numpy.typing import ArrayLike

from mmpolyp.structures.boxes import MIN_MASK_IOU, compute_box_iou

POLYGON_POINT_COUNT = 64  # of every polygon in a pipeline
INSTANCE_KEYS = ('gt_bboxes', 'gt_bboxes_labels', 'gt_ignore_flags', 'gt_polygons')


def compute_bounding_box(polygon: np.ndarray) -> np.ndarray:
    """Return the (..., 4) boxes, as (x1, y1, x2, y2), of (..., points, 2) polygons."""
    return np.concatenate([polygon.min(-2), polygon.max(-2)], axis=-1)


def convert_box_to_polygon(box: ArrayLike) -> np.ndarray:
    """Return the (4, 2) corners of an (x1, y1, x2, y2) box."""
    return np.asarray(box, np.float32)[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)


def inscribe_ellipse(box: ArrayLike) -> np.ndarray:
    """Return the polygon of the ellipse that touches all four edges of an (x1, y1, x2, y2) box."""
    angles = np.linspace(0, 2 * np.pi, POLYGON_POINT_COUNT, endpoint=False)
    return fit_polygon_to_box(np.column_stack([np.cos(angles), np.sin(angles)]), box)


def fit_polygon_to_box(polygon: np.ndarray, box: ArrayLike) -> np.ndarray:
    """Translate and scale ``polygon`` so that its bounding box is ``box``."""
    source, target = compute_bounding_box(polygon).reshape(2, 2), np.reshape(box, (2, 2))
    return target[0] + (polygon - source[0]) * (target[1] - target[0]) / (source[1] - source[0])


def resample_polygon(polygon: np.ndarray) -> np.ndarray:
    """Return ``POLYGON_POINT_COUNT`` points at equal arc lengths along ``polygon``."""
    closed = np.vstack([polygon, polygon[:1]])
    arc_lengths = np.append(0, np.linalg.norm(np.diff(closed, axis=0), axis=1).cumsum())
    positions = np.linspace(0, arc_lengths[-1], POLYGON_POINT_COUNT, endpoint=False)
    return np.column_stack([np.interp(positions, arc_lengths, axis) for axis in closed.T])


def extract_polygon(instance: dict[str, Any]) -> np.ndarray | None:
    """Return the largest polygon of an mmdet instance's ``mask``, resampled and fitted to ``bbox``.

    The box is authoritative. Returns None if there is no polygon, or if the IoU of the polygon's
    bounding box with ``bbox`` is too low.
    """
    mask = instance.get('mask')
    polygons = [
        np.array(values, np.float32).reshape(-1, 2)
        for values in (mask if isinstance(mask, list) else ())
        if isinstance(values, list) and len(values) >= 6 and len(values) % 2 == 0
    ]
    if not polygons:
        return None
    polygon = resample_polygon(max(polygons, key=cv2.contourArea))
    if not compute_box_iou(compute_bounding_box(polygon), instance['bbox']) >= MIN_MASK_IOU:
        return None
    return fit_polygon_to_box(polygon, instance['bbox'])


def format_coco_polygon(polygon: np.ndarray) -> list[list[float]]:
    """Return ``polygon`` in the list format of COCO's ``segmentation`` and mmdet's ``mask``."""
    return [polygon.astype(float).round(1).flatten().tolist()]


def compute_visible_box(polygon: np.ndarray, size: Sequence[int]) -> tuple[np.ndarray, float]:
    """Clip the convex hull of ``polygon`` to an image of ``size`` (width, height).

    Returns:
        The bounding box of the visible part, and the fraction of the hull's area that is visible.
    """
    if (polygon >= 0).all() and (polygon <= size).all():
        return compute_bounding_box(polygon), 1.0
    hull = cv2.convexHull(polygon.astype(np.float32))
    area, visible = cv2.intersectConvexConvex(hull, convert_box_to_polygon([0, 0, *size]))
    if area <= 0:
        return np.zeros(4), 0.0
    return compute_bounding_box(visible.reshape(-1, 2)), area / max(cv2.contourArea(hull), area)


def warp_image(image: np.ndarray, matrix: np.ndarray, size: Sequence[int], **kwargs: Any) -> Any:
    """Apply ``cv2.warpAffine``, with a (2, 3) ``matrix`` in box and polygon coordinates."""
    # Box coordinates have their origin at the corner of a pixel, and OpenCV's at its centre.
    linear, translation = matrix[:, :2], matrix[:, 2]
    centred_matrix = np.column_stack([linear, translation + linear.sum(1) / 2 - 0.5])
    return cv2.warpAffine(image, centred_matrix, size, **kwargs)


def filter_instances(results: dict[str, Any], keep: np.ndarray) -> None:
    """Index each per-instance field of ``results`` with the boolean array ``keep``, in place."""
    for key in results.keys() & INSTANCE_KEYS:
        results[key] = results[key][keep]


@TRANSFORMS.register_module()
class LoadLesions(LoadAnnotations):
    """``LoadAnnotations`` that also loads ``gt_polygons``, of shape (instances, points, 2).

    An instance without a mask has a polygon of NaN. mmdet's transforms do not update polygons;
    only this package's do.
    """

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        results = super().transform(results)
        instances = results.get('instances', [])
        polygons = np.full((len(instances), POLYGON_POINT_COUNT, 2), np.nan, np.float32)
        for index, instance in enumerate(instances):
            if (polygon := extract_polygon(instance)) is not None:
                polygons[index] = polygon
        results['gt_polygons'] = polygons
        return results
