"""The Muon optimiser (Jordan et al., 2024), with updates scaled to AdamW's RMS (Liu et al., 2025).

torch's Muon does not support convolutions, and timm's uses bf16 even if the CPU must emulate it.
"""

from collections import defaultdict
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

from mmpolyp.plugin.engine.precision import has_bf16

NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
MOMENTUM = 0.9
MIN_CHANNELS = 16  # depthwise kernels and prediction layers have fewer, and use AdamW


def orthogonalise(matrices: Tensor, step_count: int = 5) -> Tensor:
    """Orthogonalise a (B, M, N) batch of matrices approximately, by Newton-Schulz iteration.

    The result has the same singular vectors, and singular values near 1.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, step_count).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if has_bf16(x.device) else x
    for _ in range(step_count):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices)


def is_muon_parameter(weight: Tensor) -> bool:
    """Return whether ``weight`` is updated by Muon rather than by AdamW."""
    return weight.ndim >= 2 and min(weight.shape[:2]) >= MIN_CHANNELS


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Muon for weight matrices, and AdamW with the same hyperparameters for other parameters."""

    def _apply_momentum(self, weight: Any) -> Tensor:
        """Update the momentum buffer, and return the Nesterov gradient flattened to a matrix."""
        state = self.state[weight]
        if not state:
            state.update(step=torch.tensor(0.0), velocity=torch.zeros_like(weight))
        velocity = state['velocity'].lerp_(weight.grad, 1 - MOMENTUM)
        return weight.grad.lerp(velocity, MOMENTUM).flatten(1)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        entries_by_shape = defaultdict(list)  # batched, since call overhead dominates
        for group in self.param_groups:
            for weight in group['params']:
                if weight.grad is not None and is_muon_parameter(weight):
                    entries_by_shape[weight.shape].append((weight, group))
        for entries in entries_by_shape.values():
            gradients = [self._apply_momentum(weight) for weight, _ in entries]
            updates = orthogonalise(torch.stack(gradients))
            updates *= 0.2 * max(updates.shape[1:]) ** 0.5
            for (weight, group), update in zip(entries, updates, strict=True):
                update = update.reshape(weight.shape).add_(weight, alpha=group['weight_decay'])
                weight.sub_(update.mul_(group['lr']))  # in a CUDA graph, lr is a tensor
                weight.grad = None  # so that AdamW skips it
        super().step()
