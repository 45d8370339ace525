"""The head, losses and training hooks of the real-time detectors."""

from mmpolyp.plugin.realtime.detector_distillation import DetectorDistillationHook
from mmpolyp.plugin.realtime.hard_negative_mining import HardNegativeHook
from mmpolyp.plugin.realtime.head import BatchedRTMDetHead
from mmpolyp.plugin.realtime.loss import AlphaIoULoss, StaticGIoULoss
from mmpolyp.plugin.realtime.progressive_resizing import GrowingInputHook

__all__ = [
    'AlphaIoULoss',
    'BatchedRTMDetHead',
    'DetectorDistillationHook',
    'GrowingInputHook',
    'HardNegativeHook',
    'StaticGIoULoss',
]
