"""Batch mixing: appending samples from a second dataset to each training batch."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from mmengine.runner import Runner
from torch.utils.data import DataLoader, WeightedRandomSampler


def iter_extra_batches(
    runner: Runner, dataset: Any, weights: Sequence[float], ratio: float
) -> Iterator[dict]:
    """Yield batches of ``dataset`` indefinitely, sampled with replacement.

    Args:
        weights: Sampling weight of each item of ``dataset``.
        ratio: Batch size, as a multiple of the runner's training batch size.
    """
    labelled_loader = runner.train_dataloader
    batch_size = math.ceil(ratio * labelled_loader.batch_sampler.batch_size - 1e-9)
    sample_count = batch_size * len(labelled_loader)
    generator = torch.Generator().manual_seed(int(torch.randint(2**31, ())) + runner.rank)
    loader: DataLoader = DataLoader(
        dataset,
        batch_size=batch_size,
        sampler=WeightedRandomSampler(weights, sample_count, generator=generator),
        num_workers=labelled_loader.num_workers,
        collate_fn=pseudo_collate,
        generator=generator,
    )
    while True:
        yield from loader


def compute_top_up_weights(
    runner: Runner, extra_weights: Sequence[float], ratio: float
) -> list[float]:
    """Return the sampling weights with which labelled images pad a small extra dataset.

    With these appended to ``extra_weights``, an extra image is sampled on average as often as a
    labelled one. All are 0 if there are at least ``ratio`` extra images per labelled image.
    """
    loader = runner.train_dataloader
    weights = getattr(loader.sampler, 'weights', np.ones(len(loader.dataset)))
    missing_count = max(ratio * len(weights) - len(extra_weights), 0)
    mean_extra_weight = np.mean(extra_weights) if extra_weights else 1
    return (weights / weights.sum() * mean_extra_weight * missing_count / (1 + ratio)).tolist()


def extend_batch(batch: dict, extra_batch: dict) -> None:
    """Append the inputs and data samples of ``extra_batch`` to ``batch``, in place."""
    for key, items in extra_batch.items():
        batch[key] = [*batch[key], *items]
