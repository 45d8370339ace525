"""Feature distillation: pre-training a small backbone to match a frozen vision transformer."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.device import get_device
from mmengine.registry import MODELS
from mmpretrain.models.selfsup import BaseSelfSupervisor
from torch import Tensor, nn

from mmpolyp.plugin.engine.precision import select_inference_dtype
from mmpolyp.plugin.models.backbones import infer_feature_shapes


@MODELS.register_module()
class FeatureDistillation(BaseSelfSupervisor):
    """Pre-training that minimises the cosine distance to a teacher's features at each position.

    Args:
        backbone: Config of the student. Its last two feature maps are projected to
            ``teacher_channels`` and summed, at the resolution of the finer one.
        teacher: Config of a ``TimmViT``. It is frozen, and is not saved in checkpoints.
        teacher_channels: Number of channels of the teacher's output.
        patch_size: The teacher's patch size. Its input is resized to one patch per position of the
            student's feature map.
    """

    def __init__(
        self,
        backbone: dict,
        teacher: dict,
        teacher_channels: int = 384,
        patch_size: int = 14,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        self.teacher_config, self.patch_size = teacher, patch_size
        self.projections = nn.ModuleList(
            nn.Conv2d(shape[0], teacher_channels, 1)
            for shape in infer_feature_shapes(self.backbone)[-2:]
        )

    @cached_property
    def teacher(self) -> nn.Module:
        """The teacher. As a cached property, it stays out of the optimiser and ``state_dict``."""
        teacher, device = MODELS.build(self.teacher_config), torch.device(get_device())
        teacher.init_weights()
        return teacher.eval().to(device, select_inference_dtype(device))

    @torch.no_grad()
    def compute_targets(self, images: Tensor, grid_shape: torch.Size) -> Tensor:
        """Return the teacher's features, of shape (N, C, *grid_shape).

        The batch mean is subtracted, because it is common to all endoscopy images.
        """
        input_shape = [self.patch_size * patch_count for patch_count in grid_shape]
        resized = F.interpolate(images, input_shape, mode='bilinear')
        features = self.teacher(resized.to(select_inference_dtype(images.device)))[0].float()
        return features - features.mean((0, 2, 3), keepdim=True)

    def loss(self, inputs: list[Tensor], data_samples: Any = None) -> dict[str, Tensor]:
        """Compute the loss on the first view in ``inputs``."""
        images = inputs[0]
        feature_maps = self.backbone(images)[-2:]
        fine, coarse = (
            projection(feature_map.float())
            for projection, feature_map in zip(self.projections, feature_maps, strict=True)
        )
        features = fine + F.interpolate(coarse, fine.shape[2:], mode='bilinear')
        targets = self.compute_targets(images, fine.shape[2:])
        return {'loss': 1 - F.cosine_similarity(features, targets).mean()}
