import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import MODELS

from helpers.references import pool_reference_pyramid
from helpers.training import build_tiny_config, get_logged_values, read_training_log, run_training
from mmpolyp.plugin.fpsiam import AdditiveCosineLoss, FPSiamNeck
from mmpolyp.plugin.models import TimmBackbone
from mmpolyp.plugin.models.collapse import CollapseMonitor, compute_spread
from mmpolyp.utils.errors import MMPolypError


def build_model(cfg):
    return MODELS.build({**cfg.model, '_scope_': 'mmpretrain'})


@given(st.integers(5, 23), st.integers(5, 23), st.booleans())
def test_fused_pyramid_matches_reference_outputs_and_gradients(height, width, channels_last):
    torch.manual_seed(0)
    neck = FPSiamNeck([2, 3, 4, 5], 6, hid_channels=4, out_channels=4).double()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    feature_maps = [
        torch.randn(2, 2 + k, -(-height // 2**k), -(-width // 2**k), dtype=torch.float64)
        .contiguous(memory_format=layout)
        .requires_grad_()
        for k in range(4)
    ]
    leaves = [*feature_maps, *(p for name, p in neck.named_parameters() if 'projector' not in name)]
    results = []
    for outputs in (neck.pool(feature_maps), pool_reference_pyramid(neck, feature_maps)):
        results.append([*outputs, *torch.autograd.grad(torch.cat(outputs).sin().sum(), leaves)])
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize('local_weight', [0, 0.25, 1])
def test_loss_matches_equations_6_to_8_with_stop_gradient(labelled, tmp_path, local_weight):
    model = build_model(
        build_tiny_config(
            'fpsiam_r50', labelled, tmp_path, {'model.head.loss.local_weight': local_weight}
        )
    )
    model.double()
    views = list(torch.randn(2, 4, 3, 64, 64, dtype=torch.float64))

    def compute_negative_cosine(p, z):
        z = z.detach()
        return (
            -((p / p.norm(dim=1, keepdim=True)) * (z / z.norm(dim=1, keepdim=True))).sum(1).mean()
        )

    level_losses = []
    for a, b in zip(
        *(pool_reference_pyramid(model.neck, model.backbone(x)) for x in views), strict=True
    ):
        z1, z2 = model.neck.projector([a])[0], model.neck.projector([b])[0]
        p1, p2 = model.head.predictor([z1])[0], model.head.predictor([z2])[0]
        level_losses.append((compute_negative_cosine(p1, z2) + compute_negative_cosine(p2, z1)) / 2)
    expected = local_weight * level_losses[0] + (1 - local_weight) * level_losses[1]
    total, _ = model.parse_losses(model.loss(views))
    torch.testing.assert_close(total, expected)
    stem = model.backbone.conv1.weight
    torch.testing.assert_close(*(torch.autograd.grad(loss, stem) for loss in (total, expected)))


def test_loss_rejects_local_weight_out_of_range():
    with pytest.raises(MMPolypError, match='between 0 and 1'):
        AdditiveCosineLoss(1.5)


TINY_SWIN = dict(strict_img_size=False, embed_dim=8, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1))


@pytest.mark.parametrize(
    ('name', 'options'), [('mobilenetv2_050', {}), ('swin_tiny_patch4_window7_224', TINY_SWIN)]
)
def test_trains_on_timm_backbones(labelled, tmp_path, name, options):
    backbone = dict(type='TimmBackbone', model_name=name, **options)
    runner = run_training(build_tiny_config('fpsiam_r50', labelled, tmp_path, backbone=backbone))
    # The gradient reaches the first layer through the pyramid.
    first_layer = next(runner.model.backbone.parameters())
    assert runner.optim_wrapper.optimizer.state[first_layer]['momentum_buffer'].abs().max() > 1e-3
    assert np.all(get_logged_values(runner, 'spread') > 0.5)


def test_backbone_without_feature_pyramid_is_rejected(labelled, tmp_path):
    with pytest.raises(MMPolypError, match='vit_tiny_patch16_224 has no feature pyramid'):
        TimmBackbone('vit_tiny_patch16_224')
    with pytest.raises(MMPolypError, match='no_such_net'):
        TimmBackbone('no_such_net')
    with pytest.raises(MMPolypError, match='out_indices'):
        build_model(
            build_tiny_config(
                'fpsiam_r50', labelled, tmp_path, {'model.backbone.out_indices': (3,)}
            )
        )


@pytest.mark.parametrize('name', ['resnet18', 'mobilenetv4_conv_small'])
def test_frozen_stages_freeze_weights_and_statistics(name):
    backbone = TimmBackbone(name, frozen_stages=2).train()
    initial_state = {key: value.clone() for key, value in backbone.state_dict().items()}
    feature_maps = backbone(torch.randn(2, 3, 64, 64))
    assert [level.requires_grad for level in feature_maps] == [False, False, True, True]
    changed_keys = [
        key for key, value in backbone.state_dict().items() if not value.equal(initial_state[key])
    ]
    assert changed_keys and not any('bn1.' in key[:16] or 'layer2' in key for key in changed_keys)


def test_spread_is_one_when_isotropic_and_zero_when_collapsed():
    assert compute_spread(torch.randn(512, 64)) == pytest.approx(1, abs=0.02)
    assert compute_spread(torch.ones(512, 64)) == pytest.approx(0, abs=1e-5)


def test_collapse_warns_then_raises(tmp_path):
    for index in range(4):
        cv2.imwrite(str(tmp_path / f'{index}.png'), np.zeros((64, 64, 3), np.uint8))
    options = {'train_dataloader.sampler.epoch_size': 44}
    runner = run_training(build_tiny_config('fpsiam_r50', tmp_path, tmp_path / 'work', options))
    assert 'has collapsed' in read_training_log(runner)
    monitor = CollapseMonitor(error_step_count=3)
    with pytest.raises(MMPolypError, match='collapsed'):
        for _ in range(3):
            monitor.update(0.0)


def test_lr_scales_with_batch_and_predictor_lr_is_constant(labelled, tmp_path):
    runner = run_training(
        build_tiny_config('fpsiam_r50', labelled, tmp_path, {'train_cfg.max_epochs': 2})
    )
    scaled_lr = 0.05 * 4 / 256
    expected_lrs = [scaled_lr * (1 + np.cos(np.pi * step / 6)) / 2 for step in range(6)]
    assert get_logged_values(runner, 'lr') == pytest.approx(expected_lrs)
    predictor = set(runner.model.head.predictor.parameters())
    all_groups = runner.optim_wrapper.optimizer.param_groups
    groups = [group for group in all_groups if group['params'][0] in predictor]
    assert [(group['lr'], set(group['params'])) for group in groups] == [(scaled_lr, predictor)]
