"""A weighted sampler that keeps long videos from dominating an epoch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler
from mmengine.registry import DATA_SAMPLERS


@DATA_SAMPLERS.register_module()
class VideoBalancedSampler(DefaultSampler):
    """A sampler that draws from each video in proportion to ``frame_count ** (1 - balance)``.

    Still images keep their fraction of the dataset. The ``sample_weight`` of a labelled image
    multiplies its probability.

    Args:
        balance: At 0, or without videos, an epoch contains every image once. At 1, all videos are
            sampled equally often.
        epoch_size: Samples per epoch, over all ranks. Defaults to the length of the dataset.
    """

    def __init__(
        self, dataset: Any, balance: float = 0.5, epoch_size: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(dataset, **kwargs)
        video_indices = getattr(dataset, 'video_indices', np.arange(len(dataset)))
        video_lengths = np.bincount(video_indices)[video_indices]
        self.weights = video_lengths ** -float(balance)
        if (is_video_frame := video_lengths > 1).any():
            self.weights[is_video_frame] /= self.weights[is_video_frame].mean()
        self.weights *= getattr(dataset, 'sample_weights', 1)
        self.num_samples = -(-(epoch_size or len(dataset)) // self.world_size)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        sample_count = self.num_samples * self.world_size
        order = rng.permutation(len(self.weights))
        cumulative_weights = self.weights[order].cumsum()
        # Systematic sampling: each frame's count is within 1 of its expected value.
        positions = (np.arange(sample_count) + 0.5) * (cumulative_weights[-1] / sample_count)
        indices = order[cumulative_weights.searchsorted(positions)]
        return map(int, rng.permutation(indices)[self.rank :: self.world_size])
