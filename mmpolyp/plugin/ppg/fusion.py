"""Weighted boxes fusion (WBF; Solovyev et al., 2021), for flip TTA and for teacher ensembles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

FUSION_IOU_THRESHOLD = 0.5  # detections with a higher IoU are one lesion, whatever their classes


@dataclass
class FrameDetections:
    """The detections of one image, sorted by descending score.

    Attributes:
        shape: (height, width) of the original image.
        boxes: (N, 4), as (x1, y1, x2, y2) in original image coordinates.
        features: (N, D). D is 0 if there is no comparison with prototypes.
        outlines: (N, points, 2) masks in the unit square, or None if the detector predicts none.
    """

    path: str
    shape: tuple[int, int]
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    features: Tensor
    outlines: Tensor | None = None


def fuse_detections(views: Sequence[FrameDetections]) -> FrameDetections:
    """Cluster the detections of several views of one image, and merge each cluster.

    A cluster's score is the mean over all views, with 0 for a view that missed it. Its box is the
    mean and its label the majority vote, both weighted by score. Its features and its outline
    are those of its detection in the earliest view.
    """
    boxes = torch.cat([view.boxes for view in views])
    outlines = [view.outlines for view in views if view.outlines is not None]
    has_outlines = len(outlines) == len(views)
    if len(views) == 1 or not len(boxes):
        return views[0] if has_outlines else replace(views[0], outlines=None)
    scores = torch.cat([view.scores for view in views])
    cluster_boxes = boxes[nms(boxes, scores, FUSION_IOU_THRESHOLD)]
    cluster_count = len(cluster_boxes)
    class_count = 1 + int(torch.cat([view.labels for view in views]).max())
    votes, box_sums = torch.zeros(cluster_count, class_count), torch.zeros_like(cluster_boxes)
    first_indices = torch.full((cluster_count,), len(boxes))  # into the concatenated views
    view_offset = 0
    for view in views:
        overlaps = box_iou(cluster_boxes, view.boxes) > FUSION_IOU_THRESHOLD
        is_unmatched = torch.ones(cluster_count, dtype=torch.bool)
        # Each detection joins the highest-scoring cluster that has none from this view yet.
        for index, score in enumerate(view.scores):
            for cluster in (overlaps[:, index] & is_unmatched).nonzero()[:1, 0].tolist():
                is_unmatched[cluster] = False
                votes[cluster, view.labels[index]] += score
                box_sums[cluster] += score * view.boxes[index]
                first_indices[cluster].clamp_(max=view_offset + index)
        view_offset += len(view.boxes)
    score_sums = votes.sum(1)
    order = score_sums.argsort(descending=True)[: int((score_sums > 0).sum())]
    return replace(
        views[0],
        boxes=(box_sums / score_sums[:, None])[order],
        scores=score_sums[order] / len(views),
        labels=votes.argmax(1)[order],
        features=torch.cat([view.features for view in views])[first_indices[order]],
        outlines=torch.cat(outlines)[first_indices[order]] if has_outlines else None,
    )
