"""Checkpoint conversion, safe loading, atomic saving and strict weight loading."""

import logging
import pickle
import zipfile
from functools import partial
from pathlib import Path
from socket import socket

import huggingface_hub
import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.fileio import LocalBackend
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader, Runner

from helpers.training import (
    TINY_RESNET,
    FileCreatingPayload,
    build_tiny_config,
    load_weights_only,
    run_training,
)
from mmpolyp.checkpoints.contents import parse_checkpoint_config
from mmpolyp.checkpoints.reader import read_checkpoint
from mmpolyp.cli import main
from mmpolyp.plugin.compat.checkpoints import save_checkpoint
from mmpolyp.plugin.ppg.teacher import load_detector
from mmpolyp.training import configs
from mmpolyp.training import runner as training_runner
from mmpolyp.training.backbone_conversion import convert_to_backbone_file
from mmpolyp.utils.errors import MMPolypError

MOBILENET = dict(type='TimmBackbone', model_name='mobilenetv2_050')


@pytest.fixture(scope='module')
def pretrained_directory(labelled, tmp_path_factory):
    """A directory with an FPSiam checkpoint, epoch_1.pth, and its converted backbone.pth."""
    work_dir = tmp_path_factory.mktemp('pretrained')
    run_training(build_tiny_config('fpsiam_r50', labelled, work_dir))
    convert_to_backbone_file(work_dir / 'epoch_1.pth', work_dir / 'backbone.pth')
    return work_dir


def make_detector_config(labelled, work_dir, weights, options=None, backbone=TINY_RESNET):
    cfg = build_tiny_config('retinanet_r50', labelled, work_dir, options, backbone)
    configs.set_backbone_weights(cfg, weights)
    return cfg


@pytest.mark.parametrize(
    ('method', 'backbone'), [('hsl_r50', TINY_RESNET), ('fpsiam_r50', MOBILENET)]
)
def test_converted_backbone_gives_same_features_in_detector(labelled, tmp_path, method, backbone):
    pretrained = run_training(
        build_tiny_config(method, labelled, tmp_path, backbone=backbone)
    ).model.eval()
    main(['convert', str(tmp_path / 'epoch_1.pth'), str(tmp_path / 'out.pth')])
    cfg = make_detector_config(labelled, tmp_path, tmp_path / 'out.pth', backbone=backbone)
    detector = Runner.from_cfg(cfg).model
    detector.init_weights()
    image = torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8)
    features = [
        model.eval().backbone(
            model.data_preprocessor({'inputs': image, 'data_samples': None})['inputs']
        )
        for model in (pretrained, detector)
    ]
    torch.testing.assert_close(features[0][-1], features[1][-1])


@pytest.mark.parametrize(
    ('filename', 'options', 'message'),
    [
        ('backbone.pth', {'model.backbone.depth': 34}, 'tensors are missing'),
        ('backbone.pth', {'model.backbone.stem_channels': 8}, 'does not match this ResNet'),
        ('epoch_1.pth', {}, 'run mmpolyp convert'),
        ('absent.pth', {}, 'absent.pth: no such checkpoint'),
        ('backbone.pth', {'model.data_preprocessor.bgr_to_rgb': False}, 'pixels normalised'),
    ],
)
def test_training_rejects_mismatched_weights(
    labelled, pretrained_directory, tmp_path, filename, options, message
):
    with pytest.raises(MMPolypError, match=message):
        run_training(
            make_detector_config(labelled, tmp_path, pretrained_directory / filename, options)
        )


def test_load_from_rejects_checkpoint_of_other_model(labelled, pretrained_directory, tmp_path):
    def make_config(filename):
        options = {'load_from': str(pretrained_directory / filename)}
        return make_detector_config(labelled, tmp_path, None, options)

    with pytest.raises(MMPolypError, match='does not match the backbone'):
        run_training(make_config('backbone.pth'))
    with pytest.raises(MMPolypError, match='does not match the model'):
        training_runner.run_testing(make_config('epoch_1.pth'))


def test_convert_rejects_invalid_input_without_writing(pretrained_directory, tmp_path):
    source, converted = pretrained_directory / 'epoch_1.pth', pretrained_directory / 'backbone.pth'
    (tmp_path / 'truncated.pth').write_bytes(source.read_bytes()[:5000])
    torch.save({'meta': {'mmpolyp_version': 99}}, tmp_path / 'newer.pth')
    with zipfile.ZipFile(tmp_path / 'torchscript.pth', 'w') as archive:  # torch.jit's layout
        for name in ('data.pkl', 'constants.pkl', 'version'):
            archive.writestr(f'model/{name}', '3')
    output_path = tmp_path / 'out.pth'
    for arguments, message in [
        ((source, source, True), 'the checkpoint itself'),
        ((source, converted), 'exists'),
        ((converted, output_path), 'converted already'),
        ((tmp_path / 'truncated.pth', output_path), 'truncated.pth: not a checkpoint'),
        ((tmp_path / 'newer.pth', output_path), 'format 99'),
        ((tmp_path / 'torchscript.pth', output_path), 'TorchScript'),
    ]:
        with pytest.raises(MMPolypError, match=message):
            convert_to_backbone_file(*arguments)
    assert not output_path.exists()


@pytest.mark.parametrize('use_zip_format', [True, False])
def test_untrusted_checkpoint_loads_without_executing_code(tmp_path, use_zip_format):
    marker_path = tmp_path / 'ran'
    code = f'open({str(marker_path)!r}, "w")'
    content = {
        'state_dict': {'backbone.w': torch.ones(2)},
        'meta': {
            'cfg': f'a = dict(b=[1])\nc = {code}\n{code}',
            'config': code,
            'best': np.float64(3),
        },
        'message_hub': {'log_scalars': {'loss': HistoryBuffer([1.0], [1])}},
        'extra': FileCreatingPayload(marker_path),
    }
    torch.save(content, tmp_path / 'external.pth', _use_new_zipfile_serialization=use_zip_format)
    checkpoint = read_checkpoint(tmp_path / 'external.pth')
    assert parse_checkpoint_config(checkpoint) == {'a': {'b': [1]}}
    assert checkpoint['meta']['best'] == 3 and 'config' not in checkpoint['meta']
    convert_to_backbone_file(tmp_path / 'external.pth', tmp_path / 'out.pth')
    assert load_weights_only(tmp_path / 'out.pth')['state_dict']['w'].tolist() == [1, 1]
    (tmp_path / 'bare.pth').write_bytes(pickle.dumps(FileCreatingPayload(marker_path)))
    with pytest.raises(MMPolypError):
        read_checkpoint(tmp_path / 'bare.pth')
    assert not marker_path.exists()


@pytest.mark.parametrize('protocol', [2, 5])
def test_read_checkpoint_restores_arrays_containers_and_log_history(tmp_path, protocol):
    arrays = [
        np.arange(6, dtype='>i2').reshape(2, 3),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array(['polyp', 'ulcer']),
        np.array([{'a': 1}, None]),
        np.zeros((0, 4), bool),
    ]
    plain = [{1, 2}, frozenset('a'), b'', range(3), 1j, Path('data'), torch.float16]
    plain.append(ConfigDict(a=dict(b=1)))
    message_hub = {'log_scalars': {'loss': HistoryBuffer([1.0, 3.0], [1, 1])}}
    content = {'arrays': arrays, 'plain': plain, 'message_hub': message_hub}
    torch.save(content, tmp_path / 'external.pth', pickle_protocol=protocol)
    checkpoint = read_checkpoint(tmp_path / 'external.pth')
    assert checkpoint['plain'] == plain
    for actual, expected in zip(checkpoint['arrays'], arrays, strict=True):
        assert type(actual) is np.ndarray and actual.dtype.kind == expected.dtype.kind
        np.testing.assert_array_equal(actual, expected)
    assert checkpoint['message_hub']['log_scalars']['loss'].mean() == 2


def test_failed_save_preserves_previous_checkpoint(tmp_path, monkeypatch):
    save_checkpoint({'epoch': 1}, tmp_path / 'last.pth')

    def write_partially(backend, content, path):
        Path(path).write_bytes(content[:10])
        raise OSError(28, 'No space left on device')

    monkeypatch.setattr(LocalBackend, 'put', write_partially)
    with pytest.raises(OSError):
        save_checkpoint({'epoch': 2}, tmp_path / 'last.pth')
    assert [load_weights_only(path)['epoch'] for path in tmp_path.iterdir()] == [1]


def test_checkpoint_with_other_normalisation_is_rejected(labelled, tmp_path):
    custom_normalisation = {
        f'model.data_preprocessor.{key}': [127.5] * 3 for key in ('mean', 'std')
    }
    runner = run_training(
        build_tiny_config('retinanet_r50', labelled, tmp_path, custom_normalisation)
    )
    checkpoint = str(tmp_path / 'epoch_1.pth')

    def make_config(options):
        return build_tiny_config(
            'retinanet_r50', labelled, tmp_path / 'resumed', {'load_from': checkpoint} | options
        )

    training_runner.run_testing(make_config(custom_normalisation))
    classes = runner.train_dataloader.dataset.metainfo['classes']
    for use_checkpoint in (
        lambda: training_runner.run_testing(make_config({})),
        lambda: training_runner.run_training(
            make_config({'resume': True, 'train_cfg.max_epochs': 2})
        ),
        lambda: load_detector(make_config({}), checkpoint, classes),
    ):
        with pytest.raises(MMPolypError, match=r'trained on pixels normalised as .*127\.5'):
            use_checkpoint()


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """Direct the Hugging Face client to an empty cache and a port that refuses connections."""
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    monkeypatch.setattr(logging.getLogger('huggingface_hub'), 'propagate', True)  # for caplog
    with socket() as bound_socket:  # it does not listen
        bound_socket.bind(('127.0.0.1', 0))
        endpoint = f'http://127.0.0.1:{bound_socket.getsockname()[1]}'
        kwargs_by_function = {
            'try_to_load_from_cache': dict(cache_dir=tmp_path),
            'hf_hub_url': dict(endpoint=endpoint),
            'hf_hub_download': dict(cache_dir=tmp_path, endpoint=endpoint),
        }
        for name, kwargs in kwargs_by_function.items():
            function = partial(getattr(huggingface_hub, name), **kwargs)
            monkeypatch.setattr(huggingface_hub, name, function)
        yield


@pytest.mark.parametrize(
    ('name', 'message'),
    [
        ('resnet18.tv_in1k', r'init_cfg\.checkpoint$'),
        ('mobilenetv4_conv_small.e3600_r256_in1k', r'set mean=\[127\.5'),
    ],
)
def test_offline_timm_download_fails_fast_with_instructions(offline_hub, caplog, name, message):
    with pytest.raises(MMPolypError, match=message) as error:
        CheckpointLoader.load_checkpoint(f'timm://{name}')
    assert f'copy the file from huggingface.co/timm/{name}' in str(error.value)
    assert 'Retrying' not in caplog.text
