"""Pre-training with FeatureDistillation."""

import torch

from helpers.training import build_tiny_config, load_weights_only, run_training


def test_loss_decreases_and_checkpoint_excludes_teacher(labelled, tmp_path):
    options = {
        'model.teacher': dict(model_name='test_vit', out_indices=(1,), init_cfg=None),
        'model.teacher_channels': 64,
        'model.patch_size': 16,
    }
    model = run_training(build_tiny_config('short/distil', labelled, tmp_path, options)).model
    views = [torch.randn(2, 3, 64, 64, device=model.data_preprocessor.device)]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(model.loss(views)['loss'])
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > 0.8 and losses[-1] < 0.3
    state_dict = load_weights_only(tmp_path / 'epoch_1.pth')['state_dict']
    assert {key.split('.')[0] for key in state_dict} == {'backbone', 'projections'}
