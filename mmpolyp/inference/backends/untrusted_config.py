"""Sanitisation of an untrusted mmdet model config, so that building it runs no foreign code.

A registry imports any dotted type name, mmcv passes the NMS type to ``eval``, and several modules
open files or download weights in their constructors. The allowlists here exclude all three.
"""

import re
from typing import Any

import mmpolyp.plugin  # noqa: F401  before mmdet, which needs its patches

# isort: split
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.registry import MODELS as ROOT_MODELS

from mmpolyp.utils.errors import MMPolypError

DROPPED_KEY_PATTERN = re.compile(
    'init_cfg|train_cfg|batch_augments|pretrain|checkpoint|ckpt|path|file|dir$|_scope_'
)
# Other registered types, such as language models, download files by name.
TRUSTED_MODULE_PATTERN = re.compile(
    r'mmpolyp\.|torch\.nn\.|mmcv\.(cnn|ops)\.|mmpretrain\.models\.(backbones|necks)\.'
    r'|mmdet\.models\.(backbones|necks|dense_heads|roi_heads|detectors|layers|losses|task_modules'
    r'|data_preprocessors)\.'
)
TRUSTED_OPS = ('nms', 'RoIAlign')
MAX_DEPTH = 20


def sanitise_model_config(value: Any, key: str = 'model', depth: int = 0) -> Any:
    """Return a copy of a model config without the keys that concern training or open files.

    Args:
        value: The config, or a part of it.
        key: The key under which ``value`` is stored.
        depth: The nesting depth of ``value``.

    Raises:
        MMPolypError: If a type is not a trusted registered type, or another value is not an
            identifier, a number or None.
    """
    if depth > MAX_DEPTH:
        raise MMPolypError(f'the model config is nested more than {MAX_DEPTH} levels deep')
    if key == 'type':
        return _sanitise_type(value)
    if isinstance(value, dict):
        names = (name for name in value if not DROPPED_KEY_PATTERN.search(str(name)))
        return {
            sanitise_model_config(name): sanitise_model_config(value[name], name, depth + 1)
            for name in names
        }
    if isinstance(value, list | tuple):
        return type(value)(sanitise_model_config(item, key, depth + 1) for item in value)
    pattern = r'[\w.-]*' if key in ('model_name', 'arch') else r'[\w-]*'
    is_identifier = isinstance(value, str) and re.fullmatch(pattern, value)
    if is_identifier or isinstance(value, int | float | None):
        return value
    raise MMPolypError(
        f'the model config sets {key} to {value!r:.60}; expected an identifier or a number'
    )


def _sanitise_type(type_name: Any) -> str:
    if type_name in TRUSTED_OPS:
        return type_name
    if type_name == 'SyncBN':  # equivalent at inference
        return 'BN'
    scope, _, class_name = str(type_name).rpartition('.')
    registries = {
        '': [MODELS, TASK_UTILS, ROOT_MODELS],
        'mmdet': [MODELS, TASK_UTILS, ROOT_MODELS],
        'mmpretrain': [ROOT_MODELS.children['mmpretrain']],
    }
    for registry in registries.get(scope, ()):
        if registered_class := registry.module_dict.get(class_name):
            if TRUSTED_MODULE_PATTERN.match(registered_class.__module__):
                return type_name
            break
    raise MMPolypError(
        f'the model config has type {type_name!r:.60}, which is not a registered detector module'
    )
