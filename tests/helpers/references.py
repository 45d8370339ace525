"""Reference implementations and upstream files that tests and benchmarks compare against."""

from importlib import import_module
from pathlib import Path

import torch.nn.functional as F
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

import mmpolyp.plugin  # noqa: F401


def pool_reference_pyramid(neck, feature_maps):
    """Compute ``neck.pool(feature_maps)`` with an explicit FPN, as in FPSiam's figure 2."""
    laterals = [conv(level) for conv, level in zip(neck.laterals, feature_maps, strict=True)]
    merged = laterals[-1]
    for lateral in reversed(laterals[:-1]):
        merged = lateral + F.interpolate(merged, lateral.shape[2:], mode='nearest')
    return neck.local_conv(merged).mean((2, 3)), neck.global_conv(laterals[-1]).mean((2, 3))


def get_upstream_path(package, path):
    """Return the path of a file bundled with an OpenMMLab package, such as ``tools/train.py``."""
    return Path(import_module(package).__file__).parent / '.mim' / path


def build_mmselfsup_pipeline(size=224):
    """Build mmselfsup's MoCo v2 pipeline, from ``img_path`` to two packed views."""
    cfg = Config.fromfile(
        get_upstream_path('mmselfsup', 'configs/selfsup/_base_/datasets/imagenet_mocov2.py')
    )
    cfg.train_pipeline[1].transforms[0][0].size = size
    with DefaultScope.overwrite_default_scope('mmselfsup'):
        return Compose(cfg.train_pipeline)
