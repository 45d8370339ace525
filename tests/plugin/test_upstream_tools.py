"""OpenMMLab's unmodified tools with the plugin, the launchers, and SyncBN conversion."""

import sys
from pathlib import Path

import pytest
import torch

from helpers.references import get_upstream_path
from helpers.training import (
    build_tiny_config,
    find_free_port,
    load_weights_only,
    start_process,
    wait_for_success,
)
from mmpolyp.plugin.compat import distributed
from mmpolyp.plugin.compat.policy_scope import enter_policy_scope
from mmpolyp.plugin.models import TimmBackbone
from mmpolyp.training import runner as training_runner
from mmpolyp.training.backbone_conversion import convert_to_backbone_file

FPSIAM_FROM_SIMSIAM = """
_base_ = {base!r}
custom_imports = dict(imports=['mmpolyp.plugin'])
model = dict(
    type='FPSiam',
    backbone=dict(out_indices=[1, 2, 3, 4]),
    neck=dict(type='FPSiamNeck'),
    head=dict(loss=dict(type='AdditiveCosineLoss')),
)
"""
IMPORT_THEN_RUN = (
    'import runpy, sys, {}; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name="__main__")'
)


def run_upstream_tool(package, name, *arguments, preimports='os'):
    """Run a script from a package's tools/, after importing the modules in ``preimports``."""
    script = get_upstream_path(package, f'tools/{name}')
    return wait_for_success(
        start_process(sys.executable, '-c', IMPORT_THEN_RUN.format(preimports), script, *arguments)
    )


def dump_config(cfg, directory):
    cfg.dump(directory / 'config.py')
    return directory / 'config.py'


def test_fpsiam_trains_from_mmselfsup_simsiam_config(labelled, tmp_path):
    pytest.importorskip('mmselfsup')
    base = get_upstream_path(
        'mmselfsup', 'configs/selfsup/simsiam/simsiam_resnet50_8xb32-coslr-200e_in1k.py'
    )
    (tmp_path / 'fpsiam.py').write_text(FPSIAM_FROM_SIMSIAM.format(base=str(base)))
    names = [path.relative_to(labelled.parent) for path in labelled.parent.rglob('*.jpg')]
    (tmp_path / 'list.txt').write_text(''.join(f'{name} 0\n' for name in names[:4]))
    model_options = [
        'model.backbone.depth=18',
        'model.backbone.base_channels=16',
        'train_cfg.max_epochs=1',
    ]
    loader_options = ['batch_size=4', 'num_workers=1', f'dataset.ann_file={tmp_path / "list.txt"}']
    loader_options += [f'dataset.data_prefix.img_path={labelled.parent}']
    options = [*model_options, *(f'train_dataloader.{option}' for option in loader_options)]
    arguments = tmp_path / 'fpsiam.py', '--work-dir', tmp_path, '--cfg-options', *options
    output = run_upstream_tool(
        'mmselfsup', 'train.py', *arguments, preimports='mmselfsup.models, mmselfsup.datasets'
    )
    assert 'spread: ' in output
    tensor_count = convert_to_backbone_file(tmp_path / 'epoch_1.pth', tmp_path / 'backbone.pth')
    assert tensor_count == 21 * 6  # 21 convolutions, each with a BatchNorm of five tensors


@pytest.mark.parametrize(
    ('package', 'preimports'),
    [
        ('mmselfsup', 'mmpolyp.plugin, mmselfsup.models'),
        ('mmpretrain', 'mmpretrain.models'),
    ],
)
def test_bundled_config_trains_with_upstream_train_script(labelled, tmp_path, package, preimports):
    pytest.importorskip(package)
    config = dump_config(build_tiny_config('fpsiam_r50', labelled, tmp_path), tmp_path)
    run_upstream_tool(package, 'train.py', config, '--work-dir', tmp_path, preimports=preimports)
    assert 'neck.local_conv.weight' in load_weights_only(tmp_path / 'epoch_1.pth')['state_dict']


def test_bundled_detector_runs_with_mmdet_tools(labelled, tmp_path):
    config = dump_config(build_tiny_config('faster_rcnn_r50', labelled, tmp_path), tmp_path)
    run_upstream_tool('mmdet', 'train.py', config)
    checkpoint = tmp_path / 'epoch_1.pth'
    assert len(load_weights_only(checkpoint)['state_dict']['roi_head.bbox_head.fc_cls.bias']) == 3
    script = get_upstream_path('mmdet', 'tools/test.py')
    assert 'lesion/AP' in wait_for_success(
        start_process(sys.executable, '-m', 'mmpolyp.plugin', script, config, checkpoint)
    )


@pytest.mark.skipif(sys.platform != 'linux' or torch.cuda.is_available(), reason='lists threads')
def test_no_gloo_thread_outlives_training(labelled, tmp_path, monkeypatch):
    """A gloo thread that is still freeing a tensor when Python exits aborts the process."""
    env = dict(RANK='0', LOCAL_RANK='0', WORLD_SIZE='1', MASTER_ADDR='127.0.0.1')
    for name, value in {**env, 'MASTER_PORT': find_free_port()}.items():
        monkeypatch.setenv(name, value)
    runner = training_runner.run_training(
        build_tiny_config('fpsiam_r50', labelled, tmp_path, {'launcher': 'pytorch'})
    )
    thread_names = [path.read_text() for path in Path('/proc/self/task').glob('*/comm')]
    assert runner.distributed and not [name for name in thread_names if 'gloo' in name]


def test_slurm_script_passes_arguments_to_srun(tmp_path):
    (tmp_path / 'srun').write_text('#!/bin/sh\nprintf "%s|" "$MASTER_PORT" "$@"\n')
    (tmp_path / 'srun').chmod(0o755)
    command = 'tools/slurm_train.sh', 'gpu', 'job', 'my config.py', 'work', '--resume'
    output = wait_for_success(
        start_process(*command, GPUS='4', PORT='1234', PATH=f'{tmp_path}:/usr/bin:/bin')
    )
    assert output.startswith('1234|') and '--gres=gpu:4|--ntasks=4|' in output
    assert output.endswith('train.py|my config.py|--work-dir=work|--resume|--launcher=slurm|')


def test_sync_bn_preserves_timm_activations(monkeypatch):
    monkeypatch.setattr(distributed, 'get_device', lambda: 'cuda')
    backbone, image = TimmBackbone('mobilenetv2_050').eval(), torch.randn(1, 3, 64, 64)
    expected = backbone(image)
    with enter_policy_scope():
        converted = distributed.convert_sync_batchnorm(backbone, 'torch').eval()
    assert isinstance(converted.timm_model.bn1, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(converted(image), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize('frozen_stages', [0, 1])
def test_sync_bn_preserves_frozen_layers(monkeypatch, frozen_stages):
    def get_training_flags(backbone):
        return {name: layer.training for name, layer in backbone.train().named_modules()}

    monkeypatch.setattr(distributed, 'get_device', lambda: 'cuda')
    backbone = TimmBackbone('mobilenetv2_050', frozen_stages=frozen_stages)
    expected = get_training_flags(backbone)
    with enter_policy_scope():
        assert get_training_flags(distributed.convert_sync_batchnorm(backbone, 'torch')) == expected
    assert not expected['timm_model.bn1'] and expected['timm_model.blocks.2.0.bn1']
