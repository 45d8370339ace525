"""The input normalisation (mean and std) that timm's pre-trained weights expect."""

from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from mmpolyp.checkpoints.contents import get_normalisation, get_preprocessor_cfg
from mmpolyp.plugin.compat.policy_scope import TIMM_SCHEME


def _scale_mean_std(mean: Any, std: Any) -> dict[str, list[float]]:
    """Convert timm's 0-1 scale to the data preprocessor's 0-255 scale."""
    return {'mean': [255 * value for value in mean], 'std': [255 * value for value in std]}


def _to_rgb_normalisation(mean_std: dict[str, list[float]]) -> dict[str, Any]:
    return get_normalisation({**mean_std, 'to_rgb': True})


IMAGENET_NORMALISATION = _to_rgb_normalisation(
    _scale_mean_std(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
)


def _get_timm_mean_std(checkpoint: object) -> dict[str, list[float]] | None:
    if not str(checkpoint).startswith(TIMM_SCHEME):
        return None
    try:
        pretrained_cfg = timm.get_pretrained_cfg(str(checkpoint).removeprefix(TIMM_SCHEME))
    except RuntimeError:  # an unknown name, which load_from_timm reports
        return None
    return _scale_mean_std(pretrained_cfg.mean, pretrained_cfg.std) if pretrained_cfg else None


def get_timm_normalisation(checkpoint: object) -> dict[str, Any] | None:
    """Return the normalisation of ``timm://NAME``, or None for any other checkpoint."""
    mean_std = _get_timm_mean_std(checkpoint)
    return _to_rgb_normalisation(mean_std) if mean_std else None


def apply_timm_normalisation(cfg: Any) -> None:
    """Replace ImageNet's mean and std in ``cfg`` with those of its ``timm://`` backbone weights.

    Other values were set by the user and are kept; ``GuardHook`` checks them against timm's.
    """
    init_cfg = (cfg.get('model', {}).get('backbone') or {}).get('init_cfg')
    checkpoint = init_cfg.get('checkpoint') if isinstance(init_cfg, dict) else None
    preprocessor_cfg = get_preprocessor_cfg(cfg)
    mean_std = _get_timm_mean_std(checkpoint)
    if (
        mean_std
        and _to_rgb_normalisation(mean_std) != IMAGENET_NORMALISATION
        and get_normalisation(preprocessor_cfg) == IMAGENET_NORMALISATION
    ):
        preprocessor_cfg.update(mean_std)
