"""Matching initial weights to a detector or a backbone, and remapping their class outputs."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor, nn

from mmpolyp.checkpoints.contents import (
    extract_prefixed_weights,
    extract_state_dict,
    parse_checkpoint_config,
)
from mmpolyp.inference.backends.untrusted_config import sanitise_model_config
from mmpolyp.plugin.compat.weights import describe_weight_mismatch, find_added_layer_keys
from mmpolyp.structures.coco import normalise_class_name
from mmpolyp.training import configs
from mmpolyp.training.fit.detector_configs import (
    REALTIME_DETECTORS,
    build_model,
    is_detector_config,
    load_detector_config,
)
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike


def _iter_shipped_configs() -> Iterator[tuple[str, Config]]:
    """Load the shipped configs lazily, with their names, the real-time detectors first."""
    names = dict.fromkeys([*REALTIME_DETECTORS, *configs.list_shipped_configs()])
    return ((name, configs.load_config(name)) for name in names)


def find_matching_detector(
    weights: Mapping[str, Tensor],
    class_count: int,
    config_name: PathLike | None,
    cfg_options: Mapping[str, Any],
    source: Path,
) -> tuple[str, dict | None]:
    """Find the config that a whole detector's ``weights`` match.

    Args:
        config_name: The only config to try. None tries all shipped detectors.
        source: The origin of ``weights``, for the error message.

    Returns:
        The config's name, and the backbone that must replace the config's, or None.
    """
    shipped_names = (name for name, cfg in _iter_shipped_configs() if is_detector_config(cfg))
    for name in [str(config_name)] if config_name else shipped_names:
        cfg = load_detector_config(name, cfg_options)
        # --weights may have replaced the backbone of a detector that the planner chose.
        can_replace = not config_name and name in REALTIME_DETECTORS
        replacements = _iter_matching_backbones({'state_dict': weights}) if can_replace else ()
        for backbone in chain([None], replacements):
            with suppress(MMPolypError):  # cfg_options may be meant for another detector
                model = build_model(_copy_with_backbone(cfg, backbone), class_count)
                if not describe_weight_mismatch(model, weights):
                    return name, backbone
    raise MMPolypError(
        f'{source}: the weights do not match {config_name or "any shipped detector"}; pass the '
        '--detector and --cfg-options that they were trained with'
    )


def remap_class_weights(
    weights: Mapping[str, Tensor],
    old_classes: list[str | None],
    new_classes: list[str],
    cfg: Config,
) -> dict[str, Tensor]:
    """Adapt a detector's output layers from ``old_classes`` to ``new_classes``.

    A class in both lists keeps its outputs. A new class starts from the mean of the old ones, which
    already respond to lesions. None in ``old_classes`` is a dropped class.
    """
    old_count, old_keys = (
        len(old_classes),
        [name and normalise_class_name(name) for name in old_classes],
    )
    source_indices = [
        [index for index, key in enumerate(old_keys) if key == normalise_class_name(name)]
        or list(range(old_count))
        for name in new_classes
    ]
    # The class-specific tensors are those whose shape changes with one more class.
    larger_weights, remapped = build_model(cfg, old_count + 1).state_dict(), dict(weights)
    for name, tensor in weights.items():
        if name in larger_weights and larger_weights[name].shape != tensor.shape:
            rows_per_class = len(larger_weights[name]) - len(tensor)
            class_row_count = rows_per_class * old_count
            class_rows, other_rows = tensor[:class_row_count], tensor[class_row_count:]
            # A RoI head's rows are ordered (class, value), and a dense head's (anchor, class).
            if 'roi_head' in name:
                class_rows, axis = class_rows.unflatten(0, (old_count, rows_per_class)), 0
            else:
                class_rows, axis = class_rows.unflatten(0, (rows_per_class, old_count)), 1
            new_rows = [
                class_rows.index_select(axis, torch.tensor(indices)).mean(axis)
                for indices in source_indices
            ]
            remapped[name] = torch.cat([torch.stack(new_rows, axis).flatten(0, 1), other_rows])
    return remapped


def _get_backbone_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the backbone's tensors from a whole model's checkpoint, or from a backbone's."""
    weights = extract_state_dict(checkpoint)
    weights = extract_prefixed_weights('backbone.', weights) or weights
    return extract_prefixed_weights('timm_model.', weights) or weights


def _describe_backbone_mismatch(backbone: nn.Module, weights: Mapping[str, Tensor]) -> str | None:
    module = getattr(backbone, 'timm_model', backbone)
    return describe_weight_mismatch(module, weights, optional_keys=find_added_layer_keys(module))


def find_matching_backbone(
    checkpoint: Mapping[str, Any], cfg: Config, source: Path, can_replace: bool
) -> dict | None:
    """Return the backbone config that ``checkpoint`` needs, or None if that of ``cfg`` matches.

    Raises:
        MMPolypError: If no backbone matches, or if another is needed and ``can_replace`` is false.
    """
    weights = _get_backbone_weights(checkpoint)
    mismatch = _describe_backbone_mismatch(build_model(cfg).backbone, weights)
    if not mismatch:
        return None
    if not can_replace:
        raise MMPolypError(f'{source} does not match the backbone of --detector: {mismatch}')
    if backbone := next(_iter_matching_backbones(checkpoint), None):
        return backbone
    raise MMPolypError(
        f'{source} matches no shipped backbone ({mismatch}); pass a matching config as --detector'
    )


def _iter_matching_backbones(checkpoint: Mapping[str, Any]) -> Iterator[dict]:
    """Yield matching backbone configs: that stored in ``checkpoint`` first, then shipped ones."""
    stored = parse_checkpoint_config(dict(checkpoint)).get('model', {}).get('backbone')
    shipped = (cfg.model.backbone.to_dict() for _, cfg in _iter_shipped_configs())
    weights, tried = _get_backbone_weights(checkpoint), []
    for backbone in chain([stored] if stored else [], shipped):
        with suppress(MMPolypError):  # the backbone cannot be sanitised or built
            backbone = sanitise_model_config(backbone)
            if backbone not in tried:
                tried.append(backbone)
                backbone_cfg = Config({'model': backbone, 'default_scope': 'mmdet'})
                if not _describe_backbone_mismatch(build_model(backbone_cfg), weights):
                    yield backbone


def _copy_with_backbone(cfg: Config, backbone: dict | None) -> Config:
    cfg = copy.deepcopy(cfg)
    if backbone:
        configs.set_backbone(cfg, backbone)
    return cfg
