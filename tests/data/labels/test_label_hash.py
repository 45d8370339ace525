"""The label hash is stored in ``fit.json``, so it must equal that of release 0.2.0.

Each expected digest was computed by that release, with ``IMAGES_HASH`` as the hash of the images.
"""

from dataclasses import replace

import numpy as np
import pytest

from helpers.label_sets import BOX, make_box_mask, make_voc_xml, write_files
from mmpolyp.data.labels.label_hash import hash_label_set
from mmpolyp.data.labels.reading.loading import read_label_sets

IMAGES_HASH = '0123456789abcdef'
COCO = {
    'mmpolyp_version': 1,
    'mmpolyp_import': {'published': True, 'notes': ['Found copies (1): é.jpg.']},
    'categories': [{'id': 1, 'name': 'polyp'}],
    'videos': [{'id': 1, 'name': 'clip', 'fps': 29.97}],
    'images': [
        {'id': 1, 'file_name': 'é.jpg', 'video_id': 1, 'frame_id': 3, 'patient': 'P1'},
        {'id': 2, 'file_name': 'b.jpg', 'width': 80, 'height': 60, 'split': 'test'},
    ],
    'annotations': [
        {
            'image_id': 1,
            'category_id': 1,
            'bbox': [10, 20, 30.5, 30],
            'instance_id': 7,
            'iscrowd': 1,
            'segmentation': [[10, 20, 40, 20, 40, 50]],
        }
    ],
}
DATASETS = {
    'coco with every field': {'é.jpg': None, 'b.jpg': None, 'labels.json': COCO},
    'mixed formats': {
        **dict.fromkeys(['a.jpg', 'b.jpg', 'c.jpg', 'd.jpg', 'unlabelled.jpg']),
        'xml/a.xml': make_voc_xml(BOX),
        'labels/b.txt': '0 .5 .5 .25 .5\n1 .25 .25 .25 .25',
        'bbox/c.txt': '10 20 40 50',
        'kavsir_bboxes.json': {'d': {'bbox': []}},
    },
    'inferred mask classes': {
        **dict.fromkeys(['a.jpg', 'b.jpg']),
        'masks/a.png': np.dstack([make_box_mask(), make_box_mask(), make_box_mask(BOX)]),
        'masks/b.png': np.dstack([make_box_mask(), make_box_mask(BOX), make_box_mask()]),
    },
    'inferred video': {
        f'frame_{frame:06}.{suffix}': content
        for frame in range(10)
        for suffix, content in (('jpg', None), ('txt', '10 20 40 50'))
    },
    'public dataset': {
        f'{subset}/{directory}/{video}/0001.{suffix}': content
        for subset, video in (('TrainValid', 1), ('Test', 101))
        for directory, suffix, content in (('Images', 'jpg', None), ('Annotations', 'txt', '0'))
    },
}


@pytest.mark.parametrize(
    'dataset, expected',
    [
        ('coco with every field', '7660e5b8385b7ce0'),
        ('mixed formats', 'bb0a8bddd0dea24e'),
        ('inferred mask classes', 'cab5c7822791fd00'),
        ('inferred video', 'fca0bf4a817bd97b'),
        ('public dataset', '7a173a0a605f5b2d'),
    ],
)
def test_label_hash_matches_release(tmp_path, dataset, expected):
    source = write_files(tmp_path / 'set', DATASETS[dataset])
    (label_set,) = read_label_sets([source], extraction_directory=tmp_path / 'extracted')
    assert hash_label_set(label_set, IMAGES_HASH) == expected
    assert (
        hash_label_set(replace(label_set, root='/moved', diagnostics=[]), IMAGES_HASH) == expected
    )
