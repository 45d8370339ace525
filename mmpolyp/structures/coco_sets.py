"""Operations on COCO datasets: subsetting, merging, and absolute or relative image paths."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from mmpolyp.structures.coco import Coco, load_coco, normalise_class_name, save_coco
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, get_relative_path

Item = TypeVar('Item')


def load_coco_with_absolute_paths(path: PathLike) -> Coco:
    """Load a COCO file and make each ``file_name`` absolute, so that datasets can be merged."""
    return make_coco_paths_absolute(load_coco(path), path)


def make_coco_paths_absolute(coco: Coco, path: PathLike) -> Coco:
    """Return ``coco``, which was loaded from the file at ``path``, with absolute paths."""
    directory = Path(path).parent.resolve()
    return map_coco_paths(coco, lambda name: os.path.abspath(directory / name))


def save_coco_with_relative_paths(path: Path, coco: Coco) -> Path:
    """Save a dataset with its absolute file names made relative to ``path``. Returns ``path``."""
    directory = path.parent.resolve()
    save_coco(path, map_coco_paths(coco, lambda name: get_relative_path(name, directory)))
    return path


def map_coco_paths(coco: Coco, convert: Callable[[str], str]) -> Coco:
    """Apply ``convert`` to each image's ``file_name`` and to each video's ``fingerprints``."""
    images = [{**image, 'file_name': convert(image['file_name'])} for image in coco['images']]
    videos = [
        {**video, 'fingerprints': convert(path)}
        if isinstance(path := video.get('fingerprints'), str)
        else video
        for video in coco.get('videos', ())
    ]
    return {**coco, 'images': images, 'videos': videos}


def select_coco_subset(coco: Coco, images: Iterable[dict]) -> Coco:
    """Return ``coco`` with only ``images``, and their annotations and videos."""
    images = list(images)
    image_ids = {image.get('id') for image in images}
    video_ids = {image.get('video_id') for image in images}
    return {
        **coco,
        'images': images,
        'annotations': [entry for entry in coco['annotations'] if entry['image_id'] in image_ids],
        'videos': [video for video in coco['videos'] if video['id'] in video_ids],
    }


def strip_coco_labels(coco: Coco) -> Coco:
    """Return ``coco`` as an unlabelled image list.

    The categories are removed too: with them, the images would count as negative frames.
    """
    return {**coco, 'annotations': [], 'categories': []}


def sample_evenly(images: Sequence[Item], count: int) -> list[Item]:
    """Sample at most ``count`` of ``images``, at evenly spaced indices."""
    count = min(count, len(images))
    return [images[index * len(images) // count] for index in range(count)]


def merge_coco_datasets(datasets: Sequence[Coco]) -> Coco:
    """Merge datasets, renumbering their videos, images and annotations from 1.

    Raises:
        MMPolypError: If a box's class is not in the first dataset. Classes are matched by name.
    """
    categories = datasets[0]['categories']
    category_ids = {
        normalise_class_name(category['name']): category['id'] for category in categories
    }
    merged: Coco = {'categories': categories, 'videos': [], 'images': [], 'annotations': []}

    def add_entry(key: str, entry: dict, **overrides: object) -> int:
        merged[key].append({**entry, **overrides, 'id': len(merged[key]) + 1})
        return len(merged[key])

    for coco in datasets:
        class_names = {category['id']: category['name'] for category in coco['categories']}
        new_video_ids = {video['id']: add_entry('videos', video) for video in coco['videos']}
        new_image_ids = {}
        for image in coco['images']:
            video_id = image.get('video_id')
            overrides = {'video_id': new_video_ids[video_id]} if video_id in new_video_ids else {}
            new_image_ids[image['id']] = add_entry('images', image, **overrides)
        for annotation in coco['annotations']:
            name = class_names[annotation['category_id']]
            if (category_id := category_ids.get(normalise_class_name(name))) is None:
                raise MMPolypError(f'the class {name!r} is not among {list(category_ids)}')
            image_id = new_image_ids[annotation['image_id']]
            add_entry('annotations', annotation, image_id=image_id, category_id=category_id)
    return merged
