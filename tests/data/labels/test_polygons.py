"""Segmentations survive an import from every format, as rasterised by pycocotools."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from helpers.label_sets import HEIGHT, WIDTH, get_diagnostic_subjects, make_voc_xml, run_import
from mmpolyp.data.labels.importer import import_labels

VERTICES = np.array([[10, 20], [50, 8], [62, 40], [34, 30], [18, 52]])
MASK = coco_masks.decode(coco_masks.frPyObjects([VERTICES.ravel().tolist()], HEIGHT, WIDTH))[..., 0]
BOX = (10, 8, 62, 52)


def make_coco_files(segmentation):
    box = {'image_id': 1, 'category_id': 1, 'bbox': [10, 8, 52, 44], 'segmentation': segmentation}
    images, categories = [{'id': 1, 'file_name': 'images/a.jpg'}], [{'id': 1, 'name': 'polyp'}]
    return {'labels.json': {'images': images, 'annotations': [box], 'categories': categories}}


def encode_uncompressed_rle():
    changes = np.flatnonzero(np.diff(MASK.ravel('F'), prepend=0, append=1))
    return {'size': [HEIGHT, WIDTH], 'counts': np.diff(changes, prepend=0).tolist()}


YOLO_POLYGON = '0 ' + ' '.join(map(str, (VERTICES / (WIDTH, HEIGHT)).ravel()))
LABEL_FILES = {
    'mask': {'masks/a.png': MASK * 255},
    'larger mask': {'masks/a.png': cv2.resize(MASK * 255, None, fx=3, fy=3)},
    'boxes with masks': {'masks/a.jpg': MASK * 255, 'labels/a.xml': make_voc_xml(BOX)},
    'yolo': {'labels/a.txt': YOLO_POLYGON},
    'polygon': make_coco_files([VERTICES.ravel().tolist()]),
    'flat list': make_coco_files(VERTICES.ravel().tolist()),
    'run lengths': make_coco_files(encode_uncompressed_rle()),
    'compressed': make_coco_files(
        {'size': [HEIGHT, WIDTH], 'counts': coco_masks.encode(MASK)['counts'].decode()}
    ),
}


@pytest.mark.parametrize('variant', LABEL_FILES)
def test_import_preserves_segmentation(tmp_path, variant):
    result, _ = run_import(tmp_path, {'images/a.jpg': None, **LABEL_FILES[variant]})
    for file in (result.train, import_labels(tmp_path / 'out', tmp_path / 'again').train):
        labels = COCO(file)
        decoded = labels.annToMask(labels.anns[1])
        assert (decoded & MASK).sum() / (decoded | MASK).sum() > 0.88


@pytest.mark.parametrize(
    'segmentation',
    [[], [[1, 2]], [[1, 2, 3]], [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]], 'text', {'size': 3}, [['a'] * 6]],
)
def test_malformed_segmentation_keeps_box(tmp_path, segmentation):
    result, images = run_import(tmp_path, {'images/a.jpg': None, **make_coco_files(segmentation)})
    assert images['images/a.jpg']['boxes'] == [BOX]
    assert 'segmentation' not in COCO(result.train).anns[1]


def test_mismatched_mask_is_reported(tmp_path):
    files = {
        'images/a.jpg': None,
        'masks/a.png': MASK * 255,
        'labels/a.xml': make_voc_xml((0, 0, 20, 20)),
    }
    assert get_diagnostic_subjects(run_import(tmp_path, files)[0], 'only the box') == [
        'images/a.jpg'
    ]
