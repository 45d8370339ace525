"""Excluding labelled lesions from a ``--clean`` source, so that none is trained as a negative."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mmpolyp.data.labels.reading.loading import read_label_sets
from mmpolyp.data.pool.index import is_pool
from mmpolyp.data.sources.frame_list import build_image_list
from mmpolyp.data.splits.groups import find_groups
from mmpolyp.data.splits.held_out import HeldOut, drop_held_out
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths, select_coco_subset
from mmpolyp.utils.errors import MMPolypError


def drop_labelled_lesions(frames: Coco, source: Path) -> Coco:
    """Remove the ``frames`` that have a box in the labels of ``source``, each with its group.

    Args:
        frames: The frames of ``source``, with absolute file names.
    """
    lesion_paths = _list_lesion_files(source)
    if not lesion_paths:
        return frames
    groups = find_groups(frames)
    pairs = list(zip(frames['images'], groups, strict=True))
    lesion_groups = {group for image, group in pairs if _get_origin(image, source) in lesion_paths}
    # Curation may have kept only a duplicate of a labelled image, or another frame of its video.
    stills = build_image_list(Path(path) for path in lesion_paths if not is_video_file(path))
    remaining, _ = drop_held_out(
        frames, HeldOut.from_coco(stills, use_names=False, require_files=False)
    )
    remaining_ids = {image['id'] for image in remaining['images']}
    return select_coco_subset(
        frames,
        (
            image
            for image, group in pairs
            if image['id'] in remaining_ids and group not in lesion_groups
        ),
    )


def _list_lesion_files(source: Path) -> set[str]:
    """Return the absolute paths of the images and videos that have a box in ``source``."""
    if source.suffix.lower() == '.json':
        coco = load_coco_with_absolute_paths(source)
        image_ids = {box['image_id'] for box in coco['annotations']}
        return {image['file_name'] for image in coco['images'] if image['id'] in image_ids}
    if source.is_dir() and not is_pool(source):
        with suppress(MMPolypError), TemporaryDirectory() as directory:  # most have no labels
            [labels] = read_label_sets([source], extraction_directory=Path(directory))
            samples = (sample for sample in labels.samples if sample.boxes)
            return {os.path.abspath(labels.get_path(sample.image)) for sample in samples}
    return set()


def _get_origin(image: dict, source: Path) -> str:
    """Return the path of the file that an image came from. A directory is curated into a pool."""
    if source.is_dir():
        return str(source / image['source'].removeprefix(f'{source.name}/'))
    return image['file_name']
