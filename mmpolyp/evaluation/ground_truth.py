"""The ground truth of an evaluation, as column arrays."""

from collections import defaultdict

import numpy as np

from mmpolyp.evaluation.results import IdColumn, extract_numbers, extract_xywh
from mmpolyp.structures.coco import LABEL_SOURCE_KEY, Coco
from mmpolyp.structures.coco_dialects import is_detections_file
from mmpolyp.utils.errors import MMPolypError

MAX_BOXES_PER_IMAGE = 1000


class GroundTruth:
    """A validated COCO label file. ``source`` is the name to use in errors.

    Attributes:
        images: COCO's image entries, sorted by id.
        class_names: The category names, sorted by id.
        videos: COCO's video entries, by id.
        image_indices, labels: For each box, its index into ``images`` and ``class_names``.
        xywh, areas, is_crowd: For each box, its ``bbox``, ``area`` and ``iscrowd``.
    """

    def __init__(self, coco: Coco, source: object = 'the ground truth') -> None:
        if not coco['images']:
            raise MMPolypError(f'{source}: it lists no images')
        # pycocotools breaks ties between scores by image id.
        self.images = sorted(coco['images'], key=_get_id_sort_key)
        categories = sorted(coco['categories'], key=_get_id_sort_key)
        self.class_names = [str(category['name']) for category in categories]
        self.videos = {video['id']: video for video in coco.get('videos', [])}
        self.image_index_by_id = {image['id']: index for index, image in enumerate(self.images)}
        self.label_by_id = {category['id']: label for label, category in enumerate(categories)}
        self.annotations = annotations = coco['annotations']
        if annotations and is_detections_file(coco):
            raise MMPolypError(f'{source}: these are detections; pass the ground truth file first')
        self.xywh = extract_xywh(annotations, source)
        if not self.xywh.any(1).all():
            raise MMPolypError(
                f'{source}: a bbox is [0, 0, 0, 0]; a negative frame must have no annotation'
            )
        image_ids = IdColumn('image_id', source).extend(annotations)
        self.image_indices = image_ids.map_ids(self.image_index_by_id)
        self.labels = IdColumn('category_id', source).extend(annotations).map_ids(self.label_by_id)
        if np.bincount(self.image_indices, minlength=1).max() > MAX_BOXES_PER_IMAGE:
            raise MMPolypError(
                f'{source}: an image has more than {MAX_BOXES_PER_IMAGE} ground-truth boxes'
            )
        areas = [
            {'area': box.get('area') or box['bbox'][2] * box['bbox'][3]} for box in annotations
        ]
        self.areas = extract_numbers(areas, 'area', (), source)
        self.is_crowd = np.array([bool(box.get('iscrowd')) for box in annotations], bool)

    def group_by_source(self) -> dict[str, list[int]]:
        """Return the indices into ``images`` for each label source."""
        indices_by_source = defaultdict(list)
        for index, image in enumerate(self.images):
            indices_by_source[str(image.get(LABEL_SOURCE_KEY, 'Others'))].append(index)
        return dict(indices_by_source)


def _get_id_sort_key(entry: dict) -> tuple[bool, int | str]:
    return isinstance(entry['id'], str), entry['id']
