"""The training loop, hooks, the metric, the optimiser, mixed precision and the LR scheduler."""

from mmpolyp.plugin.engine import config_completion, workers
from mmpolyp.plugin.engine.guard import GuardHook
from mmpolyp.plugin.engine.loop import FastTrainLoop
from mmpolyp.plugin.engine.lr_scheduler import FractionLR
from mmpolyp.plugin.engine.metric import LesionMetric
from mmpolyp.plugin.engine.muon import MuonAdamW
from mmpolyp.plugin.engine.precision import FastOptimWrapper
from mmpolyp.plugin.engine.reproducibility import RepeatableHook
from mmpolyp.plugin.engine.thread_count import FreeCoresHook
from mmpolyp.plugin.engine.timing_hooks import ProgressHook, TimeLimitHook

__all__ = [
    'FastOptimWrapper',
    'FastTrainLoop',
    'FractionLR',
    'FreeCoresHook',
    'GuardHook',
    'LesionMetric',
    'MuonAdamW',
    'ProgressHook',
    'RepeatableHook',
    'TimeLimitHook',
    'config_completion',
    'workers',
]
