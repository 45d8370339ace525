"""Shipped configs: the papers' settings, and the normalisation of pre-trained weights."""

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from mmengine.registry import DATA_SAMPLERS, HOOKS
from mmengine.runner import Runner
from safetensors.torch import save_file

from helpers.training import build_tiny_config, run_training
from mmpolyp.plugin.ppg.fusion import FrameDetections
from mmpolyp.plugin.ppg.label_selection import select_training_records
from mmpolyp.training import configs
from mmpolyp.training.compare.folds import Fold
from mmpolyp.training.compare.grid import build_row_configs, read_grid_rows
from mmpolyp.utils.errors import MMPolypError


@pytest.mark.parametrize(
    ('grid', 'rows', 'frozen_stages'),
    [
        ('fpsiam_ablation', ['base', 'base_imagenet'], 0),
        ('small_random', ['random', 'fpsiam'], -1),
    ],
)
def test_grid_rows_differ_only_in_initial_weights(tmp_path, grid, rows, frozen_stages):
    fold = Fold(0, 1, tmp_path, {'test': tmp_path}, tmp_path, '')
    settings = read_grid_rows(f'grids/{grid}', rows, {}).values()
    (first, _), (second, pretraining) = (build_row_configs(row, fold, 0) for row in settings)
    assert first['model']['backbone'].pop('init_cfg') is None
    assert (
        second['model']['backbone'].pop('init_cfg') == pretraining['model']['backbone']['init_cfg']
    )
    assert first == second and first['model']['backbone']['frozen_stages'] == frozen_stages
    assert pretraining['model']['backbone']['frozen_stages'] == -1


class TwoVideoDataset(list):
    video_indices = np.array([0] * 90 + [1] * 10)


@pytest.mark.parametrize(
    ('name', 'short_video_count'), [('fpsiam_r50', 10), ('hsl_r50', 10), ('short/fpsiam', 25)]
)
def test_only_short_recipes_balance_videos(name, short_video_count):
    cfg = configs.load_config(name, {'train_dataloader.batch_size': 10})
    configs.set_training_length(cfg, epochs=1, steps_per_epoch=10)
    dataset = TwoVideoDataset(range(100))
    sampler = DATA_SAMPLERS.build({**cfg.train_dataloader.sampler, 'dataset': dataset, 'seed': 0})
    assert dataset.video_indices[list(sampler)].sum() == pytest.approx(short_video_count, abs=3)


def test_published_ppg_keeps_ambiguous_frames_and_drops_negatives():
    def select_paths(hook_type):
        hook = HOOKS.build(dict(type=hook_type, unlabelled='pool', similarity_thr=None))
        boxes = torch.tensor([[0.0, 0, 9, 9], [20, 20, 29, 29]])
        scores = {'ambiguous': [0.9, 0.4], 'negative': [0.0, 0.0]}
        scores |= dict.fromkeys('abcd', [0.9, 0.0])  # four positives allow one negative
        frames = [
            FrameDetections(path, (32, 32), boxes, torch.tensor(pair), torch.tensor([0, 0]), None)
            for path, pair in scores.items()
        ]
        pool = [hook.selector(frame, None) for frame in frames]
        paths = {
            record['img_path']
            for record in select_training_records(pool, hook.extensions.clean_ratio)
        }
        return hook, paths - set('abcd')

    assert select_paths('PPGHook')[1] == {'negative'}
    published, paths = select_paths('PublishedPPGHook')
    assert paths == {'ambiguous'} and not published.extensions.strong_augmentation
    assert not (published.extensions.flips or published.extensions.refill)


def test_timm_weights_set_input_normalisation(labelled, tmp_path, monkeypatch):
    name = 'tf_mobilenetv3_small_minimal_100'  # pre-trained on inputs in [-1, 1]
    weights_path = str(tmp_path / 'model.safetensors')
    save_file(timm.create_model(name).state_dict(), weights_path)
    monkeypatch.setattr(huggingface_hub, 'try_to_load_from_cache', lambda *_: weights_path)
    init_cfg = dict(type='Pretrained', checkpoint=f'timm://{name}.in1k')
    backbone = dict(type='TimmBackbone', model_name=name, init_cfg=init_cfg)
    cfg = build_tiny_config('realtime_n', labelled, tmp_path, backbone=backbone)
    preprocessor = Runner.from_cfg(cfg).model.data_preprocessor
    assert {*preprocessor.mean.flatten().tolist(), *preprocessor.std.flatten().tolist()} == {127.5}
    options = {'model.data_preprocessor.std': [1, 1, 1]}
    with pytest.raises(MMPolypError, match=r'pre-trained on pixels .*127\.5'):
        run_training(build_tiny_config('realtime_n', labelled, tmp_path, options, backbone))
    configs.set_backbone_weights(cfg, 'pretrained_backbone.pth')
    assert cfg.model.data_preprocessor.mean == [127.5] * 3
