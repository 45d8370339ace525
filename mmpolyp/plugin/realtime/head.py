"""The head of the real-time detectors: RTMDet with batched label assignment and box voting."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.dense_heads import RTMDetSepBNHead
from mmdet.structures.bbox import distance2bbox
from mmdet.utils import reduce_mean
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from mmpolyp.plugin.realtime.loss import (
    AlphaIoULoss,
    compute_iou_and_union,
    compute_quality_focal_loss,
)
from mmpolyp.plugin.realtime.targets import PaddedTargets, collate_padded
from mmpolyp.postprocessing.box_voting import vote_boxes


def flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Flatten and concatenate (N, C, H, W) pyramid levels into one (N, priors, C) tensor."""
    return torch.cat([level.flatten(2).mT for level in levels], 1)


@MODELS.register_module()
class BatchedRTMDetHead(RTMDetSepBNHead):
    """RTMDet's head and loss, with dynamic soft label assignment vectorised over the batch.

    mmdet's assigner loops over images and boxes, which takes longer than a light network does. All
    images of a batch must have the same size. The loss has static shapes and no host reads.
    ``test_cfg.vote_iou`` enables box voting.
    """

    collate_batch = staticmethod(collate_padded)

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can capture the loss. mmdet's IoU losses copy from the host."""
        return isinstance(self.loss_bbox, AlphaIoULoss)

    def init_weights(self) -> None:
        super().init_weights()
        # Initial boxes are 6 strides wide, like typical lesions, not 2, which speeds up short runs.
        for layer in self.rtm_reg if self.exp_on_reg else ():
            layer.bias.data.fill_(math.log(3))

    def _bbox_post_process(self, results: InstanceData, cfg: Any, **kwargs: Any) -> InstanceData:
        if not (cfg.get('vote_iou') and kwargs['with_nms']):
            return super()._bbox_post_process(results, cfg, **kwargs)
        candidates = super()._bbox_post_process(results, cfg, **{**kwargs, 'with_nms': False})
        candidates.indices = torch.arange(len(candidates), device=candidates.scores.device)
        kept, arrays = super()._bbox_post_process(candidates, cfg), candidates.numpy()
        kept_indices = kept.pop('indices').cpu().numpy()
        boxes = vote_boxes(arrays.bboxes, arrays.scores, arrays.labels, kept_indices, cfg.vote_iou)
        kept.bboxes = kept.bboxes.new_tensor(boxes)
        return kept

    @torch.no_grad()
    def assign_targets(
        self, logits: Tensor, boxes: Tensor, priors: Tensor, gt_boxes: Tensor, gt_labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Assign ground truth to priors, as mmdet's ``DynamicSoftLabelAssigner`` does.

        Args:
            logits: (N, P, classes) predictions, for N images and P priors.
            boxes: (N, P, 4) decoded predictions.
            priors: (P, 4), as (x, y, stride, stride).
            gt_boxes: (N, G, 4), padded with empty boxes.
            gt_labels: (N, G), padded with -1.

        Returns:
            Three (N, P) tensors: whether a prior is positive, the index of its ground-truth box,
            and the IoU of its prediction with that box.
        """
        points, corners = priors[:, :2], gt_boxes[:, :, None]
        is_inside = ((points > corners[..., :2]) & (points < corners[..., 2:])).all(3)
        is_valid = is_inside.any(1, keepdim=True) & (gt_labels >= 0)[..., None]  # (N, G, P)
        iou = compute_iou_and_union(corners, boxes[:, None])[0] * is_valid
        distance = (points - (corners[..., :2] + corners[..., 2:]) / 2).norm(dim=3) / priors[:, 2]
        gt_logits = logits.mT.take_along_dim(gt_labels.clamp(min=0)[..., None], 1)
        # The classification cost has the target 0 for all classes but the ground truth's.
        cost = compute_quality_focal_loss(logits, torch.zeros_like(logits)).sum(2)[:, None]
        cost = cost - compute_quality_focal_loss(gt_logits, torch.zeros_like(gt_logits))
        cost = cost + compute_quality_focal_loss(gt_logits, iou)
        cost -= self.assigner.iou_weight * (iou + 1e-7).log()
        cost += (math.log(10) * (distance - self.assigner.soft_center_radius).clamp(max=30)).exp()
        cost.masked_fill_(~is_valid, torch.inf)

        topk = min(self.assigner.topk, len(priors))
        dynamic_k = iou.topk(topk).values.sum(2, keepdim=True).int().clamp(min=1)
        topk_indices = cost.topk(topk, largest=False).indices
        ranks = torch.arange(topk, device=cost.device)
        matches = torch.zeros_like(is_valid).scatter_(2, topk_indices, ranks < dynamic_k) & is_valid
        match_counts = matches.sum(1)
        gt_indices = torch.where(match_counts > 1, cost.min(1).indices, matches.int().argmax(1))
        return match_counts > 0, gt_indices, iou.take_along_dim(gt_indices[:, None], 1)[:, 0]

    def loss(self, feature_maps: Sequence[Tensor], batch_data_samples: Any) -> dict[str, Tensor]:
        """Compute the losses, from a list of ``DetDataSample`` or from ``PaddedTargets``."""
        if isinstance(batch_data_samples, PaddedTargets):
            cls_scores, bbox_preds = self(feature_maps)
            return self.compute_losses(cls_scores, bbox_preds, batch_data_samples)
        return super().loss(feature_maps, batch_data_samples)

    def loss_by_feat(
        self, cls_scores: list[Tensor], bbox_preds: list[Tensor], batch_gt_instances: list, *_: Any
    ) -> dict[str, Tensor]:
        targets = PaddedTargets.from_instances(batch_gt_instances)
        return self.compute_losses(cls_scores, bbox_preds, targets)

    def compute_losses(
        self, cls_scores: list[Tensor], bbox_preds: list[Tensor], targets: PaddedTargets
    ) -> dict[str, Tensor]:
        """Compute RTMDet's losses from the (N, C, H, W) predictions of each pyramid level."""
        logits = flatten_levels(cls_scores)
        sizes = [level.shape[2:] for level in cls_scores]
        grids = self.prior_generator.grid_priors(sizes, device=logits.device, with_stride=True)
        priors = torch.cat(grids)
        boxes = distance2bbox(priors[None, :, :2], flatten_levels(bbox_preds))
        is_positive, gt_indices, iou = self.assign_targets(logits, boxes, priors, *targets)
        quality = iou * is_positive
        avg_factor = reduce_mean(quality.sum()).clamp(min=1)

        class_indices = torch.arange(self.num_classes, device=logits.device)
        is_gt_class = targets.labels.gather(1, gt_indices)[..., None] == class_indices
        class_targets = quality[..., None] * is_gt_class
        class_losses = compute_quality_focal_loss(logits, class_targets, self.loss_cls.beta)

        # A ground-truth box has at most topk positives. The other selected priors have weight 0.
        max_positive_count = min(self.assigner.topk * targets.labels.shape[1], len(priors))
        weights, indices = quality.topk(max_positive_count, sorted=False)
        box_losses = self.loss_bbox(
            boxes.take_along_dim(indices[..., None], 1).flatten(0, 1),
            targets.boxes.take_along_dim(gt_indices.gather(1, indices)[..., None], 1).flatten(0, 1),
            reduction_override='none',
        )
        return {
            'loss_cls': self.loss_cls.loss_weight * class_losses.sum() / avg_factor,
            'loss_bbox': (box_losses * weights.flatten()).sum() / avg_factor,
        }
