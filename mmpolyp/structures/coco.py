"""Loading, validating and saving the project's label format: COCO JSON, with videos."""

import unicodedata
from math import isfinite
from pathlib import Path
from typing import Any

from mmpolyp.structures.coco_dialects import (
    PATIENT_KEYS,
    check_coco_box_format,
    drop_parent_categories,
    get_patient_field,
    infer_videos,
    standardise_annotations,
)
from mmpolyp.utils.errors import MMPolypError, check_version
from mmpolyp.utils.files import PathLike, read_json, write_json

Coco = dict[str, Any]
COCO_FORMAT_VERSION = 1
LABEL_SOURCE_KEY = 'labelled_in'  # the key of an image's source, in a dataset that merges several
IMPORT_RECORD_KEY = 'mmpolyp_import'  # the key of the settings and diagnostics of `mmpolyp import`


def load_coco(path: PathLike) -> Coco:
    """Load and validate a COCO file, and standardise it if another tool wrote it.

    The result always has ``images``, ``annotations``, ``categories`` and ``videos``.
    """
    coco = check_coco(read_json(path), path)
    standardise_coco(coco, path)
    return coco


def standardise_coco(coco: Coco, source: object) -> dict[str, list[dict[str, Any]]]:
    """Convert another tool's COCO dialect to the standard, in place. Our own files are unchanged.

    Returns:
        The annotations that were changed notably, by the message that describes the change.

    Raises:
        MMPolypError: If the boxes are not [x, y, width, height] in pixels.
    """
    if 'mmpolyp_version' in coco:
        return {}
    for image in coco['images']:
        if image.keys() & PATIENT_KEYS:
            image['patient'] = get_patient_field(image)
    coco['categories'] = drop_parent_categories(coco['categories'], coco['annotations'])
    check_coco_box_format(coco['images'], coco['annotations'], source)
    return standardise_annotations(coco['annotations'], source)


def check_coco(content: Any, source: object) -> Coco:
    """Validate parsed JSON as COCO, and return a shallow copy that has all four lists.

    Images, categories and videos need unique ids, every referenced id must exist, and a box is
    four finite numbers with a non-negative size. Annotations need no ids.

    Raises:
        MMPolypError: Names ``source`` and the invalid entry.
    """
    if not isinstance(content, dict) or not isinstance(content.get('images'), list):
        raise MMPolypError(f'{source}: not a COCO file: it has no list "images"')
    check_version(content.get('mmpolyp_version', COCO_FORMAT_VERSION), COCO_FORMAT_VERSION, source)
    coco = dict(content)
    if 'videos' not in coco:
        coco['videos'] = infer_videos(coco['images'])
    ids: dict[str, set[int | str]] = {key: set() for key in _ENTRY_CHECKS}
    for key, check_entry in _ENTRY_CHECKS.items():
        if coco.get(key) is None:
            coco[key] = []
        if not isinstance(coco[key], list):
            raise MMPolypError(f'{source}: "{key}" is not a list')
        for index, entry in enumerate(coco[key]):
            try:
                if type(entry) is not dict:
                    raise ValueError('not an object')
                if key != 'annotations':
                    _add_unique_id(entry.get('id'), ids[key])
                check_entry(entry, ids)
            except ValueError as error:
                raise MMPolypError(f'{source}: {key}[{index}]: {error}') from None
    return coco


def _add_unique_id(entry_id: Any, used_ids: set) -> None:
    if type(entry_id) not in (int, str):
        raise ValueError(f'the id is {entry_id!r:.40}, not an integer or a string')
    if entry_id in used_ids:
        raise ValueError(f'the id {entry_id!r:.40} is used twice')
    used_ids.add(entry_id)


def _is_finite_number(value: Any) -> bool:
    return isfinite(value) if type(value) is float else type(value) is int and abs(value) < 2**63


def _check_reference(entry: dict, field: str, valid_ids: set) -> None:
    value = entry.get(field)
    if type(value) not in (int, str) or value not in valid_ids:
        raise ValueError(f'{field} is {value!r:.40}, and no {field[:-3]} has that id')


def _check_video(video: dict, ids: dict[str, set]) -> None:
    fps = video.get('fps')
    if fps is not None and not (_is_finite_number(fps) and fps > 0):
        raise ValueError(f'fps is {fps!r:.40}, not a positive number')


def _check_category(category: dict, ids: dict[str, set]) -> None:
    if type(category.get('name')) is not str:
        raise ValueError('it has no name')


def _check_image(image: dict, ids: dict[str, set]) -> None:
    if type(image.get('file_name')) is not str:
        raise ValueError('it has no file_name')
    for field in ('width', 'height', 'frame_id'):
        value = image.get(field)
        if value is not None and not (_is_finite_number(value) and value >= 0 and value % 1 == 0):
            raise ValueError(f'{field} is {value!r:.40}, not a non-negative integer')
    if image.get('video_id') is not None:
        _check_reference(image, 'video_id', ids['videos'])


def _check_annotation(annotation: dict, ids: dict[str, set]) -> None:
    _check_reference(annotation, 'image_id', ids['images'])
    _check_reference(annotation, 'category_id', ids['categories'])
    box = annotation.get('bbox')
    if type(box) is not list or len(box) != 4 or not all(map(_is_finite_number, box)):
        raise ValueError(f'bbox is {box!r:.60}, not four finite numbers')
    if box[2] < 0 or box[3] < 0:
        raise ValueError(f'bbox {box} has a negative size; it must be [x, y, width, height]')
    if 'score' in annotation and not _is_finite_number(annotation['score']):
        raise ValueError(f'score is {annotation["score"]!r:.40}, not a finite number')
    if annotation.get('iscrowd') not in (None, 0, 1):
        raise ValueError(f'iscrowd is {annotation["iscrowd"]!r:.40}, not the number 0 or 1')
    if type(annotation.get('instance_id')) in (list, dict):
        raise ValueError('instance_id is not a number or a string')


# In this order, each list refers only to those before it.
_ENTRY_CHECKS = {
    'videos': _check_video,
    'categories': _check_category,
    'images': _check_image,
    'annotations': _check_annotation,
}


def save_coco(path: PathLike, coco: Coco) -> None:
    """Write a COCO file atomically, with the format version."""
    write_json(path, {**coco, 'mmpolyp_version': COCO_FORMAT_VERSION})


def normalise_class_name(name: str) -> str:
    """Normalise a class name's Unicode form, whitespace and case: "Polyp " equals "polyp"."""
    return ' '.join(unicodedata.normalize('NFKC', name).split()).casefold()


def get_coco_image_path(coco_path: PathLike, image: dict[str, Any]) -> Path:
    """Return an image's path. A relative ``file_name`` is relative to the COCO file."""
    return Path(coco_path).parent / image['file_name']
