"""Data pipelines for unlabelled images, derived from those in the user's config."""

from collections.abc import Iterator
from typing import Any

from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.utils.errors import MMPolypError

ANNOTATION_TYPE_SUFFIXES = ('Annotations', 'LoadLesions')
STRONG_WARP: dict = dict(type='RandomWarp', zoom=(0.6, 1.5))
STRONG_COLOUR_JITTER: dict = dict(type='RandomLook', jitter=(0.4, 0.4, 0.4, 0.05), blur_prob=0.3)
BASE_TYPE_NAMES = {'RandomMosaic': 'RandomWarp'}


def get_type_name(transform: dict) -> str:
    """Return the class name of a transform's config, without its scope."""
    return str(getattr(transform['type'], '__name__', transform['type'])).rpartition('.')[2]


def iter_pipelines(config: Any) -> Iterator[list[dict]]:
    """Yield a copy of each pipeline in ``config``. A wrapper's begins with its dataset's."""
    for node in iter_config_dicts(config):
        if node.get('pipeline'):
            inner_pipeline: list[dict] = next(iter_pipelines(node.get('dataset')), [])
            yield inner_pipeline + [dict(transform) for transform in node['pipeline']]


def find_complete_pipeline(loader_config: Any, stage: str) -> list[dict]:
    """Return a copy of the first pipeline in ``loader_config`` that both loads and packs an image.

    Raises:
        MMPolypError: If there is none. The message names ``stage``.
    """
    for transforms in iter_pipelines(loader_config):
        first_name, last_name = get_type_name(transforms[0]), get_type_name(transforms[-1])
        if first_name.startswith('Load') and last_name == 'PackDetInputs':
            # LoadFrame raises MMPolypError for an unreadable file, which can then be skipped.
            if first_name == 'LoadImageFromFile' and not transforms[0].get('to_float32'):
                transforms[0] = dict(type='LoadFrame')
            return transforms
    raise MMPolypError(
        f'the config has no {stage} pipeline that starts with a Load* transform and ends with '
        'PackDetInputs'
    )


def get_inference_pipeline(cfg: Any) -> list[dict]:
    """Return the validation or test pipeline of ``cfg``, without annotation loading."""
    loader_configs = [cfg.get('val_dataloader'), cfg.get('test_dataloader')]
    return [
        transform
        for transform in find_complete_pipeline(loader_configs, 'test')
        if not get_type_name(transform).endswith(ANNOTATION_TYPE_SUFFIXES)
    ]


def get_train_pipeline(cfg: Any, strong: bool = False) -> list[dict]:
    """Return the training pipeline of ``cfg``.

    Args:
        strong: Whether to merge or append ``STRONG_WARP`` and ``STRONG_COLOUR_JITTER``. A pipeline
            that loads masks gets only the second, because ``RandomWarp`` does not warp them.
    """
    *transforms, pack_transform = find_complete_pipeline(cfg.get('train_dataloader'), 'training')
    augmentations = [STRONG_WARP, STRONG_COLOUR_JITTER] if strong else []
    if any(transform.get('with_mask') for transform in transforms):
        augmentations = augmentations[1:]
    names = [BASE_TYPE_NAMES.get(name, name) for name in map(get_type_name, transforms)]
    for augmentation in augmentations:
        if augmentation['type'] in names:
            existing = transforms[names.index(augmentation['type'])]
            existing.update(augmentation, type=existing['type'])
        else:
            transforms.append(dict(augmentation))
    return [*transforms, pack_transform]
