"""Sharding of work across the ranks of a distributed run, and gathering of the results."""

from collections.abc import Sequence
from typing import TypeVar

from mmengine.dist import all_gather_object, get_dist_info

T = TypeVar('T')


def get_rank_shard(items: Sequence[T]) -> Sequence[T]:
    """Return this rank's shard of ``items``, which must be identical on every rank."""
    rank, world_size = get_dist_info()
    return items[rank::world_size]


def gather_lists(items: list[T]) -> list[T]:
    """Concatenate the ``items`` of all ranks in rank order, and return them on every rank."""
    return [item for shard in all_gather_object(items) for item in shard]
