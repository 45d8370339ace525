"""Tiny versions of the shipped configs, and helpers that train them or start subprocesses."""

import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import torch
from mmengine.runner import Runner

from mmpolyp.training import configs
from mmpolyp.training.runner import remove_loops

ROOT = Path(__file__).parents[2]
# No narrower: with 4 channels, oneDNN can crash in a strided 1x1 convolution.
TINY_RESNET = dict(type='ResNet', depth=18, stem_channels=16, base_channels=16, init_cfg=None)
NARROW_OVERRIDES = {
    'fpsiam_r50': {'neck.pyramid_channels': 8, 'neck.hid_channels': 32, 'neck.out_channels': 32}
    | {f'head.predictor.{layer}_channels': 32 for layer in ('in', 'hid', 'out')},
    'hsl_r50': {'queue_len': 10, 'neck.hid_channels': 16, 'head.hid_channels': 8},
    'faster_rcnn_r50': {
        'neck.out_channels': 16,
        'rpn_head.in_channels': 16,
        'rpn_head.feat_channels': 16,
        'roi_head.bbox_roi_extractor.out_channels': 16,
        'roi_head.bbox_head.in_channels': 16,
        'roi_head.bbox_head.fc_out_channels': 32,
        'train_cfg.rpn_proposal.max_per_img': 40,
        'test_cfg.rpn.max_per_img': 20,
    },
    'retinanet_r50': {
        f'{key}_channels': 16 for key in ('neck.out', 'bbox_head.in', 'bbox_head.feat')
    },
    'centernet_r50': {'neck.num_deconv_filters': (8, 8, 64)},
}


def build_tiny_config(name, data, work_dir, options=None, backbone=TINY_RESNET):
    """Shrink the config ``name``. ``data`` is a COCO file, or for pre-training any frames."""
    cfg = configs.load_config(
        name, {f'model.{k}': v for k, v in NARROW_OVERRIDES.get(name, {}).items()}
    )
    configs.set_backbone(cfg, backbone)
    configs.set_image_size(cfg, 64)
    cfg.train_dataloader.update(batch_size=4, num_workers=0)
    cfg.train_cfg.max_epochs = 1
    cfg.optim_wrapper.precision = 'fp32'
    cfg.update(work_dir=str(work_dir), experiment_name=uuid.uuid4().hex)
    if 'test_dataloader' in cfg:
        for loader in (cfg.train_dataloader, cfg.test_dataloader):
            loader.update(num_workers=0, dataset={'ann_file': str(data)})
        remove_loops(cfg, 'val')
    else:
        cfg.train_dataloader.dataset.data_root = str(data)
    cfg.merge_from_dict(options or {})
    return type(cfg)(cfg.to_dict(), format_python_code=False)


def build_realtime_config(train_file, test_file, work_dir, size, epochs):
    """Return realtime_n at its full width, with random weights."""
    options = {
        'train_dataloader.dataset.ann_file': str(train_file),
        'test_dataloader.dataset.ann_file': str(test_file),
        'train_dataloader.batch_size': 8,
        'train_cfg.max_epochs': epochs,
        'default_hooks.checkpoint.interval': epochs,
        'optim_wrapper.precision': 'fp32',
    }
    cfg = configs.load_config('realtime_n', options)
    configs.set_backbone_weights(cfg, None)
    configs.set_image_size(cfg, size)
    remove_loops(cfg, 'val')
    cfg.update(work_dir=str(work_dir), experiment_name=uuid.uuid4().hex)
    return type(cfg)(cfg.to_dict(), format_python_code=False)


def run_training(cfg):
    runner = Runner.from_cfg(cfg)
    runner.train()
    return runner


def get_logged_values(runner, name):
    return runner.message_hub.get_scalar(f'train/{name}').data[0]


def read_training_log(runner):
    return ''.join(path.read_text() for path in Path(runner.log_dir).glob('*.log'))


def load_weights_only(path):
    """Load a checkpoint with ``weights_only=True``, which our checkpoints must allow."""
    return torch.load(path, map_location='cpu', weights_only=True)


class FileCreatingPayload:
    """A pickle payload that creates the file ``path`` if the loader executes code."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])


def start_process(*command, **env):
    """Start ``command`` in the repository root, with GPUs hidden."""
    env = {**os.environ, 'PYTHON': sys.executable, 'CUDA_VISIBLE_DEVICES': '', **env}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, **pipes)


def wait_for_success(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output[-3000:]
    return output
