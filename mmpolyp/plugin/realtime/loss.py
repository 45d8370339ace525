"""The losses of the real-time detectors, with static shapes and no host reads.

mmdet's equivalents index with masks or copy constants from the host, which a CUDA graph forbids.
"""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.losses.utils import weight_reduce_loss
from mmengine.registry import MODELS
from torch import Tensor, nn

MIN_AREA = 1e-6


def compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    """Compute the areas of boxes from their (..., 2) corners. An inverted box has the area 0."""
    size = (bottom_right - top_left).clamp(min=0)
    return size[..., 0] * size[..., 1]


def compute_iou_and_union(boxes: Tensor, other_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the IoU and the union's area of (..., 4) boxes, with broadcasting."""
    (start, end), (other_start, other_end) = boxes.chunk(2, -1), other_boxes.chunk(2, -1)
    intersection = compute_area(torch.maximum(start, other_start), torch.minimum(end, other_end))
    union = compute_area(start, end) + compute_area(other_start, other_end) - intersection
    union = union.clamp(min=MIN_AREA)
    return intersection / union, union


def compute_quality_focal_loss(logits: Tensor, targets: Tensor, beta: float = 2.0) -> Tensor:
    """Compute the elementwise quality focal loss, with soft ``targets`` in [0, 1]."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction='none')
    return cross_entropy * (targets - logits.sigmoid()).abs() ** beta


@MODELS.register_module()
class AlphaIoULoss(nn.Module):
    """The mean of the GIoU loss and ``1 - IoU ** alpha`` (He et al., NeurIPS 2021).

    The GIoU term has a gradient for boxes that do not overlap their target. The power term keeps a
    large gradient at high IoU, which improves localisation.
    """

    power_weight = 0.5

    def __init__(self, alpha: float = 3.0, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.alpha, self.loss_weight = alpha, loss_weight

    def forward(
        self,
        boxes: Tensor,
        targets: Tensor,
        weight: Tensor | None = None,
        avg_factor: Any = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """Compute the loss of aligned (N, 4) boxes. The arguments are those of mmdet's losses."""
        iou, union = compute_iou_and_union(boxes, targets)
        hull_area = compute_area(
            torch.minimum(boxes[:, :2], targets[:, :2]), torch.maximum(boxes[:, 2:], targets[:, 2:])
        ).clamp(min=MIN_AREA)
        giou = iou - (hull_area - union) / hull_area
        loss = self.loss_weight * torch.lerp(1 - giou, 1 - iou**self.alpha, self.power_weight)
        if weight is not None and weight.dim() > 1:  # some heads pass a weight per coordinate
            weight = weight.mean(1)
        return weight_reduce_loss(loss, weight, reduction_override or 'mean', avg_factor)


@MODELS.register_module()
class StaticGIoULoss(AlphaIoULoss):
    """mmdet's ``GIoULoss``, in a form that a CUDA graph can capture."""

    power_weight = 0.0
