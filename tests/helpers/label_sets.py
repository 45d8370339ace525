"""Building small labelled datasets, importing them, and inspecting the result."""

import itertools
import json
from pathlib import Path

import cv2
import numpy as np

from mmpolyp.data.io.images import write_image
from mmpolyp.data.labels.importer import import_labels
from mmpolyp.structures.coco import get_coco_image_path, load_coco

WIDTH, HEIGHT = 80, 60
BOX = (10, 20, 40, 50)
_seeds = itertools.count()


def make_random_image(seed, size=(WIDTH, HEIGHT)):
    """Return a smooth random BGR image. Images with different seeds are not near-duplicates."""
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)


def make_box_mask(*boxes, value=255):
    """Return a greyscale mask with each xyxy box filled with ``value``."""
    image = np.zeros((HEIGHT, WIDTH), np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = value
    return image


def make_voc_xml(*boxes, name='polyp', extra='', size=(WIDTH, HEIGHT)):
    """Return Pascal VOC XML for xyxy boxes of class ``name``. Each object includes ``extra``."""
    tags = ('xmin', 'ymin', 'xmax', 'ymax')
    objects = ''.join(
        f'<object><name>{name}</name>{extra}<bndbox>'
        + ''.join(f'<{tag}>{value}</{tag}>' for tag, value in zip(tags, box, strict=True))
        + '</bndbox></object>\n'
        for box in boxes
    )
    return (
        '<annotation><filename>stale.jpg</filename><owner><name>Owner</name></owner>\n'
        f'<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>'
    )


def write_files(root, files):
    """Write ``{relative path: content}`` under ``root``, and return ``root``.

    The content is an image array, a dict for JSON, text, bytes, or None for a unique random image.
    """
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, np.ndarray):
            write_image(path, make_random_image(next(_seeds)) if content is None else content)
        else:
            content = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def run_import(directory, files, source='', **options):
    """Write ``files`` to ``directory/set``, and import ``source`` within it to ``directory/out``.

    Returns:
        The import's result, and each image's COCO record by its path in the dataset, extended by
        its ``split``, ``video``, xyxy ``boxes``, ``classes`` and ``instances``.
    """
    root = write_files(directory / 'set', files)
    result = import_labels(root / source, directory / 'out', **options)
    images = {}
    for file in (result.train, result.val, result.test):
        coco = load_coco(file)
        class_names = {category['id']: category['name'] for category in coco['categories']}
        videos = {video['id']: video for video in coco['videos']}
        for image in coco['images']:
            path = get_coco_image_path(file, image).resolve()
            assert path.is_file() and not Path(image['file_name']).is_absolute()
            annotations = [x for x in coco['annotations'] if x['image_id'] == image['id']]
            boxes = (annotation['bbox'] for annotation in annotations)
            images[path.relative_to(directory.resolve()).as_posix().removeprefix('set/')] = {
                **image,
                'split': file.stem,
                'video': videos.get(image.get('video_id')),
                'boxes': [(x, y, x + w, y + h) for x, y, w, h in boxes],
                'classes': [class_names[annotation['category_id']] for annotation in annotations],
                'instances': [annotation.get('instance_id') for annotation in annotations],
            }
    return result, images


def get_column(images, key):
    """Return the value of ``key`` in each image record, by image path."""
    return {name: image.get(key) for name, image in images.items()}


def get_diagnostic_subjects(result, phrase):
    """Return the files and names of the diagnostics whose message contains ``phrase``."""
    return [name for message, names in result.notes.items() if phrase in message for name in names]


def get_lesions(images):
    """Return each image's sorted ``(class name, rounded box)`` pairs, by its stem."""
    return {
        Path(name).stem: sorted(
            (class_name, tuple(map(round, box)))
            for class_name, box in zip(image['classes'], image['boxes'], strict=True)
        )
        for name, image in images.items()
    }
