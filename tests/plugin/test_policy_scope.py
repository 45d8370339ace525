"""The policies apply to mmpolyp's commands and plugin components, but not to other configs."""

import sys
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import mmpolyp.plugin  # noqa: F401  before mmdet, which needs its patches

# isort: split
import mmdet.apis
import pytest
import torch
from mmdet.models import ResNet
from mmengine.config import Config
from mmengine.registry import MODELS
from mmengine.runner import Runner

from helpers import upstream_baseline
from helpers.training import (
    FileCreatingPayload,
    build_tiny_config,
    run_training,
    start_process,
    wait_for_success,
)
from helpers.upstream_baseline import DCN, GCNET, NARROW_RESNET, RETINANET, make_upstream_config
from mmpolyp.plugin.compat.config_files import get_config_directory
from mmpolyp.plugin.compat.policy_scope import uses_plugin
from mmpolyp.plugin.engine import RepeatableHook
from mmpolyp.plugin.models import TimmBackbone
from mmpolyp.training import configs, runner
from mmpolyp.utils.errors import MMPolypError


@pytest.fixture(scope='module')
def resnet_weights(tmp_path_factory):
    """The path of the weights of a plain, narrow ResNet-50."""
    path = tmp_path_factory.mktemp('weights') / 'resnet.pth'
    torch.save(ResNet(50, **NARROW_RESNET).state_dict(), path)
    return path


def make_trainable_config(name, work_dir, weights):
    """Return an upstream config that passes the batch size check."""
    cfg = make_upstream_config(name, work_dir, weights)
    cfg.train_dataloader.batch_size = 2
    return cfg


def test_plugin_does_not_affect_upstream_configs(labelled, resnet_weights, tmp_path):
    baseline_process = start_process(
        sys.executable, upstream_baseline.__file__, tmp_path / 'baseline', resnet_weights
    )
    # The policies must not leak from a previous run, whether it succeeded or failed.
    runner.run_training(build_tiny_config('realtime_n', labelled, tmp_path / 'succeeded'))
    with pytest.raises(MMPolypError):
        runner.run_training(
            build_tiny_config('realtime_n', labelled, tmp_path / 'failed', {'load_from': 'absent'})
        )
    records = upstream_baseline.record_all_runs(tmp_path / 'patched', resnet_weights)
    wait_for_success(baseline_process)
    assert records == torch.load(tmp_path / 'baseline/records.pth', weights_only=False)


@pytest.mark.parametrize('name', [GCNET, DCN])
def test_strict_loading_allows_missing_added_layers(resnet_weights, tmp_path, name):
    cfg = make_trainable_config(name, tmp_path, resnet_weights)
    backbone = runner.run_training(cfg).model.backbone.state_dict()
    weights = torch.load(resnet_weights)
    assert len(backbone) > len(weights)
    torch.testing.assert_close({key: backbone[key].cpu() for key in weights}, weights)


@pytest.mark.parametrize('trigger', ['command', 'hook', 'strict'])
def test_upstream_model_rejects_partial_weights_in_policy_scope(resnet_weights, tmp_path, trigger):
    weights = torch.load(resnet_weights)
    del weights['layer4.2.bn3.weight']
    torch.save(weights, tmp_path / 'partial.pth')
    cfg = make_trainable_config(GCNET, tmp_path, tmp_path / 'partial.pth')
    if trigger == 'hook':
        cfg.custom_hooks = [dict(type='RepeatableHook')]
    if trigger == 'strict':
        cfg.model.backbone.init_cfg.strict = True
    train = runner.run_training if trigger == 'command' else run_training
    with pytest.raises(MMPolypError, match=r'1 tensors are missing.*strict=False'):
        train(cfg)
    cfg.model.backbone.init_cfg.strict = False
    assert train(cfg).model.backbone.conv1.weight.cpu().equal(weights['conv1.weight'])


def test_plugin_models_load_strictly_without_runner(labelled, resnet_weights, tmp_path):
    init_cfg = dict(type='Pretrained', checkpoint=str(resnet_weights))
    cfg = build_tiny_config('fpsiam_r50', labelled, tmp_path)
    cfg.model.backbone.init_cfg = init_cfg
    fpsiam = MODELS.build({**cfg.model, '_scope_': 'mmpretrain'})
    for model in fpsiam, TimmBackbone('mobilenetv2_050', init_cfg=init_cfg):
        with pytest.raises(MMPolypError, match='does not match'):
            model.init_weights()


def test_uses_plugin_detects_every_form_of_reference(resnet_weights, tmp_path):
    class DerivedHook(RepeatableHook):
        pass

    assert not uses_plugin(make_trainable_config(RETINANET, tmp_path, resnet_weights))
    assert uses_plugin(make_trainable_config(RETINANET, tmp_path, 'timm://resnet50.tv_in1k'))
    for name in 'PPGHook', 'mmengine.PPGHook', 'mmpolyp.plugin.ppg.PPGHook', DerivedHook:
        assert uses_plugin(dict(default_scope='mmdet', custom_hooks=[dict(type=name)]))
    assert uses_plugin(dict(custom_hooks=[DerivedHook()]))
    for path in get_config_directory().glob('[!_]*.py'):
        assert uses_plugin(configs.load_config(path))


@pytest.mark.parametrize(
    ('module', 'expected'), [('mmpolyp.plugin.ppg', True), ('mmdet.absent', False)]
)
def test_uses_plugin_resolves_lazy_imports(tmp_path, module, expected):
    (tmp_path / 'lazy.py').write_text(f'from {module} import PPGHook\nhook = dict(type=PPGHook)\n')
    assert uses_plugin(Config.fromfile(tmp_path / 'lazy.py', lazy_import=True)) == expected


@pytest.fixture(scope='module')
def unsafe_checkpoint(labelled, tmp_path_factory):
    """A detector checkpoint whose embedded code, if it is executed, creates the file ``ran``."""
    work_dir = tmp_path_factory.mktemp('unsafe')
    run_training(build_tiny_config('retinanet_r50', labelled, work_dir))
    checkpoint = torch.load(work_dir / 'epoch_1.pth')
    checkpoint['meta']['config'] = f'open({str(work_dir / "ran")!r}, "w")'
    torch.save(
        {**checkpoint, 'extra': FileCreatingPayload(work_dir / 'ran')}, work_dir / 'epoch_1.pth'
    )
    return work_dir / 'epoch_1.pth'


@pytest.mark.parametrize(
    'entry_point', ['load_from', 'resume', 'init_cfg', 'test', 'method', 'apis']
)
def test_plugin_config_executes_no_checkpoint_code(
    labelled, unsafe_checkpoint, tmp_path, entry_point
):
    no_steps = {'train_cfg.max_epochs': 0, 'param_scheduler': None}
    cfg = build_tiny_config('retinanet_r50', labelled, tmp_path, no_steps)
    if entry_point in ('load_from', 'resume', 'test'):
        cfg.update(load_from=str(unsafe_checkpoint), resume=entry_point == 'resume')
    if entry_point == 'init_cfg':
        init_cfg = dict(
            type='Pretrained', checkpoint=str(unsafe_checkpoint), prefix='backbone', strict=False
        )
        cfg.model.backbone.init_cfg = init_cfg
    runner = Runner.from_cfg(cfg)
    if entry_point == 'apis':
        models = [
            mmdet.apis.init_detector(runner.cfg, str(unsafe_checkpoint), device='cpu'),
            mmdet.apis.DetInferencer(runner.cfg, str(unsafe_checkpoint), device='cpu').model,
        ]
    else:
        load_checkpoint = partial(runner.load_checkpoint, str(unsafe_checkpoint))
        {'test': runner.test, 'method': load_checkpoint}.get(entry_point, runner.train)()
        models = [runner.model]
    assert not unsafe_checkpoint.with_name('ran').exists()
    for model in models:
        assert model.backbone.layer1[0].bn1.num_batches_tracked == 3  # the weights were loaded


def test_downloaded_checkpoint_executes_no_code(labelled, unsafe_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    handler = partial(SimpleHTTPRequestHandler, directory=unsafe_checkpoint.parent)
    with HTTPServer(('127.0.0.1', 0), handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        runner = Runner.from_cfg(build_tiny_config('retinanet_r50', labelled, tmp_path))
        runner.load_checkpoint(f'http://127.0.0.1:{server.server_port}/{unsafe_checkpoint.name}')
    assert runner.model.backbone.layer1[0].bn1.num_batches_tracked == 3
    assert not unsafe_checkpoint.with_name('ran').exists()
