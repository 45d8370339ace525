"""A memory-efficient InfoNCE contrastive loss for a long queue of negative keys."""

from typing import Any

import torch
from torch import Tensor

# On a CPU a chunk fits in the cache; on a GPU it is large enough to saturate the device.
MAX_LOGITS_PER_CHUNK = {'cpu': 2**20, 'cuda': 2**26}
DEFAULT_MAX_LOGITS_PER_CHUNK = 2**24
MIN_KEYS_PER_CHUNK = 256


class MaskedExpSum(torch.autograd.Function):
    """For each query, the sum of ``exp(q . k / temperature)`` over its unmasked keys.

    The gradient is a weighted sum of the keys. It is accumulated in the forward pass, so that no
    logits are saved for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, keys: Tensor, mask: Tensor, temperature: float) -> Tensor:
        """Return (N, S) sums, for ``q`` (N, S, D), ``keys`` (K, D) and ``mask`` (N, K)."""
        total, gradient = q.new_zeros(q.shape[:2]), torch.zeros_like(q)
        scaled_q = (q / temperature).to(keys.dtype)
        max_logits = MAX_LOGITS_PER_CHUNK.get(q.device.type, DEFAULT_MAX_LOGITS_PER_CHUNK)
        chunk_size = max(MIN_KEYS_PER_CHUNK, max_logits // total.numel())
        for start in range(0, len(keys), chunk_size):
            chunk = slice(start, start + chunk_size)
            weights = (scaled_q @ keys[chunk].T).exp_().mul_(mask[:, None, chunk].to(keys.dtype))
            total += weights.sum(2)
            gradient += weights @ keys[chunk]
        ctx.save_for_backward(gradient / temperature)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return grad_output[..., None] * ctx.saved_tensors[0], None, None, None


def compute_info_nce(
    q: Tensor, positives: Tensor, negatives: Tensor, negative_mask: Tensor, temperature: float
) -> Tensor:
    """Compute the mean InfoNCE loss.

    Args:
        q: L2-normalised queries of shape (N, S, D), S for each of N images.
        positives: The positive key of each query, of shape (N, S, D).
        negatives: Shape (K, D). The products with them are computed in their dtype.
        negative_mask: Shape (N, K). True where a key is a valid negative for an image.
    """
    positive_logits = (q * positives).sum(2) / temperature
    negative_sums = MaskedExpSum.apply(q, negatives, negative_mask, temperature)
    return ((positive_logits.exp() + negative_sums).log() - positive_logits).mean()
