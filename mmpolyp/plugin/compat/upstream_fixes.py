"""Fixes for crashes in the released OpenMMLab packages. They apply to every config."""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import mmcv
import mmengine.config.config
import mmengine.hub.hub
import numpy as np
from mmdet.apis import DetInferencer
from mmdet.models.dense_heads import CenterNetHead, SSDHead
from mmdet.models.task_modules import PointAssigner
from mmdet.registry import MODELS as MMDET_MODELS
from torch import Tensor

original_register_module = MMDET_MODELS._register_module
original_adjust_hue = mmcv.adjust_hue
original_predict_by_feat_single = CenterNetHead._predict_by_feat_single
original_init_ssd_head = SSDHead.__init__
original_assign_points = PointAssigner.assign
original_get_transform_idx = DetInferencer._get_transform_idx


def register_module(module: type, module_name: Any = None, force: bool = False) -> None:
    """Register a model with mmdet, and allow ``ResLayerExtraNorm`` to be registered twice.

    mmselfsup and mmpretrain both register that name, so importing the second raises ``KeyError``.
    """
    force = force or getattr(module, '__name__', '') == 'ResLayerExtraNorm'
    original_register_module(module, module_name, force)


class WrappingHueFactor(float):
    """A float whose products wrap modulo 256, as a cast to uint8 did in NumPy 1."""

    def __mul__(self, other: float) -> int:
        return int(float(self) * other) % 256


def adjust_hue(img: np.ndarray, hue_factor: float, backend: str | None = None) -> np.ndarray:
    """Call ``mmcv.adjust_hue``, with support for a negative ``hue_factor``.

    mmcv casts ``hue_factor * 255`` to uint8, which NumPy 2 rejects for a negative value.
    """
    return original_adjust_hue(img, WrappingHueFactor(hue_factor), backend)


def predict_by_feat_single(
    self: Any,
    heatmap_pred: Tensor,
    wh_pred: Tensor,
    offset_pred: Tensor,
    img_meta: dict,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call ``CenterNetHead._predict_by_feat_single``, with a zero ``border`` by default.

    mmdet requires that key, which ``RandomCenterCropPad`` sets but ``Resize`` does not.
    """
    img_meta = {'border': (0, 0, 0, 0), **img_meta}
    return original_predict_by_feat_single(
        self, heatmap_pred, wh_pred, offset_pred, img_meta, *args, **kwargs
    )


def init_ssd_head(self: Any, *args: Any, **kwargs: Any) -> None:
    """Initialise an ``SSDHead``, with the ``loss_cls`` that mmdet 3.3 reads when it predicts."""
    original_init_ssd_head(self, *args, **kwargs)
    self.loss_cls = None


def assign_points(self: Any, pred_instances: Any, *args: Any, **kwargs: Any) -> Any:
    """Call ``PointAssigner.assign``, with the device of the points as the default device.

    RepPoints' assigner creates its indices on the CPU, and indexes them with a mask on the GPU.
    """
    with pred_instances.priors.device:
        return original_assign_points(self, pred_instances, *args, **kwargs)


def get_transform_idx(self: Any, pipeline_cfg: list, type_names: tuple) -> int:
    """Return the index of a pipeline's image loading transform, which may be ``LoadFrame``.

    ``DetInferencer._get_transform_idx`` searches only for ``LoadImageFromFile``.
    """
    return original_get_transform_idx(self, pipeline_cfg, (*type_names, 'LoadFrame'))


def get_installed_path(package: str) -> str | None:
    """Return the directory of an installed package, or None if it is not installed.

    mmengine 0.10 resolves ``mmdet::`` bases with pkg_resources, which setuptools has removed.
    """
    spec = find_spec(package)
    return str(Path(spec.origin).parent) if spec and spec.origin else None


if not find_spec('pkg_resources'):
    for module in (mmengine.config.config, mmengine.hub.hub):
        vars(module).update(get_installed_path=get_installed_path, is_installed=get_installed_path)
DetInferencer._get_transform_idx = get_transform_idx
MMDET_MODELS._register_module = register_module
CenterNetHead._predict_by_feat_single = predict_by_feat_single
SSDHead.__init__ = init_ssd_head
PointAssigner.assign = assign_points
# mmselfsup's LOOPS registry imports this module, which is missing from its release.
sys.modules.setdefault('mmselfsup.engine.runner', ModuleType('mmselfsup.engine.runner'))
for module_name in ('mmcv', 'mmcv.image', 'mmselfsup.datasets.transforms.processing'):
    if module_name in sys.modules:
        vars(sys.modules[module_name])['adjust_hue'] = adjust_hue
