"""Records how upstream configs are built, initialised, saved and loaded.

As a script it never imports the plugin, and so gives the baseline to compare with:
``python upstream_baseline.py OUTPUT_DIRECTORY WEIGHTS`` writes ``OUTPUT_DIRECTORY/records.pth``.
"""

import pkgutil
import sys
import uuid
from fractions import Fraction
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS
from mmengine.runner import Runner

RETINANET = 'mmdet/configs/retinanet/retinanet_r50_fpn_1x_coco.py'
GCNET = 'mmdet/configs/gcnet/mask-rcnn_r50-gcb-r16-c3-c5_fpn_1x_coco.py'
DCN = 'mmdet/configs/dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py'

NARROW_RESNET = dict(stem_channels=16, base_channels=16, frozen_stages=-1)
NARROW_FPN = {'neck.in_channels': [64, 128, 256, 512]}
NARROW_ROI_HEAD = {'roi_head.bbox_head.fc_out_channels': 8}
MODEL_OVERRIDES = {
    RETINANET: NARROW_FPN,
    GCNET: NARROW_FPN | NARROW_ROI_HEAD,
    DCN: NARROW_FPN | NARROW_ROI_HEAD,
    'mmpretrain/configs/resnet/resnet50_8xb32_in1k.py': {'head.in_channels': 512},
    'mmpretrain/configs/seresnet/seresnet50_8xb32_in1k.py': {'head.in_channels': 512},
}
EXTRA_META = dict(palette=np.arange(6).reshape(2, 3), rare={'ulcer'}, ratio=Fraction(1, 3))


@DATASETS.register_module(force=True)
class TwoItemDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 2


def make_upstream_config(name, work_dir, weights):
    """Return a config with a narrowed upstream model, no epochs, and less than a batch of data."""
    package, _, path = name.partition('/')
    source_cfg = Config.fromfile(Path(find_spec(package).origin).parent / '.mim' / path)
    init_cfg = dict(type='Pretrained', checkpoint=str(weights))
    source_cfg.model.backbone.update(NARROW_RESNET, init_cfg=init_cfg)
    source_cfg.merge_from_dict(
        {f'model.{key}': value for key, value in MODEL_OVERRIDES[name].items()}
    )
    dataset = dict(type='TwoItemDataset')
    return Config(
        dict(
            model=source_cfg.model,
            default_scope=package,
            work_dir=str(work_dir),
            experiment_name=uuid.uuid4().hex,
            randomness=dict(seed=0),
            labelled='an unrelated setting with the same name as ours',
            train_dataloader=dict(
                batch_size=4, drop_last=True, sampler=dict(type='DefaultSampler'), dataset=dataset
            ),
            train_cfg=dict(by_epoch=True, max_epochs=0),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        ),
        format_python_code=False,
    )


def record_run(name, work_dir, weights):
    """Run one config, and return its observable results: config, hooks, weights and checkpoint."""
    work_dir.mkdir(parents=True)
    cfg = make_upstream_config(name, work_dir, weights)
    runner = Runner.from_cfg(cfg)
    runner.train()
    runner.message_hub.update_scalar('train/loss', 0.5)
    runner.save_checkpoint(str(work_dir), 'saved.pth', meta=dict(EXTRA_META))
    saved = torch.load(work_dir / 'saved.pth', weights_only=False)
    loaded = runner.load_checkpoint(str(work_dir / 'saved.pth'))
    return {
        'config changed': runner.cfg.to_dict() != cfg.to_dict(),
        'hooks': [type(hook).__name__ for hook in runner.hooks],
        'weights': {key: value.double().sum().item() for key, value in saved['state_dict'].items()},
        'saved keys': [sorted(saved), sorted(saved['meta'])],
        'loaded meta': [repr(loaded['meta'][key]) for key in EXTRA_META],
        'saved history': saved['message_hub']['log_scalars']['train/loss'].current(),
        'loaded history': loaded['message_hub']['log_scalars']['train/loss'].current(),
    }


def record_all_runs(output_directory, weights):
    return {
        name: record_run(name, output_directory / str(index), weights)
        for index, name in enumerate(MODEL_OVERRIDES)
    }


def install_empty_ops():
    """Install the minimal ``mmcv._ext`` stub with which mmdet imports on mmcv-lite."""

    class EmptyExtension(ModuleType):
        def __getattr__(self, name):
            if name.startswith('__'):
                raise AttributeError(name)

    if not find_spec('mmcv._ext'):
        sys.modules['mmcv._ext'] = EmptyExtension('mmcv._ext')
        sys.modules['mmcv._ext'].__spec__ = ModuleSpec('mmcv._ext', None)


def main():
    install_empty_ops()
    vars(pkgutil).setdefault('find_loader', lambda name: None)  # for mmengine on Python 3.14
    output_directory, weights = map(Path, sys.argv[1:])
    torch.save(record_all_runs(output_directory, weights), output_directory / 'records.pth')
    assert 'mmpolyp' not in sys.modules


if __name__ == '__main__':
    main()
