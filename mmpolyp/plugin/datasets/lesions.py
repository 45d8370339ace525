"""The dataset of labelled images, in COCO format, optionally with negatives and pseudo-labels."""

import logging
import os
import random
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmengine.logging import print_log
from mmengine.registry import DATASETS

from mmpolyp.data.labels.coco_loading import load_coco_labels
from mmpolyp.plugin.datasets.copy_paste import PasteSourceMixin
from mmpolyp.plugin.datasets.data_checks import require_labels
from mmpolyp.plugin.datasets.frames import require_image_files
from mmpolyp.plugin.datasets.loading import LoadShrunkFrame
from mmpolyp.plugin.datasets.mosaic import RandomMosaic
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.diagnostics import format_diagnostics
from mmpolyp.utils.errors import MMPolypError

# An image of an extra source is sampled at most this many times as often as a labelled image.
MAX_EXTRA_REPEAT_FACTOR = 4


def get_sorted_categories(coco: Coco, source: object) -> list[dict[str, Any]]:
    """Return the categories sorted by id, which is the default order of the detector's labels.

    Raises:
        MMPolypError: If there are none. The message names ``source``.
    """
    if not coco['categories']:
        raise MMPolypError(f'{source}: the list of categories is empty')
    return sorted(coco['categories'], key=lambda category: category['id'])


@DATASETS.register_module()
class LesionDataset(PasteSourceMixin, CocoDataset):
    """A COCO dataset that keeps negative frames, and by default takes its classes from the file.

    Each ``file_name`` is relative to the JSON file, or to ``data_prefix=dict(img=...)`` if set.
    ``metainfo=dict(classes=...)`` selects and orders the classes, as in mmdet.

    Args:
        extra_sources: Further COCO files by name, such as negative frames and pseudo-labels, each
            as ``dict(ann_file=PATH, ratio=R)``. ``VideoBalancedSampler`` draws ``R`` samples from
            one for each labelled sample. Their categories are matched by name.
    """

    METAINFO: dict = {}

    def __init__(
        self, *args: Any, extra_sources: Mapping[str, Mapping] | None = None, **kwargs: Any
    ) -> None:
        self.extra_sources = extra_sources or {}
        super().__init__(*args, **kwargs)
        for index, transform in enumerate(self.pipeline.transforms):
            if isinstance(transform, RandomMosaic):
                transform.load_random_sample = partial(self._load_random_sample, index)

    def load_data_list(self) -> list[dict]:
        self.data_prefix: dict = {'img': os.path.dirname(self.ann_file), **self.data_prefix}
        self._metainfo['image_directory'] = self.data_prefix['img'] or '.'
        coco = _load_checked_coco(self.ann_file, self._metainfo['image_directory'])
        if not coco['images']:
            raise MMPolypError(f'{self.ann_file}: the list of images is empty')
        categories = get_sorted_categories(coco, self.ann_file)
        self.file_classes = [category['name'] for category in categories]
        if classes := self._metainfo.get('classes'):
            categories = _select_categories(categories, classes, self.ann_file)
        self.source = self._metainfo['ann_file'] = self.ann_file
        self._metainfo['classes'] = tuple(category['name'] for category in categories)
        self._metainfo['cat_ids'] = [category['id'] for category in categories]
        self.cat_ids = self._metainfo['cat_ids']
        self.cat2label = {category_id: label for label, category_id in enumerate(self.cat_ids)}
        records = self._parse_records(coco)
        mean_weight = np.mean([record['sample_weight'] for record in records])
        extra_records = [
            record
            for source in self.extra_sources.values()
            for record in self._load_extra_records(len(records), mean_weight, **source)
        ]
        return records + extra_records

    def _parse_records(self, coco: Coco) -> list[dict]:
        annotations_by_image = defaultdict(list)
        for annotation in coco['annotations']:
            area = annotation['bbox'][2] * annotation['bbox'][3]
            annotations_by_image[annotation['image_id']].append({**annotation, 'area': area})
        default_size = {'width': float('inf'), 'height': float('inf')}
        return [
            self.parse_data_info(
                {
                    'raw_img_info': {**default_size, **image, 'img_id': image['id']},
                    'raw_ann_info': annotations_by_image[image['id']],
                }
            )
            | {'sample_weight': image.get('sample_weight', 1)}
            for image in coco['images']
        ]

    def _load_extra_records(
        self, labelled_count: int, mean_labelled_weight: float, ann_file: str, ratio: float
    ) -> list[dict]:
        coco, directory = _load_checked_coco(ann_file), os.path.dirname(os.path.abspath(ann_file))
        if not (coco['images'] and ratio):
            return []
        id_by_name = dict(zip(self._metainfo['classes'], self.cat_ids, strict=True))
        name_by_id = {category['id']: category['name'] for category in coco['categories']}
        box_classes = {name_by_id[box['category_id']] for box in coco['annotations']}
        if unknown_names := sorted(box_classes.difference(self.file_classes)):
            raise MMPolypError(  # those lesions would be trained as background
                f'{ann_file} has boxes of {unknown_names}, but {self.ann_file} has the classes '
                f'{self.file_classes}; rename or drop them with mmpolyp import --classes'
            )
        annotations = [
            box | {'category_id': id_by_name.get(name_by_id[box['category_id']])}
            for box in coco['annotations']
        ]
        images = [
            image | {'file_name': os.path.join(directory, image['file_name'])}
            for image in coco['images']
        ]
        records = self._parse_records({**coco, 'images': images, 'annotations': annotations})
        repeat_factor = min(ratio * labelled_count / len(records), MAX_EXTRA_REPEAT_FACTOR)
        mean_weight = np.mean([record['sample_weight'] for record in records])
        scale = repeat_factor * mean_labelled_weight / mean_weight
        return [
            record | {'sample_weight': record['sample_weight'] * scale, 'is_extra': True}
            for record in records
        ]

    def filter_data(self) -> list[dict]:
        return self.data_list

    @cached_property
    def sample_weights(self) -> list[float]:
        """The relative probability of each image, for ``VideoBalancedSampler`` and mosaics."""
        return [self.get_data_info(index)['sample_weight'] for index in range(len(self))]

    @cached_property
    def _cumulative_weights(self) -> list[float]:
        return np.cumsum(self.sample_weights).tolist()

    def _load_random_sample(self, transform_count: int) -> dict[str, Any]:
        """Draw an image by its weight, and apply the first ``transform_count`` transforms."""
        [index] = random.choices(range(len(self)), cum_weights=self._cumulative_weights)
        results = self.get_data_info(index)
        for transform in self.pipeline.transforms[:transform_count]:
            results = transform(results)
        return results

    def fill_image_cache(self) -> None:
        """Load the images into the pipeline's ``LoadShrunkFrame``, the most often sampled first."""
        order = np.argsort(np.negative(self.sample_weights), kind='stable').tolist()
        for transform in self.pipeline.transforms:
            if isinstance(transform, LoadShrunkFrame):
                transform.fill_cache([self.get_data_info(index)['img_path'] for index in order])


def _load_checked_coco(ann_file: str, image_directory: str | None = None) -> Coco:
    require_labels(ann_file)
    coco, diagnostics = load_coco_labels(ann_file, image_directory)
    for line in format_diagnostics(diagnostics):
        print_log(f'{ann_file}: {line}', 'current', logging.WARNING)
    require_image_files(coco['images'], ann_file)
    return coco


def _select_categories(categories: list[dict], classes: Any, ann_file: str) -> list[dict]:
    """Return the categories that ``metainfo.classes`` names, in its order."""
    category_by_name = {category['name']: category for category in categories}
    names = [classes] if isinstance(classes, str) else classes
    if unknown_names := [name for name in names if name not in category_by_name]:
        raise MMPolypError(
            f'{ann_file} has the classes {list(category_by_name)}, but metainfo.classes names '
            f'{unknown_names}'
        )
    return [category_by_name[name] for name in names]
