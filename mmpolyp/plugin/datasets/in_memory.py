"""A detection dataset whose annotations are already in memory."""

from collections.abc import Sequence
from typing import Any

from mmdet.datasets import MultiImageMixDataset
from mmengine.dataset import BaseDataset
from mmengine.registry import TRANSFORMS

from mmpolyp.plugin.datasets.copy_paste import PasteSourceMixin


class InMemoryDataset(PasteSourceMixin, BaseDataset):
    """A dataset of mmdet data records, each with ``img_path`` and ``instances``."""

    def __init__(self, records: list[dict[str, Any]], pipeline: Sequence[Any]) -> None:
        self.records = list(records)  # a copy: BaseDataset clears the list after serialising it
        super().__init__(pipeline=pipeline)

    def load_data_list(self) -> list[dict[str, Any]]:
        return self.__dict__.pop('records')


def needs_other_images(transform_cfg: dict) -> bool:
    """Return whether a transform, such as ``Mosaic``, works only in a ``MultiImageMixDataset``."""
    transform = TRANSFORMS.build(transform_cfg)
    return hasattr(transform, 'get_indexes') and not hasattr(transform, 'results_cache')


def build_in_memory_dataset(
    records: list[dict[str, Any]], pipeline: Sequence[dict], paste_sources: dict | None = None
) -> Any:
    """Build an ``InMemoryDataset``, inside a ``MultiImageMixDataset`` if ``pipeline`` needs one.

    Args:
        paste_sources: The lesions for ``PasteLesions``. Defaults to those of ``records``.
    """
    mix_indices = (index for index, item in enumerate(pipeline) if needs_other_images(item))
    split_index = next(mix_indices, len(pipeline))
    dataset = InMemoryDataset(records, pipeline[:split_index])
    if paste_sources is not None:
        dataset.paste_sources = paste_sources
    outer_pipeline = pipeline[split_index:]
    return MultiImageMixDataset(dataset, outer_pipeline) if outer_pipeline else dataset


def copy_skipped_transforms(source: Any, target: Any) -> None:
    """Turn off in the dataset ``target`` what ``YOLOXModeSwitchHook`` turned off in ``source``."""
    if isinstance(target, MultiImageMixDataset):
        target.update_skip_type_keys(getattr(source, '_skip_type_keys', None) or ())
