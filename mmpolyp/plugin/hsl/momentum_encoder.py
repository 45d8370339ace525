"""The MoCo-style momentum encoder that computes HSL's keys."""

import torch
from mmengine.dist import get_world_size
from mmengine.model import ExponentialMovingAverage
from mmpretrain.models.utils import batch_shuffle_ddp, batch_unshuffle_ddp
from torch import Tensor, nn


class MomentumEncoder(ExponentialMovingAverage):
    """An exponential moving average of ``nn.Sequential(backbone, neck)``."""

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        """Update as the base class does, without reading the step count on the host."""
        weight = torch.full_like(self.steps, self.momentum, dtype=torch.float32)
        weight.masked_fill_(self.steps == 0, 1)  # the first update copies the initial weights
        for average, source in zip(self.module.parameters(), model.parameters(), strict=True):
            average.lerp_(source, weight)
        for buffer, source_buffer in zip(self.module.buffers(), model.buffers(), strict=True):
            buffer.copy_(source_buffer)
        self.steps.add_(1)

    @torch.no_grad()
    def extract_features(self, images: Tensor) -> Tensor:
        """Return the backbone's last feature map, with shuffled BatchNorm."""
        backbone = self.module[0]
        if get_world_size() > 1:
            shuffled, unshuffle_indices = batch_shuffle_ddp(images)
            return batch_unshuffle_ddp(backbone(shuffled)[-1].contiguous(), unshuffle_indices)
        # A single process cannot shuffle across ranks, so it splits its batch in two.
        order = torch.rand(len(images), device=images.device).argsort()
        chunks = images[order].chunk(2 if len(images) >= 4 else 1)
        return torch.cat([backbone(chunk)[-1] for chunk in chunks])[order.argsort()]
