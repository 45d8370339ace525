"""Box voting (Gidaris and Komodakis, 2015) after NMS, shared by mmdet and exported models."""

import numpy as np

MIN_VOTER_SCORE = 0.01  # independent of the score threshold


def vote_boxes(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    kept_indices: np.ndarray,
    iou_threshold: float,
) -> np.ndarray:
    """Replace each box that NMS kept by the weighted mean of its neighbours of the same class.

    The weights are the squared scores. The mean fits the object more tightly than the top box.

    Args:
        boxes: ``(n, 4)`` candidates before NMS, as x1, y1, x2, y2.
        scores: ``(n,)`` scores of the candidates.
        labels: ``(n,)`` class indices of the candidates.
        kept_indices: ``(k,)`` indices of the candidates that NMS kept.
        iou_threshold: A candidate votes if its IoU with the kept box exceeds this. 1 disables
            voting.

    Returns:
        ``(k, 4)`` boxes. A box without voters is unchanged.
    """
    if iou_threshold >= 1:
        return boxes[kept_indices]
    x1, y1, x2, y2 = np.ascontiguousarray(boxes.T)
    left, top, right, bottom = boxes[kept_indices].T[:, :, None]
    width = np.maximum(np.minimum(right, x2) - np.maximum(left, x1), 0)
    height = np.maximum(np.minimum(bottom, y2) - np.maximum(top, y1), 0)
    intersection, areas = width * height, (x2 - x1) * (y2 - y1)
    overlaps = intersection > iou_threshold * (areas[kept_indices, None] + areas - intersection)
    votes = np.where(scores >= MIN_VOTER_SCORE, scores**2, 0)
    weights = (overlaps & (labels[kept_indices, None] == labels)) * votes
    weight_sums = weights.sum(1, keepdims=True)
    return np.divide(weights @ boxes, weight_sums, out=boxes[kept_indices], where=weight_sums > 0)
