"""Loading mmengine configs, and setting their backbone, weights, input size and schedule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS

from mmpolyp.checkpoints.contents import get_normalisation, get_preprocessor_cfg
from mmpolyp.plugin.compat.config_files import get_config_directory
from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.plugin.compat.timm_normalisation import apply_timm_normalisation
from mmpolyp.plugin.models.backbones import infer_feature_shapes
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike


def list_shipped_configs() -> list[str]:
    """Return the sorted names of the top-level shipped configs."""
    return sorted(path.stem for path in get_config_directory().glob('[!_]*.py'))


def _find_config(name: PathLike) -> Path:
    relative_name = Path(name).as_posix().removeprefix('mmpolyp::').removeprefix('configs/')
    for path in (Path(name), get_config_directory() / (relative_name.removesuffix('.py') + '.py')):
        if path.is_file():
            return path
    shipped_names = ', '.join(list_shipped_configs())
    raise MMPolypError(f'{name}: no such config; the shipped configs include {shipped_names}')


def load_config(name: PathLike, options: Mapping[str, Any] | None = None) -> Config:
    """Load a config, and merge ``options`` into it.

    Args:
        name: A path, or the name of a shipped config, such as ``fpsiam_r50``.
        options: Overrides with dotted keys, as in ``--cfg-options``.
    """
    cfg = Config.fromfile(_find_config(name))
    cfg.merge_from_dict(dict(options or {}))
    return cfg


def set_backbone_weights(cfg: Config, weights_path: PathLike | None) -> None:
    """Initialise the backbone from ``weights_path``, or randomly if that is None."""
    backbone = cfg.model.backbone
    if weights_path:
        # Pre-training started from the config's weights, and so used their normalisation.
        apply_timm_normalisation(cfg)
        backbone.init_cfg = dict(type='Pretrained', checkpoint=str(weights_path))
        return
    backbone.init_cfg = None
    # Random layers must not be frozen, and need the full learning rate.
    if 'frozen_stages' in backbone:
        backbone.frozen_stages = -1
    if backbone.type == 'TimmViT':
        backbone.frozen_blocks = -1
    custom_keys = (cfg.optim_wrapper.get('paramwise_cfg') or {}).get('custom_keys', {})
    for key in [key for key in custom_keys if key.startswith('backbone')]:
        del custom_keys[key]


def set_backbone(cfg: Config, backbone: Mapping[str, Any]) -> None:
    """Replace the model's backbone, and update ``in_channels`` of the modules that consume it.

    The model keeps its ``out_indices``, its frozen stages and its type of BatchNorm.
    """
    defaults = {'out_indices': (0, 1, 2, 3), 'frozen_stages': -1, 'norm_eval': False}
    preserved = {key: cfg.model.backbone.get(key, value) for key, value in defaults.items()}
    uses_sync_bn = cfg.model.backbone.get('norm_cfg', {}).get('type') == 'SyncBN'
    if backbone['type'] == 'TimmBackbone':
        del preserved['norm_eval']
        cfg.sync_bn = 'torch' if uses_sync_bn else cfg.get('sync_bn')
    else:
        preserved['norm_cfg'] = dict(type='SyncBN' if uses_sync_bn else 'BN')
    # Sorted, so that detectors with the same backbone get the same pre-training cache key.
    cfg.model.backbone = dict(sorted({**backbone, **preserved}.items()))
    cfg.model.backbone.pop('_scope_', None)
    module = MODELS.build({**cfg.model.backbone, '_scope_': cfg.default_scope})
    channels = [shape[0] for shape in infer_feature_shapes(module)]
    for node in [cfg.model.get('neck', {}), *iter_config_dicts(cfg.model.get('head'))]:
        if 'in_channels' in node and (node is cfg.model.neck or 'Reconstruction' in node['type']):
            node['in_channels'] = channels if len(channels) > 1 else channels[0]


def set_image_size(cfg: Config, size: int) -> None:
    """Set the input size, in pixels, in all pipelines of a detector or pre-training config."""
    for transform in iter_config_dicts(
        [cfg.get(f'{split}_dataloader') for split in ('train', 'val', 'test')]
    ):
        match transform.get('type'):
            case 'Resize' | 'ResizePicture':
                transform['scale'] = (size, size)
            case 'RandomWarp' | 'RandomMosaic':
                transform['size'] = (size, size)
            case 'LoadShrunkFrame':
                transform['side'] = size * 3 // 2
            case 'TwoViews':
                transform['size'] = size
            case 'ManyViews':
                max_size = max(view['size'] for view in transform['views'])
                transform['views'] = [
                    {**view, 'size': view['size'] * size // max_size} for view in transform['views']
                ]


def set_training_length(
    cfg: Config, epochs: int, steps_per_epoch: int, process_count: int = 1
) -> None:
    """Train for ``epochs * steps_per_epoch`` steps, whatever the size of the dataset."""
    loader = cfg.train_dataloader
    epoch_size = steps_per_epoch * loader.batch_size * process_count
    preserved = {key: value for key, value in loader.sampler.items() if key == 'balance'}
    loader.sampler = dict(type='VideoBalancedSampler', epoch_size=epoch_size, **preserved)
    cfg.train_cfg.max_epochs = epochs


def load_pretraining_config(
    detector_cfg: Config, config_name: PathLike, data_root: PathLike
) -> Config:
    """Load a pre-training config, with the backbone and initial weights of ``detector_cfg``.

    Args:
        data_root: The source of unlabelled frames.
    """
    cfg = load_config(config_name, {'train_dataloader.dataset.data_root': str(data_root)})
    set_backbone(cfg, detector_cfg.model.backbone)
    expected = get_normalisation(get_preprocessor_cfg(detector_cfg))
    if expected != get_normalisation(get_preprocessor_cfg(cfg)):  # as in a caffe-style detector
        cfg.model.data_preprocessor.pop('bgr_to_rgb', None)
        cfg.model.data_preprocessor.update(to_rgb=expected.pop('rgb'), **expected)
    if not detector_cfg.model.backbone.get('init_cfg'):
        set_backbone_weights(cfg, None)
    return cfg
