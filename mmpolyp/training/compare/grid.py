"""Reading the rows of an experiment grid, and building their configs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.plugin.engine.config_completion import set_labelled_file
from mmpolyp.training import configs
from mmpolyp.training.compare.folds import Fold
from mmpolyp.training.runner import remove_loops
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike

ROW_KEYS = {'detector', 'options', 'imagenet', 'ppg', 'size', 'steps'}
ROW_KEYS |= {'pretrain', 'pretrain_options', 'pretrain_steps'}
UNFROZEN_SETTINGS = {'frozen_blocks': 0, 'norm_eval': False, 'requires_grad': True}
MAX_STEPS_PER_EPOCH = 100  # for a row that sets ``steps`` or ``pretrain_steps``


def needs_pool(row: Mapping[str, Any]) -> bool:
    """Return whether a row trains on unlabelled images."""
    return bool(row.get('pretrain')) or 'ppg' in row


def build_row_configs(row: Mapping[str, Any], fold: Fold, seed: int) -> tuple[dict, dict | None]:
    """Build a row's detector config, and its pre-training config or None."""
    common_options, pool_path = {'randomness.seed': seed}, str(fold.pool_path)
    detector_cfg = configs.load_config(row['detector'], common_options)
    set_labelled_file(detector_cfg, 'train', fold.train_path)
    set_labelled_file(detector_cfg, 'test', fold.test_path)
    if 'ppg' in row:
        detector_cfg.default_hooks.ppg = {'type': 'PPGHook', 'unlabelled': pool_path, **row['ppg']}
    detector_cfg.merge_from_dict(row.get('options', {}))
    if not row.get('imagenet', True):
        detector_cfg.model.backbone.init_cfg = None
        if not row.get('pretrain'):  # a pre-trained backbone keeps the fine-tuning settings
            _unfreeze_backbone(detector_cfg)
    remove_loops(detector_cfg, 'val')  # there is no model selection: the last epoch is evaluated
    pretraining_cfg = None
    if row.get('pretrain'):
        pretraining_cfg = configs.load_pretraining_config(detector_cfg, row['pretrain'], pool_path)
        pretraining_cfg.merge_from_dict({**common_options, **row.get('pretrain_options', {})})
    for cfg, steps_key in ((detector_cfg, 'steps'), (pretraining_cfg, 'pretrain_steps')):
        if cfg is None:
            continue
        if step_count := row.get(steps_key):
            epochs = math.ceil(step_count / MAX_STEPS_PER_EPOCH)
            cfg.train_cfg.max_epochs, cfg.steps_per_epoch = epochs, step_count // epochs
        if row.get('size'):
            configs.set_image_size(cfg, row['size'])
    return detector_cfg.to_dict(), pretraining_cfg.to_dict() if pretraining_cfg else None


def _unfreeze_backbone(cfg: Config) -> None:
    """Train every layer and BatchNorm statistic of a randomly initialised backbone."""
    configs.set_backbone_weights(cfg, None)
    for node in iter_config_dicts(cfg.model.backbone):
        node.update({key: value for key, value in UNFROZEN_SETTINGS.items() if key in node})


def read_grid_rows(
    grid: PathLike, row_names: Sequence[str], overrides: Mapping[str, Any]
) -> dict[str, dict]:
    """Return each row's settings by name.

    Args:
        grid: A config with ``rows``, and optionally ``defaults``.
        row_names: The rows to return; all if empty.
        overrides: Settings that take precedence over both the defaults and each row.
    """
    grid_config = configs.load_config(grid).to_dict()
    rows = grid_config.get('rows') or {}
    if not rows:
        raise MMPolypError(f'{grid}: the config defines no rows')
    if unknown_names := [name for name in row_names if name not in rows]:
        raise MMPolypError(f'{grid}: unknown rows {unknown_names}; its rows are {list(rows)}')
    merged_rows = {}
    for name in row_names or rows:
        layers = grid_config.get('defaults', {}), rows[name], overrides
        row = {key: value for layer in layers for key, value in layer.items()}
        for group in ('options', 'pretrain_options'):
            row[group] = {
                key: value for layer in layers for key, value in layer.get(group, {}).items()
            }
        if row.keys() - ROW_KEYS or 'detector' not in row or Path(name).name != name:
            raise MMPolypError(
                f'{grid}: row {name!r} needs a detector and a name without a path separator, '
                f'and may set only {sorted(ROW_KEYS)}'
            )
        merged_rows[name] = row
    return merged_rows
