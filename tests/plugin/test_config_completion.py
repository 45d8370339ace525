"""Standard config settings with the plugin's datasets and hooks."""

import pytest
from mmengine.runner import Runner

from helpers.stock_detectors import build_stock_config
from helpers.training import build_tiny_config, get_logged_values, load_weights_only, run_training
from mmpolyp.plugin.engine.metric import LesionMetric
from mmpolyp.structures.coco import load_coco, save_coco
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    save_coco_with_relative_paths,
)
from mmpolyp.utils.errors import MMPolypError


def concatenate_files(cfg, *ann_files):
    datasets = [{**cfg.train_dataloader.dataset, 'ann_file': str(path)} for path in ann_files]
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=datasets)
    return cfg


def test_concat_dataset_trains_with_ppg_and_rejects_different_classes(labelled, tmp_path):
    coco, second_file = load_coco(labelled), labelled.with_name('second.json')
    save_coco(second_file, coco)
    hook = dict(type='PPGHook', unlabelled=str(labelled), rounds=1)
    options = {'custom_hooks': [hook], 'train_dataloader.batch_size': 12}
    cfg = build_tiny_config('realtime_n', labelled, tmp_path, options)
    assert run_training(concatenate_files(cfg, labelled, second_file)).iter == 2
    metainfo = load_weights_only(tmp_path / 'epoch_1.pth')['meta']['dataset_meta']
    assert tuple(metainfo['classes']) == ('polyp', 'ulcer')

    coco['categories'][1]['name'] = 'cancer'
    save_coco(second_file, coco)
    with pytest.raises(MMPolypError, match=r"second.json has the classes \['polyp', 'cancer'\]"):
        Runner.from_cfg(cfg)


def test_num_classes_follows_metainfo(labelled, tmp_path):
    options = {'train_dataloader.dataset.metainfo': dict(classes=('ulcer',))}
    runner = Runner.from_cfg(build_tiny_config('realtime_n', labelled, tmp_path, options))
    assert runner.model.bbox_head.num_classes == 1


def test_labelled_option_replaces_datasets_of_stock_config(labelled, tmp_path):
    for split in 'train', 'test':
        save_coco_with_relative_paths(
            tmp_path / f'{split}.json', load_coco_with_absolute_paths(labelled)
        )
    cfg = build_stock_config('yolox', tmp_path / 'missing.json', tmp_path)
    cfg.update(labelled=str(tmp_path), custom_hooks=[dict(type='RepeatableHook')])
    runner = Runner.from_cfg(cfg)
    assert len(runner.train_dataloader.dataset) == len(runner.test_dataloader.dataset) == 12
    assert runner.train_dataloader.dataset[0]['inputs'].shape == (3, 64, 64)
    assert isinstance(runner.test_evaluator.metrics[0], LesionMetric)


def test_auto_scale_lr_counts_accumulated_batches(labelled, tmp_path):
    options = {'optim_wrapper.accumulative_counts': 3, 'param_scheduler': None}
    runner = run_training(build_tiny_config('centernet_r50', labelled, tmp_path, options))
    base_lr, base_batch_size = runner.cfg.optim_wrapper.optimizer.lr, 8
    assert get_logged_values(runner, 'lr') == pytest.approx(base_lr * 3 * 4 / base_batch_size)
