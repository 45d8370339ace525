"""The MoCo-style queue (memory bank) of negative keys."""

import torch
from mmengine.dist import all_gather
from torch import Tensor, nn


class KeyQueue(nn.Module):
    """A ring buffer of the most recent global and dense keys, identical on every rank.

    Attributes:
        keys: Shape (2, length, dim): the global keys, then the dense keys.
        origins: Shape (length, 2): the video id and the timestamp, in seconds, of each key.
        pushed: The total number of keys pushed.
    """

    def __init__(self, length: int, dim: int) -> None:
        super().__init__()
        self.register_buffer('keys', torch.zeros(2, length, dim))
        self.register_buffer('origins', torch.zeros(length, 2, dtype=torch.float64))
        self.register_buffer('pushed', torch.tensor(0))

    def get_negatives(
        self, origins: Tensor, min_gap_seconds: float, max_length: int
    ) -> tuple[Tensor, Tensor]:
        """Return the queued keys, and a mask of those that are negatives for each query.

        Args:
            origins: Shape (N, 2): the video id and the timestamp of each query.
            min_gap_seconds: A key from the query's video is a negative only beyond this gap.
            max_length: The value that was passed to ``push``.

        Returns:
            The keys, of shape (2, K, D), and a boolean mask of shape (N, K). K is constant: the
            mask excludes the slots that are still empty.
        """
        key_count = min(max_length, len(self.origins))
        key_video, key_time = self.origins[:key_count].T
        query_video, query_time = origins[:, :1], origins[:, 1:]
        negative_mask = (
            (key_video != query_video)
            | (key_time < query_time - min_gap_seconds)
            | (key_time > query_time + min_gap_seconds)
        )
        is_filled = torch.arange(key_count, device=origins.device) < self.pushed
        return self.keys[:, :key_count], negative_mask & is_filled

    @torch.no_grad()
    def push(self, keys: Tensor, origins: Tensor, max_length: int) -> None:
        """Enqueue the (2, N, D) ``keys`` of all ranks, and keep at most the last ``max_length``."""
        length = min(max_length, len(self.origins))
        keys = torch.cat(all_gather(keys), 1)[:, -length:]
        origins = torch.cat(all_gather(origins))[-length:]
        indices = (self.pushed + torch.arange(len(origins), device=keys.device)) % length
        self.keys[:, indices], self.origins[indices] = keys, origins
        self.pushed += len(origins)
