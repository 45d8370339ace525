"""Pseudo-labelling with DetectorTeacher."""

import pytest
import torch
from mmengine.runner import Runner
from pycocotools.coco import COCO

from helpers.training import build_tiny_config, load_weights_only, read_training_log, run_training
from mmpolyp.export.exporter import export_model
from mmpolyp.plugin.distillation import TeacherLabelHook
from mmpolyp.plugin.engine.config_completion import set_num_classes
from mmpolyp.plugin.ppg import DetectorTeacher
from mmpolyp.training import configs
from mmpolyp.utils.errors import MMPolypError

CLASSES = ('polyp', 'ulcer')


def train_teacher(cfg):
    """Train ``cfg``, and return the arguments of its ``DetectorTeacher``."""
    run_training(cfg)
    config_path = f'{cfg.work_dir}/teacher.py'
    with open(config_path, 'w') as file:
        file.write(cfg.pretty_text)
    return dict(config=config_path, checkpoint=f'{cfg.work_dir}/epoch_1.pth')


@pytest.fixture(scope='module')
def vit_teacher(labelled, tmp_path_factory):
    cfg = build_tiny_config('realtime_n', labelled, tmp_path_factory.mktemp('vit'))
    cfg.model = configs.load_config('dinov2_s').model
    cfg.model.backbone.update(
        model_name='test_vit', out_indices=(2, 5), frozen_blocks=3, init_cfg=None
    )
    cfg.model.neck.in_channels = 2 * 64
    cfg.model.bbox_head.anchor_generator.strides = [16, 32, 64]
    cfg.model.test_cfg.update(score_thr=0, max_per_img=2)
    return train_teacher(cfg)


@pytest.fixture(scope='module')
def rcnn_teacher(labelled, tmp_path_factory):
    return train_teacher(
        build_tiny_config('faster_rcnn_r50', labelled, tmp_path_factory.mktemp('rcnn'))
    )


def test_teacher_ensemble_labels_pool(labelled, vit_teacher, rcnn_teacher, tmp_path):
    teachers = [vit_teacher | {'flips': 1}, rcnn_teacher | {'flips': 2}]
    hook = dict(type='TeacherLabelHook', unlabelled=str(labelled), teachers=teachers, score_thr=0)
    hook['extensions'] = dict(doubt_thr=1, class_balance=0.5)
    runner = run_training(
        build_tiny_config('realtime_n', labelled, tmp_path, {'custom_hooks': [hook]})
    )
    assert 'Training on 12 frames with pseudo-labels' in read_training_log(runner)
    assert 'loss_cluster' not in read_training_log(runner)
    assert len(COCO(tmp_path / 'pseudo_labels/round_1.json').imgs) == 12
    assert len(load_weights_only(tmp_path / 'epoch_1.pth')['ppg']['records']) == 12


def test_stored_config_with_segmenter_is_tested_and_exported(labelled, rcnn_teacher, tmp_path):
    cfg, segmenter = configs.load_config(rcnn_teacher['config']), dict(type='SAMSegmenter')
    cfg.train_dataloader.dataset.update(segmenter=segmenter, segmented_images=9)
    cfg.default_hooks.ppg = dict(
        type='PPGHook',
        unlabelled='deleted',
        teachers=[dict(config='deleted.py', checkpoint='deleted.pth', cache='cache')],
        segmenter=segmenter,
        similarity_thr=None,
        strict_thr=0.75,
    )
    checkpoint = load_weights_only(rcnn_teacher['checkpoint'])
    set_num_classes(cfg, len(CLASSES))
    checkpoint['meta']['cfg'] = cfg.pretty_text
    torch.save(checkpoint, path := tmp_path / 'student.pth')
    assert export_model(path, tmp_path / 'model').classes == list(CLASSES)
    cfg.update(load_from=str(path), work_dir=str(tmp_path), experiment_name='stored_segmenter')
    runner = Runner.from_cfg(cfg)
    assert 'lesion/AP' in runner.test() and len(runner.train_dataloader.dataset) == 12
    (hook,) = (hook for hook in runner.hooks if isinstance(hook, TeacherLabelHook))
    assert (hook.round_count, hook.extensions.strict_thr) == (4, 0.75)


def test_teacher_rejects_different_classes(vit_teacher):
    with pytest.raises(MMPolypError, match='the teacher has the classes'):
        DetectorTeacher(**vit_teacher, classes=['polyp'])


def test_teacher_rejects_checkpoint_of_different_model(vit_teacher, rcnn_teacher):
    with pytest.raises(MMPolypError, match='does not match .*teacher.py'):
        DetectorTeacher(vit_teacher['config'], rcnn_teacher['checkpoint'], CLASSES)
