"""``LesionDataset`` with extra sources and selected classes, and mosaics of its images."""

import json

import cv2
import numpy as np
import pytest
from mmengine.runner import Runner

from helpers.training import build_tiny_config
from mmpolyp.plugin.datasets import LesionDataset, VideoBalancedSampler
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import read_json, write_json

BOX = (30, 20, 40, 30)  # x, y, width, height


def write_coco(directory, image_count, categories, box_category_id=None):
    """Write grey images, with a white rectangle if ``box_category_id`` is set."""
    directory.mkdir()
    image, (x, y, width, height) = np.full((80, 100, 3), 60, np.uint8), BOX
    image[y : y + height, x : x + width] = 255 if box_category_id else 60
    for index in range(image_count):
        cv2.imwrite(str(directory / f'{index}.png'), image)
    coco = {
        'images': [{'id': index, 'file_name': f'{index}.png'} for index in range(image_count)],
        'annotations': [
            {'id': index, 'image_id': index, 'bbox': BOX, 'category_id': box_category_id}
            for index in range(image_count if box_category_id else 0)
        ],
        'categories': [{'id': key, 'name': name} for key, name in categories.items()],
    }
    (directory / 'coco.json').write_text(json.dumps(coco))
    return str(directory / 'coco.json')


@pytest.fixture
def labels(tmp_path):
    return write_coco(tmp_path / 'labels', 10, {1: 'ulcer', 2: 'polyp'}, 1)


def test_extra_sources_are_sampled_at_their_ratios(labels, tmp_path):
    sources = dict(
        negatives=dict(ann_file=write_coco(tmp_path / 'negatives', 40, {}), ratio=0.5),
        pool=dict(ann_file=write_coco(tmp_path / 'pool', 20, {1: 'polyp'}, 1), ratio=2),
        single=dict(ann_file=write_coco(tmp_path / 'single', 1, {}), ratio=1),
        empty=dict(ann_file=write_coco(tmp_path / 'empty', 0, {}), ratio=1),
    )
    dataset = LesionDataset(ann_file=labels, extra_sources=sources)
    records = [
        dataset.get_data_info(index) for index in VideoBalancedSampler(dataset, epoch_size=3900)
    ]
    directories = [record['img_path'].split('/')[-2] for record in records]
    counts = {name: directories.count(name) for name in set(directories)}
    expected = dict(labels=1000, negatives=500, pool=2000, single=400)  # the last is capped
    assert counts == pytest.approx(expected, abs=20)
    assert records[directories.index('pool')]['instances'][0]['bbox_label'] == 1  # by its name


def test_extra_source_with_unknown_class_is_rejected(labels, tmp_path):
    pool = write_coco(tmp_path / 'pool', 2, {1: 'polyp', 2: 'adenoma'}, 1)
    coco = read_json(pool)
    coco['annotations'][0]['category_id'] = 2
    write_json(pool, coco)
    with pytest.raises(MMPolypError, match=r"pool.coco.json has boxes of \['adenoma'\]"):
        LesionDataset(ann_file=labels, extra_sources=dict(pool=dict(ann_file=pool, ratio=1)))


def test_config_applies_ratio_or_rejects_sampler(labels, tmp_path):
    negatives = dict(ann_file=write_coco(tmp_path / 'negatives', 40, {}), ratio=0.25)
    options = {'train_dataloader.dataset.extra_sources': dict(negatives=negatives)}
    cfg = build_tiny_config('realtime_n', labels, tmp_path, options)
    indices = Runner.from_cfg(cfg).train_dataloader.sampler
    assert np.mean([index >= 10 for index in indices]) == pytest.approx(0.25 / 1.25, abs=0.05)

    loader = cfg.train_dataloader.to_dict()
    wrapper = dict(type='RepeatDataset', times=2, dataset=loader['dataset'])
    for changes in dict(sampler=dict(type='ClassAwareSampler')), dict(dataset=wrapper):
        cfg.train_dataloader = loader | changes
        with pytest.raises(MMPolypError, match='extra_sources needs'):
            Runner.from_cfg(cfg)


def test_metainfo_selects_and_orders_classes(labels):
    dataset = LesionDataset(ann_file=labels, metainfo=dict(classes=('polyp', 'ulcer')))
    assert dataset.get_data_info(0)['instances'][0]['bbox_label'] == 1
    dataset = LesionDataset(ann_file=labels, metainfo=dict(classes=('polyp',)))
    assert dataset.metainfo['classes'] == ('polyp',) and not dataset.get_data_info(0)['instances']
    with pytest.raises(MMPolypError, match=r"metainfo.classes names \['adenoma'\]"):
        LesionDataset(ann_file=labels, metainfo=dict(classes=('adenoma',)))


@pytest.mark.parametrize('loader', ['LoadAnnotations', 'LoadLesions'])
def test_mosaic_boxes_match_lesion_pixels(labels, loader):
    pipeline = [
        dict(type=loader, _scope_='mmdet'),
        dict(type='LoadShrunkFrame', side=100),
        dict(type='RandomMosaic', size=(128, 96), zoom=(0.6, 0.7), shift=0, mosaic_prob=1),
    ]
    dataset = LesionDataset(ann_file=labels, pipeline=pipeline)
    for index in range(len(dataset)):
        sample = dataset[index]
        _, _, stats, _ = cv2.connectedComponentsWithStats(np.uint8(sample['img'][..., 0] > 150))
        expected = np.hstack([stats[1:, :2], stats[1:, :2] + stats[1:, 2:4]])
        errors = np.abs(sample['gt_bboxes'].numpy()[:, None] - expected).max(2)
        assert errors.shape == (4, 4) and errors.min(1).max() <= 1
        assert len(sample['gt_bboxes_labels']) == 4
