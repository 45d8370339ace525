"""NMS, RoIAlign, focal loss and deformable layers for mmcv-lite, which has no compiled ops.

``mmdet.models`` cannot be imported without ``mmcv._ext``. This module installs a stub for it, with
the ops that most detectors use. A compiled mmcv is not modified.
"""

import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch.nn.functional as F
import torchvision
from torch import Tensor

from mmpolyp.plugin.compat.roi_align import roi_align
from mmpolyp.utils.errors import MMPolypError

HAS_COMPILED_OPS = find_spec('mmcv._ext') is not None


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Run non-maximum suppression on (N, 4) xyxy boxes, as ``mmcv._ext.nms`` does.

    Returns:
        The indices of the kept boxes, by descending score.
    """
    boxes = boxes.float() + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.float(), iou_threshold)


def sigmoid_focal_loss(
    logits: Tensor,
    labels: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = 'mean',
) -> Tensor:
    """Compute the focal loss, as ``mmcv.ops.sigmoid_focal_loss`` does.

    Args:
        logits: Shape (N, C).
        labels: Class indices of shape (N,), where C is the background.
    """
    class_count = logits.shape[1]
    targets = F.one_hot(labels, class_count + 1)[:, :class_count].to(logits.dtype)
    loss = torchvision.ops.sigmoid_focal_loss(logits, targets, alpha, gamma)
    if weight is not None:
        loss = loss * weight[labels, None]
    if reduction == 'none':
        return loss
    return loss.sum() / (len(logits) if reduction == 'mean' else 1)


def modulated_deform_conv2d(
    features: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *_group_counts: int,
) -> Tensor:
    """Apply DCNv2 in fp32, as ``mmcv.ops.modulated_deform_conv2d`` does.

    torchvision infers the numbers of groups from the shapes of ``weight`` and ``offset``.
    """
    tensors = dict(input=features, offset=offset, mask=mask, weight=weight, bias=bias)
    operands = {name: tensor.float() for name, tensor in tensors.items() if tensor is not None}
    output = torchvision.ops.deform_conv2d(
        **operands, stride=stride, padding=padding, dilation=dilation
    )
    return output.to(offset.dtype)


def deform_conv2d(features: Tensor, offset: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    """Apply DCN, as ``mmcv.ops.deform_conv2d`` does: without a mask or a bias."""
    return modulated_deform_conv2d(features, offset, None, weight, None, *geometry)


class ExtensionStub(ModuleType):
    """A stub for ``mmcv._ext``. Any op can be imported, but an unimplemented one raises on call."""

    nms = staticmethod(nms)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith('__'):
            raise AttributeError(name)

        def raise_missing_op(*args: Any, **kwargs: Any) -> None:
            raise MMPolypError(f'the op {name} needs a compiled mmcv, but mmcv-lite is installed')

        return raise_missing_op


def install_fallback_ops() -> None:
    """Install the ``mmcv._ext`` stub, and update the modules that were imported without it."""
    extension = sys.modules['mmcv._ext'] = ExtensionStub('mmcv._ext')
    # The spec has no loader, so that mmengine still reports that no ops are compiled.
    extension.__spec__ = ModuleSpec('mmcv._ext', None)
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # mmcv's own deprecations, which users cannot act on
        ops = import_module('mmcv.ops')
    for module_name, op in (
        ('roi_align', roi_align),
        ('focal_loss', sigmoid_focal_loss),
        ('deform_conv', deform_conv2d),
        ('modulated_deform_conv', modulated_deform_conv2d),
    ):
        setattr(sys.modules[f'mmcv.ops.{module_name}'], op.__name__, op)
        setattr(ops, op.__name__, op)
    # On a GPU, deformable attention would call the compiled op instead of its PyTorch version.
    vars(import_module('mmcv.ops.multi_scale_deform_attn'))['IS_CUDA_AVAILABLE'] = False
    # If mmpretrain or mmselfsup was imported first, this module lacks a class that mmdet imports.
    bricks = import_module('mmcv.cnn.bricks.transformer')
    vars(bricks)['MultiScaleDeformableAttention'] = ops.MultiScaleDeformableAttention


if not HAS_COMPILED_OPS:
    install_fallback_ops()
