"""Resuming in a copied or renamed work directory, and with a different world size."""

import math
import shutil

import pytest
import torch

from helpers.training import (
    build_tiny_config,
    find_free_port,
    get_logged_values,
    load_weights_only,
    run_training,
    start_process,
    wait_for_success,
)
from mmpolyp.cli import main


def make_two_epoch_config(labelled, work_dir, options=None):
    return build_tiny_config(
        'realtime_n', labelled, work_dir, {'train_cfg.max_epochs': 2, **(options or {})}
    )


@pytest.fixture(scope='module')
def first_epoch(labelled, tmp_path_factory):
    """A work directory after one epoch, and the losses of that epoch."""
    work_dir = tmp_path_factory.mktemp('stopped')
    return work_dir, get_logged_values(
        run_training(build_tiny_config('realtime_n', labelled, work_dir)), 'loss'
    )


@pytest.mark.parametrize('last_checkpoint', ['original', 'deleted directory', 'empty', 'absent'])
def test_copied_work_dir_resumes_from_local_checkpoint(
    labelled, first_epoch, tmp_path, last_checkpoint
):
    original, losses = first_epoch
    copy = shutil.copytree(original, tmp_path / 'copy')
    checkpoint = load_weights_only(copy / 'epoch_1.pth')
    checkpoint['state_dict']['backbone.layer2.0.bn1.num_batches_tracked'] = torch.tensor(100)
    torch.save(checkpoint, copy / 'epoch_1.pth')
    if last_checkpoint == 'absent':
        (copy / 'last_checkpoint').unlink()
    elif last_checkpoint != 'original':
        (copy / 'last_checkpoint').write_text(
            '' if last_checkpoint == 'empty' else 'C:\\deleted\\epoch_1.pth'
        )
    runner = run_training(make_two_epoch_config(labelled, copy, {'resume': True}))
    assert runner.model.backbone.layer2[0].bn1.num_batches_tracked == 103  # 100 from the copy
    history = get_logged_values(runner, 'loss').tolist()
    assert len(history) == 6 and history[:3] == losses.tolist()
    assert not (original / 'epoch_2.pth').exists()


def test_copied_work_dir_preserves_original_best_checkpoint(labelled, tmp_path):
    def make_config(work_dir, **options):
        cfg = build_tiny_config('realtime_n', labelled, work_dir, options)
        cfg.update(val_dataloader=cfg.test_dataloader, val_evaluator=cfg.test_evaluator, val_cfg={})
        cfg.train_cfg.val_interval = 1
        cfg.default_hooks.checkpoint.update(save_best='lesion/AP', rule='greater')
        return cfg

    original = tmp_path / 'original'
    run_training(make_config(original))
    copy = shutil.copytree(original, tmp_path / 'copy')
    checkpoint = load_weights_only(copy / 'epoch_1.pth')
    checkpoint['message_hub']['runtime_info']['best_score'] = -1
    torch.save(checkpoint, copy / 'epoch_1.pth')
    run_training(make_config(copy, **{'resume': True, 'train_cfg.max_epochs': 2}))
    assert [path.name for path in original.glob('best*')] == ['best_lesion_AP_epoch_1.pth']
    assert [path.name for path in copy.glob('best*')] == ['best_lesion_AP_epoch_2.pth']


def test_resume_with_different_world_size_keeps_schedule_position(labelled, tmp_path):
    options = {'train_dataloader.batch_size': 3, 'param_scheduler.0.warmup': 0}
    options['auto_scale_lr'] = dict(enable=True, base_batch_size=6)
    make_two_epoch_config(labelled, tmp_path / 'two', options).dump(tmp_path / 'config.py')
    wait_for_success(
        start_process('tools/dist_train.sh', tmp_path / 'config.py', 2, PORT=find_free_port())
    )
    work_dir = (tmp_path / 'two').rename(tmp_path / 'one')
    (work_dir / 'epoch_2.pth').unlink()
    main(['train', str(tmp_path / 'config.py'), '--work-dir', str(work_dir), '--resume'])
    before, after = (load_weights_only(work_dir / f'epoch_{epoch}.pth') for epoch in (1, 2))
    assert (before['meta']['iter'], after['meta']['iter']) == (2, 8)
    # The second half of the cosine, in eight steps, at the learning rate of half the batch.
    backbone_lr = 4e-3 * 0.3 / 2
    expected = [backbone_lr * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(4, 8)]
    learning_rates, _ = after['log_history']['train/lr']
    assert learning_rates[2:].tolist() == pytest.approx(expected)
