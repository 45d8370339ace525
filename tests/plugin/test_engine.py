"""The Muon optimiser and the time limit hook."""

from types import SimpleNamespace

import torch

from helpers.training import build_tiny_config, load_weights_only, run_training
from mmpolyp.plugin.engine import timing_hooks
from mmpolyp.plugin.engine.muon import MuonAdamW, orthogonalise


def test_orthogonalise_approximates_polar_factor():
    matrices = torch.randn(2, 48, 20, generator=torch.Generator().manual_seed(0))
    matrices[1] *= 1000
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    singular_values = u.mT @ orthogonalise(matrices) @ v.mT
    torch.testing.assert_close(singular_values, torch.eye(20).expand(2, -1, -1), atol=0.35, rtol=0)


def test_muon_updates_depthwise_weights_with_adamw():
    torch.manual_seed(0)
    weight, gradient = torch.randn(32, 1, 3, 3), torch.randn(32, 1, 3, 3)
    results = []
    for optimizer_class in (MuonAdamW, torch.optim.AdamW):
        parameter = weight.clone().requires_grad_()
        parameter.grad = gradient.clone()
        optimizer_class([parameter], lr=0.1, weight_decay=0.1).step()
        results.append(parameter)
    assert results[0].equal(results[1]) and not results[0].equal(weight)


def test_time_limit_shortens_run_and_lr_schedule(labelled, tmp_path, monkeypatch):
    timestamps = (index // 2 for index in range(1000))  # read at each epoch's start and end
    monkeypatch.setattr(timing_hooks, 'time', SimpleNamespace(monotonic=lambda: next(timestamps)))
    options = {'train_cfg.max_epochs': 50, 'custom_hooks': [dict(type='TimeLimitHook', seconds=3)]}
    runner = run_training(build_tiny_config('realtime_n', labelled, tmp_path, options))
    assert runner.epoch == 3
    head_group = load_weights_only(tmp_path / 'epoch_3.pth')['optimizer']['param_groups'][-1]
    assert (
        head_group['lr'] < 0.04 * head_group['initial_lr']
    )  # the last of nine steps along the cosine
