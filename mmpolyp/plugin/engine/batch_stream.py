"""One stream of training batches over all epochs, with persistent workers and exact resuming."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from torch.utils.data import DataLoader, Dataset

SeededIndices = tuple[int, list[int]]  # a batch's random seed, and the indices of its samples


class SeededBatches(Dataset):
    """Whole batches of ``dataset``. A batch depends on its seed, and not on its worker."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list], Any]) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn

    def __getitem__(self, seeded_indices: SeededIndices) -> Any:
        seed, indices = seeded_indices
        random.seed(seed)
        np.random.seed(seed)
        with torch.random.fork_rng(devices=[]):  # the model shares this generator without workers
            torch.default_generator.manual_seed(seed)
            return self.collate_fn([self.dataset[index] for index in indices])


def iter_seeded_indices(loader: Any, first_epoch: int, seeds: list[int]) -> Iterator[SeededIndices]:
    """Yield the batches of ``loader``'s sampler indefinitely, starting at ``first_epoch``."""
    sampler = loader.batch_sampler.sampler  # with a batch_sampler, loader.sampler is not used
    for epoch in itertools.count(first_epoch):
        if hasattr(sampler, 'set_epoch'):
            sampler.set_epoch(epoch)
        batches = list(loader.batch_sampler)
        batch_seeds = np.random.SeedSequence([*seeds, epoch]).generate_state(len(batches))
        yield from zip(batch_seeds.tolist(), batches, strict=True)


def open_batch_stream(
    loader: Any, collate_fn: Callable[[list], Any], first_epoch: int, seeds: list[int]
) -> Iterator[Any]:
    """Start workers that load the batches of ``loader``, and prefetch across epoch boundaries.

    Args:
        loader: Supplies the dataset, the samplers and the number of workers. It is not iterated.
        seeds: The run's seed and this process's rank.
    """
    if loader.num_workers and hasattr(loader.dataset, 'fill_image_cache'):
        loader.dataset.fill_image_cache()  # before the fork, so that all workers share one copy
    stream: DataLoader = DataLoader(
        SeededBatches(loader.dataset, collate_fn),
        batch_size=None,
        sampler=iter_seeded_indices(loader, first_epoch, seeds),
        num_workers=loader.num_workers,
        pin_memory=get_device() == 'cuda',
        generator=torch.Generator(),
    )
    return iter(stream)
