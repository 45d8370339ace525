"""The OpenMMLab plugin: models, datasets, transforms, hooks, metrics and optimisers.

Importing this package applies the patches in ``compat`` and registers each component in mmengine's
root registries, so that a config in any scope can use its unqualified name.
"""

# isort: off
from mmpolyp.plugin import compat  # first: mmdet cannot be imported without its patches
from mmpolyp.plugin import datasets, engine, fpsiam, hsl, models, ppg, probe, realtime, distillation

__all__ = [
    'compat',
    'datasets',
    'engine',
    'fpsiam',
    'hsl',
    'models',
    'ppg',
    'probe',
    'realtime',
    'distillation',
]
