"""Loading and validating the configs of the detectors that ``fit`` trains."""

import copy
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.plugin.engine.config_completion import (
    HOOK_CONFIG_KEYS,
    UNLABELLED_SOURCE_PARAMETERS,
    set_num_classes,
)
from mmpolyp.training import configs
from mmpolyp.utils.errors import MMPolypError, summarise_exception
from mmpolyp.utils.files import PathLike

REALTIME_DETECTORS = ('realtime_t', 'realtime_n', 'realtime_s')
MAX_EPOCHS_KEY, BATCH_SIZE_KEY = 'train_cfg.max_epochs', 'train_dataloader.batch_size'
# The top-level keys that --cfg-options may set. The Runner would ignore most others.
OVERRIDABLE_KEYS = (
    *('model', 'optim_wrapper', 'param_scheduler', 'auto_scale_lr', 'train_cfg', 'load_from'),
    *('train_dataloader', 'test_dataloader', 'default_hooks', 'custom_hooks', 'custom_imports'),
    *('randomness', 'env_cfg', 'visualizer', 'sync_bn', 'compile', 'find_unused_parameters'),
)
DATA_KEYS = {'ann_file', *UNLABELLED_SOURCE_PARAMETERS.values()}
DATA_PARENT_KEYS = {'extra_sources', 'dataset', 'train_dataloader', 'test_dataloader'}
# The parts that fit adds to the configs of some runs.
OPTIONAL_NODES = (
    'default_hooks.ppg',
    'default_hooks.distillation',
    'train_dataloader.dataset.extra_sources.negatives',
    'train_dataloader.dataset.extra_sources.pseudo_labels',
)


def validate_cfg_options(cfg_options: Mapping[str, Any], source: str = '--cfg-options') -> None:
    """Raise ``MMPolypError`` for an option that would have no effect, or bypass the splits.

    Args:
        source: The prefix of the error message.
    """
    for key, value in cfg_options.items():
        if key.partition('.')[0] not in OVERRIDABLE_KEYS:
            raise MMPolypError(
                f'{source} {key}: the key must start with one of {", ".join(OVERRIDABLE_KEYS)}'
            )
        if key.rpartition('.')[2] in DATA_KEYS | DATA_PARENT_KEYS or any(
            'ann_file' in node for node in iter_config_dicts(value)
        ):
            raise MMPolypError(
                f'{source} {key}: fit takes its data only from --labelled, --unlabelled, '
                '--clean and --test'
            )
        if key in (MAX_EPOCHS_KEY, BATCH_SIZE_KEY) and not (type(value) is int and value > 0):
            raise MMPolypError(f'{source} {key} is {value!r}; it must be a positive integer')


def validate_data_sources(cfg: Config, config_name: PathLike) -> None:
    """Raise ``MMPolypError`` if the config loads other images, which might show test patients."""
    if sources := cfg.train_dataloader.dataset.get('extra_sources'):
        raise MMPolypError(
            f'{config_name}: its extra_sources ({", ".join(sources)}) are outside the splits. '
            'Remove them, and pass the images as --labelled, --unlabelled or --clean'
        )
    for hook in iter_config_dicts([cfg.get(key) for key in HOOK_CONFIG_KEYS]):
        if hook.keys() & UNLABELLED_SOURCE_PARAMETERS.values():
            raise MMPolypError(
                f'{config_name}: its {hook.get("type")} reads images outside the splits. Remove '
                'that hook, and pass the images as --unlabelled or --clean'
            )


def is_detector_config(cfg: Config) -> bool:
    """Return whether the config's model predicts boxes."""
    return bool(cfg.get('model', {}).keys() & {'bbox_head', 'roi_head'})


def load_detector_config(name: PathLike, cfg_options: Mapping[str, Any]) -> Config:
    """Load a detector's config, and merge ``cfg_options`` into it.

    Of a config that inherits from no mmpolyp config, only the model and the optimiser are used.
    """
    cfg = configs.load_config(name)
    if not is_detector_config(cfg):
        raise MMPolypError(f'{name}: not a detector; its model has no bbox_head or roi_head')
    if any(node.get('mask_head') for node in iter_config_dicts(cfg.model)):
        raise MMPolypError(f'{name}: fit trains only boxes; remove the mask_head from this config')
    if 'labelled' not in cfg:
        cfg = _adapt_external_config(cfg)
    if not str(cfg.param_scheduler[0].get('type')).endswith('FractionLR'):
        cfg.param_scheduler = [  # FractionLR adapts to a time limit
            dict(type='FractionLR', by_epoch=False, warmup=0.1, max_warmup_steps=500)
        ]
    apply_cfg_options(cfg, cfg_options)
    return cfg


def _adapt_external_config(external_cfg: Config) -> Config:
    """Combine a config's model and optimiser with mmpolyp's data pipeline and runtime."""
    cfg = configs.load_config('_base_/detection')
    cfg.model, cfg.load_from = external_cfg.model, external_cfg.get('load_from')
    cfg.default_scope = external_cfg.get('default_scope', cfg.default_scope)
    cfg.model.get('data_preprocessor', {}).pop('batch_augments', None)  # for another input size
    imports = external_cfg.get('custom_imports', {}).get('imports', [])
    cfg.custom_imports.imports += [imports] if isinstance(imports, str) else list(imports)
    if optim_wrapper := external_cfg.get('optim_wrapper'):
        keys = optim_wrapper.keys() & {'optimizer', 'paramwise_cfg', 'clip_grad', 'constructor'}
        cfg.optim_wrapper = {**cfg.optim_wrapper, **{key: optim_wrapper[key] for key in keys}}
        auto_scale_lr = external_cfg.get('auto_scale_lr', {})
        cfg.auto_scale_lr.base_batch_size = auto_scale_lr.get('base_batch_size', 16)
    return cfg


def apply_cfg_options(cfg: Config, cfg_options: Mapping[str, Any]) -> None:
    """Merge ``cfg_options`` into ``cfg``, except those for ``OPTIONAL_NODES`` that it lacks."""
    skipped = tuple(
        f'{name}.'
        for name in OPTIONAL_NODES
        if not reduce(lambda node, key: node.get(key) or {}, name.split('.'), cfg)
    )
    try:
        cfg.merge_from_dict(
            {key: value for key, value in cfg_options.items() if not key.startswith(skipped)}
        )
    except (KeyError, TypeError) as error:
        raise MMPolypError(f'--cfg-options: {summarise_exception(error)}') from None


def get_input_size(cfg: Config) -> int:
    """Return the longer edge, in pixels, of the input in the config's test pipeline."""
    transforms = (
        transform for transform in iter_config_dicts(cfg.test_dataloader) if 'scale' in transform
    )
    return int(torch.tensor(next(transforms, {'scale': 480})['scale']).max())


def build_model(cfg: Config, class_count: int | None = None) -> Any:
    """Build the config's model, with random weights and in evaluation mode."""
    cfg = copy.deepcopy(cfg)
    if class_count:
        set_num_classes(cfg, class_count)
    try:
        with DefaultScope.overwrite_default_scope(cfg.default_scope):
            model = revert_sync_batchnorm(MODELS.build(cfg.model))
    except Exception as error:
        raise MMPolypError(
            f'the detector cannot be built: {summarise_exception(error, 200)}'
        ) from None
    model.eval()  # not chained: mmdet's ResNet returns None here
    return model
