from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers.training import build_tiny_config, load_weights_only, read_training_log, run_training
from mmpolyp.data.synthetic.clip_writer import write_clips
from mmpolyp.plugin.models.backbones import TimmBackbone
from mmpolyp.plugin.probe import ProbeHook, hook
from mmpolyp.plugin.probe.dataset import ProbeDataset, label_lesion_cells
from mmpolyp.plugin.probe.linear import (
    RIDGE_PENALTY,
    compute_average_precision,
    predict_out_of_fold,
)
from mmpolyp.utils.errors import MMPolypError


def test_ridge_and_average_precision_match_scikit_learn():
    pytest.importorskip('sklearn')
    from sklearn.linear_model import Ridge
    from sklearn.metrics import average_precision_score

    torch.manual_seed(0)
    is_lesion, fold_ids = torch.rand(90) < 0.3, torch.arange(90) % 3
    features = torch.randn(90, 5).double() + is_lesion[:, None] / 2
    scores = predict_out_of_fold(features, is_lesion, fold_ids)
    x = (features - features.mean(0)) / features.std(0)
    y = is_lesion.double() - is_lesion.double().mean()
    ridge = Ridge(60 * RIDGE_PENALTY, fit_intercept=False).fit(x[fold_ids > 0], y[fold_ids > 0])
    assert scores[fold_ids == 0].numpy() == pytest.approx(ridge.predict(x[fold_ids == 0]))
    for ranking in (scores, scores.round(decimals=1), torch.zeros(90)):  # with ties too
        expected = average_precision_score(is_lesion, ranking)
        assert compute_average_precision(ranking, is_lesion) == pytest.approx(expected)


def test_lesion_smaller_than_cell_labels_one_cell():
    boxes = torch.tensor([[0.26, 0.01, 0.3, 0.05], [0.5, 0.6, 1.0, 1.0]])
    assert label_lesion_cells(boxes, 2, 4).int().tolist() == [[0, 1, 0, 0], [0, 0, 1, 1]]


def test_trained_backbone_has_higher_ap_than_random(learned):
    from mmdet.apis import init_detector

    from mmpolyp.checkpoints.contents import get_normalisation

    images, normalisation = (
        ProbeDataset(learned.held_out, 40, 96),
        get_normalisation(learned.cfg.pixels),
    )
    torch.manual_seed(0)

    def compute_ap(weights):
        backbone = init_detector(learned.cfg, weights, device='cpu').backbone
        del backbone.feature_indices[-1]  # at this size, the last map has only nine cells
        return images.evaluate_backbone(backbone, normalisation)

    assert compute_ap(str(learned.checkpoint)) > compute_ap(None) + 0.1


def test_probe_ignores_running_statistics(labelled):
    backbone = TimmBackbone('mobilenetv4_conv_small').eval()
    images = ProbeDataset(str(labelled), 8, 96)
    normalisation = dict(mean=[0] * 3, std=[99] * 3, rgb=True)
    expected_ap = images.evaluate_backbone(backbone, normalisation)
    backbone.train()(9 * torch.randn(2, 3, 64, 64))
    assert images.evaluate_backbone(backbone.eval(), normalisation) == expected_ap


def test_probe_rejects_single_video(tmp_path):
    clip = write_clips(tmp_path, 1, 20, (96, 80), jpeg=True, every=5)
    with pytest.raises(MMPolypError, match='two patients or videos'):
        ProbeHook(clip)


def test_probe_does_not_affect_training_and_resume_keeps_initial_ap(labelled, tmp_path):
    base_options = {'train_cfg.max_epochs': 2, 'train_dataloader.batch_size': 6}
    probe = dict(type='ProbeHook', labelled=str(labelled), size=128, time_share=1)
    options = base_options | {'default_hooks.probe': probe}
    run_training(build_tiny_config('fpsiam_r50', labelled, tmp_path / 'unprobed', base_options))
    uninterrupted = run_training(
        build_tiny_config('fpsiam_r50', labelled, tmp_path / 'uninterrupted', options)
    )
    options |= {'resume': True, 'load_from': str(tmp_path / 'uninterrupted/epoch_1.pth')}
    resumed = run_training(build_tiny_config('fpsiam_r50', labelled, tmp_path / 'resumed', options))
    if not torch.cuda.is_available():
        states = [
            load_weights_only(tmp_path / run_name / 'epoch_2.pth')['state_dict']
            for run_name in ('unprobed', 'uninterrupted')
        ]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    initial_ap = (
        read_training_log(uninterrupted).partition('Probe at step 0: AP ')[2].partition(',')[0]
    )
    last_line = read_training_log(resumed).partition('Probe at step 4: ')[2].splitlines()[0]
    assert last_line.endswith(f'initial weights {initial_ap}')


def test_probe_respects_time_share(labelled, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(hook, 'time', SimpleNamespace(monotonic=lambda: clock.now))
    probe, steps = ProbeHook(labelled, size=32), []

    class SlowBackbone(torch.nn.Conv2d):
        def forward(self, images):
            clock.now += 5
            return [super().forward(images)]

    runner = SimpleNamespace(iter=0, max_iters=1000, cfg={}, logger=SimpleNamespace(info=str))
    runner.model = torch.nn.ModuleDict({'backbone': SlowBackbone(3, 2, 16, stride=16)})
    runner.visualizer = SimpleNamespace(add_scalars=lambda _, step: steps.append(step))
    probe.before_train(runner)
    for runner.iter in range(1000):
        clock.now += 1
        probe.after_train_iter(runner, runner.iter)
    assert (steps[0], steps[-1]) == (0, 1000) and np.diff(steps).min() >= 10
    assert 0.03 < 5 * len(steps) / clock.now <= 0.04


def test_probe_added_on_resume_logs_no_initial_ap(labelled, tmp_path):
    options = {'train_cfg.max_epochs': 1, 'train_dataloader.batch_size': 6}
    run_training(build_tiny_config('fpsiam_r50', labelled, tmp_path, options))
    options |= {'train_cfg.max_epochs': 2, 'resume': True}
    options['default_hooks.probe'] = dict(type='ProbeHook', labelled=str(labelled), size=64)
    log = read_training_log(
        run_training(build_tiny_config('fpsiam_r50', labelled, tmp_path, options))
    )
    assert log.count('initial weights not probed') == log.count('Probe at step') == 2
