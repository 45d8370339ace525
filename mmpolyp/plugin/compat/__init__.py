"""All monkey patches to OpenMMLab. Importing this package applies them.

A patch is either a fix or a policy. A fix changes only what would otherwise crash, and always
applies. A policy changes upstream behaviour, and applies only inside the scope that
``policy_scope`` defines. The docstring of each replacement states the upstream fault.
"""

# isort: off
from mmpolyp.plugin.compat import python_version, ops  # first: the others import mmdet
from mmpolyp.plugin.compat import multimodal
from mmpolyp.plugin.compat import checkpoints, cropping, distributed, entry_points, upstream_fixes
from mmpolyp.plugin.compat import config_files, lr_scaling, resume, weights

__all__ = [
    'checkpoints',
    'config_files',
    'cropping',
    'distributed',
    'entry_points',
    'lr_scaling',
    'multimodal',
    'ops',
    'python_version',
    'resume',
    'upstream_fixes',
    'weights',
]
