"""A plain vision transformer (ViT), such as DINOv2, as a detection backbone, and its neck."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class TimmViT(BaseModule):
    """A timm vision transformer that outputs one feature map, with the patch size as its stride.

    The map concatenates the layer-normalised tokens of several blocks along the channels. The
    input's height and width must be multiples of the patch size. ``init_cfg`` loads the weights.

    Args:
        out_indices: Zero-based indices of the blocks whose tokens are concatenated.
        frozen_blocks: Number of leading blocks to freeze. The embeddings are frozen unless this
            is -1.
        kwargs: Passed to ``timm.create_model``.
    """

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int],
        frozen_blocks: int = 0,
        init_cfg: dict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(init_cfg)
        self.timm_model = timm.create_model(
            model_name,
            features_only=True,
            out_indices=tuple(out_indices),
            dynamic_img_size=True,
            **kwargs,
        )
        if frozen_blocks >= 0:
            self.timm_model.requires_grad_(False)
            self.timm_model.model.blocks[frozen_blocks:].requires_grad_(True)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        tokens = [level.permute(0, 2, 3, 1) for level in self.timm_model(images)]  # (N, H, W, C)
        channel_count = int(tokens[0].shape[-1])  # ONNX export needs a constant
        normalised = [F.layer_norm(level, (channel_count,)) for level in tokens]
        return (torch.cat(normalised, dim=3).permute(0, 3, 1, 2),)


@MODELS.register_module()
class ViTPyramid(BaseModule):
    """A neck that builds a feature pyramid from the single feature map of a vision transformer.

    The first of the ``num_outs`` levels has the input's stride, and each further level doubles it.
    """

    def __init__(self, in_channels: int, out_channels: int, num_outs: int = 3) -> None:
        super().__init__()
        norm_cfg = dict(type='BN')
        self.reduce = ConvModule(in_channels, out_channels, 1, norm_cfg=norm_cfg)
        self.levels = nn.ModuleList(
            ConvModule(out_channels, out_channels, 3, stride, padding=1, norm_cfg=norm_cfg)
            for stride in [1] + [2] * (num_outs - 1)
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        pyramid = [self.reduce(feature_maps[-1])]
        for conv in self.levels:
            pyramid.append(conv(pyramid[-1]))
        return tuple(pyramid[1:])
