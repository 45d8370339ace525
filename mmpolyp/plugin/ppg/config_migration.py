"""Migration of the configs that release 0.2 stored in work directories and checkpoints."""

import logging

from mmengine.config import Config
from mmengine.logging import print_log

from mmpolyp.plugin.compat.entry_points import CONFIG_STEPS
from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.plugin.ppg.extensions import Extensions, PPGExtensions

HOOK_TYPES = ('PPGHook', 'PublishedPPGHook')
SEGMENTER_KEYS = ('segmenter', 'segmented_images', 'tighten')
PROTOTYPE_KEYS = ('similarity_thr', 'loss_weight', 'memory', 'classifier')
TEACHER_KEYS = ('type', 'config', 'checkpoint', 'flips', 'workers')


def migrate_hook(hook_cfg: dict) -> None:
    """Move a ``PPGHook``'s extensions under ``extensions``, and its teachers to their own hook."""
    moved = {name: hook_cfg.pop(name) for name in PPGExtensions.get_names() if name in hook_cfg}
    if teachers := hook_cfg.pop('teachers', None):
        moved = {name: moved[name] for name in Extensions.get_names() if name in moved}
        for key in PROTOTYPE_KEYS:
            hook_cfg.pop(key, None)
        hook_cfg.update(
            type='TeacherLabelHook',
            teachers=[{key: cfg[key] for key in TEACHER_KEYS if key in cfg} for cfg in teachers],
            warmup=hook_cfg.get('warmup', 1 / 3),
            rounds=hook_cfg.get('rounds', 4),
        )
    if moved:
        hook_cfg['extensions'] = {**(hook_cfg.get('extensions') or {}), **moved}


def migrate_config(cfg: Config) -> None:
    """Rewrite the hooks and datasets of ``cfg`` in the current form, with a warning for each."""
    for node in list(iter_config_dicts([cfg[key] for key in cfg])):
        if (type_name := node.get('type')) not in (*HOOK_TYPES, 'LesionDataset'):
            continue
        previous_keys = set(node)
        for key in SEGMENTER_KEYS:
            node.pop(key, None)
        if type_name in HOOK_TYPES:
            migrate_hook(node)
        if changed_keys := sorted(previous_keys - set(node)):
            message = f'{type_name} no longer has the parameters {changed_keys}; using {node}'
            print_log(message, 'current', logging.WARNING)


CONFIG_STEPS.append(migrate_config)
