"""Annotation shapes (rectangles, ellipses, rotated boxes) as polygons of ``(n, 2)`` points."""

import numpy as np

_ELLIPSE_POINT_COUNT = 48


def make_rectangle(x1: float, y1: float, x2: float, y2: float) -> np.ndarray:
    """Return the four corners of a rectangle, clockwise from the top left."""
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], float)


def make_ellipse(centre_x: float, centre_y: float, radius_x: float, radius_y: float) -> np.ndarray:
    """Return a polygon that approximates an axis-aligned ellipse."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINT_COUNT, endpoint=False)
    return np.column_stack(
        [centre_x + radius_x * np.cos(angles), centre_y + radius_y * np.sin(angles)]
    )


def rotate_points(
    points: np.ndarray, degrees: float, pivot: np.ndarray | None = None
) -> np.ndarray:
    """Rotate ``points`` clockwise on screen about ``pivot``, by default their mean."""
    pivot = points.mean(0) if pivot is None else pivot
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot


def compute_points_bbox(points: np.ndarray) -> tuple[float, float, float, float]:
    """Return the axis-aligned bounding box (x1, y1, x2, y2) of ``points``."""
    (x1, y1), (x2, y2) = points.min(0).tolist(), points.max(0).tolist()
    return x1, y1, x2, y2
