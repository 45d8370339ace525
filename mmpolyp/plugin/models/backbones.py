"""A wrapper for timm backbones, shared by pre-training and the detectors."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import timm
import torch
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmpolyp.utils.errors import MMPolypError

PYRAMID_STRIDES = (4, 8, 16, 32)
STEM_NAME_PREFIXES = ('conv_stem', 'conv1', 'bn1', 'stem', 'patch_embed')


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """A timm model that returns (N, C, H, W) feature maps. Set its weights with ``init_cfg``.

    Args:
        out_indices: As in mmdet's ResNet: 0 to 3 select the strides 4 to 32.
        frozen_stages: As in mmdet's ResNet: -1 freezes nothing, 0 the stem, 1 also the stride-4
            stage, and so on.
        kwargs: Passed to ``timm.create_model``.
    """

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        frozen_stages: int = -1,
        init_cfg: dict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(init_cfg)
        try:
            self.timm_model = timm.create_model(model_name, features_only=True, **kwargs)
        except RuntimeError as error:
            raise MMPolypError(
                f'timm cannot create {model_name} with features_only=True: {error}'
            ) from None
        strides = self.timm_model.feature_info.reduction()
        if not set(PYRAMID_STRIDES) <= set(strides):
            raise MMPolypError(
                f'{model_name} has no feature pyramid: its strides are {strides}, but '
                f'{list(PYRAMID_STRIDES)} are required. Use a CNN or a hierarchical transformer'
            )
        self.feature_indices = [strides.index(PYRAMID_STRIDES[index]) for index in out_indices]
        self.frozen_stages = frozen_stages
        for layer in self._find_frozen_layers():
            layer.requires_grad_(False)

    def _find_frozen_layers(self) -> list[nn.Module]:
        if self.frozen_stages < 0:
            return []
        if self.frozen_stages == 0:
            children = self.timm_model.named_children()
            return [child for name, child in children if name.startswith(STEM_NAME_PREFIXES)]
        feature_info = self.timm_model.feature_info
        stage_index = feature_info.reduction().index(PYRAMID_STRIDES[self.frozen_stages - 1])
        last_name = feature_info.module_name()[stage_index].replace('.', '_')
        layers: list[nn.Module] = []
        for name, module in self.timm_model.named_modules():
            flat_name = name.replace('.', '_')
            if flat_name == last_name:
                return [*layers, module]
            is_ancestor = not name or last_name.startswith(f'{flat_name}_')
            if not is_ancestor:
                layers.append(module)
        raise MMPolypError(f'cannot find the stage {last_name} to freeze; set frozen_stages=0')

    def train(self, mode: bool = True) -> 'TimmBackbone':
        super().train(mode)
        # The layers are not cached, because the SyncBN conversion replaces them.
        for layer in self._find_frozen_layers():
            layer.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        feature_maps = self.timm_model(images)
        if getattr(self.timm_model, 'output_fmt', None) == 'NHWC':
            feature_maps = [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        return tuple(feature_maps[index] for index in self.feature_indices)


@torch.no_grad()
def infer_feature_shapes(backbone: nn.Module, image_size: int = 64) -> list[torch.Size]:
    """Run ``backbone`` on one square image, and return the (C, H, W) of each feature map."""
    was_training = backbone.training
    backbone.eval()
    feature_maps = backbone(next(backbone.parameters()).new_zeros(1, 3, image_size, image_size))
    backbone.train(was_training)
    return [feature_map.shape[1:] for feature_map in feature_maps]


def is_feature_pyramid(shapes: Sequence[torch.Size]) -> bool:
    """Return whether there are at least two (C, H, W) shapes, in strictly decreasing height."""
    has_spatial_levels = len(shapes) > 1 and all(len(shape) == 3 for shape in shapes)
    return has_spatial_levels and all(fine[1] > coarse[1] for fine, coarse in pairwise(shapes))
