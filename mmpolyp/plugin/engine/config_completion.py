"""Config completion: annotation paths, ``num_classes``, sampler, normalisation and guard hook.

The steps run in ``Runner.from_cfg``, so they also apply under upstream's ``train.py``.
"""

import copy
import os
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from mmengine.config import Config

from mmpolyp.plugin.compat.entry_points import CONFIG_STEPS
from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.plugin.compat.timm_normalisation import apply_timm_normalisation
from mmpolyp.plugin.datasets.data_checks import require_frames, require_labels
from mmpolyp.plugin.datasets.lesions import get_sorted_categories
from mmpolyp.structures.coco import load_coco
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike

SPLITS = ('train', 'val', 'test')
HOOK_CONFIG_KEYS = ('default_hooks', 'custom_hooks')
FILE_METAINFO_KEYS = (
    'ann_file',
    'image_directory',
    'cat_ids',
)  # which differ between any two LesionDatasets
# Each registered type that reads unlabelled frames, and its parameter for their source.
UNLABELLED_SOURCE_PARAMETERS = {
    'FrameDataset': 'data_root',
    'HardNegativeHook': 'clean',
    'PPGHook': 'unlabelled',
    'PublishedPPGHook': 'unlabelled',
    'TeacherLabelHook': 'unlabelled',
}


def iter_lesion_datasets(cfg: Config) -> Iterator[tuple[str, dict]]:
    """Yield the split name and the config of each ``LesionDataset``, in the order of ``SPLITS``."""
    for split in SPLITS:
        for node in iter_config_dicts(cfg.get(f'{split}_dataloader')):
            if node.get('type') == 'LesionDataset':
                yield split, node


def get_annotation_path(dataset_cfg: dict) -> str:
    """Return a dataset config's ``ann_file``, joined to its ``data_root``."""
    return os.path.join(dataset_cfg.get('data_root') or '', dataset_cfg['ann_file'])


def set_labelled_file(cfg: Config, split: str, path: PathLike) -> None:
    """Make the data loader of ``split`` read the COCO file ``path``, with the file's classes.

    A dataset of another type, as in mmdet's configs, becomes a ``LesionDataset`` with the same
    pipeline and wrappers, and its evaluator a ``LesionMetric``.
    """
    for node in list(iter_config_dicts(cfg.get(f'{split}_dataloader'))):
        if not {'type', 'ann_file'} <= node.keys():
            continue
        if node['type'] != 'LesionDataset':
            for key in node.keys() - {'pipeline', 'test_mode'}:
                del node[key]
            if cfg.get(f'{split}_evaluator'):
                cfg[f'{split}_evaluator'] = dict(type='LesionMetric')
        node.update(type='LesionDataset', ann_file=str(path))


def expand_labelled_option(cfg: Config) -> None:
    """Replace ``labelled=DIR`` with ``ann_file=DIR/SPLIT.json`` in each dataset."""
    if directory := cfg.get('labelled'):
        if os.path.isfile(str(directory)):
            raise MMPolypError(
                f'labelled={directory} is a file; pass the directory that contains train.json, '
                'val.json and test.json'
            )
        for split in SPLITS:
            set_labelled_file(cfg, split, os.path.join(str(directory), f'{split}.json'))
        cfg.labelled = None  # so that ann_file can be overridden in the dumped config


def set_num_classes(cfg: Config, class_count: int) -> None:
    """Set ``num_classes`` of every head in ``cfg.model``, except the class-agnostic RPN heads."""
    for node in iter_config_dicts(cfg.model):
        if 'num_classes' in node and not str(node.get('type')).endswith('RPNHead'):
            node['num_classes'] = class_count


def read_classes(dataset_cfg: dict) -> list[str]:
    """Return a ``LesionDataset``'s classes in label order: its ``metainfo``'s, else its file's."""
    if classes := (dataset_cfg.get('metainfo') or {}).get('classes'):
        return [classes] if isinstance(classes, str) else list(classes)
    path = get_annotation_path(dataset_cfg)
    require_labels(path)
    return [category['name'] for category in get_sorted_categories(load_coco(path), path)]


def infer_num_classes(cfg: Config) -> None:
    """Set ``num_classes`` from the first split with a ``LesionDataset``, usually the training set.

    Raises:
        MMPolypError: If that split has several, whose classes differ in names or order.
    """
    for _, entries in groupby(iter_lesion_datasets(cfg), itemgetter(0)):
        first_cfg, *other_cfgs = (dataset_cfg for _, dataset_cfg in entries)
        classes = read_classes(first_cfg)
        for dataset_cfg in other_cfgs:
            if (other_classes := read_classes(dataset_cfg)) != classes:
                raise MMPolypError(
                    f'{get_annotation_path(dataset_cfg)} has the classes {other_classes}, but '
                    f'{get_annotation_path(first_cfg)} has {classes}; give both datasets the same '
                    'metainfo.classes, or merge the files with mmpolyp import'
                )
        set_num_classes(cfg, len(classes))
        return


def ignore_file_metainfo(cfg: Config) -> None:
    """Add ``FILE_METAINFO_KEYS`` to the ``ignore_keys`` of each ``ConcatDataset`` for training.

    If its datasets differ in a key, mmengine's raises, and mmdet's makes ``metainfo`` a list.
    """
    for node in iter_config_dicts(cfg.get('train_dataloader')):
        if str(node.get('type')).endswith('ConcatDataset'):
            keys = node.get('ignore_keys') or []
            keys = [keys] if isinstance(keys, str) else keys
            node['ignore_keys'] = sorted({*keys, *FILE_METAINFO_KEYS})


def select_weighted_sampler(cfg: Config) -> None:
    """Replace ``DefaultSampler`` with ``VideoBalancedSampler`` if there are ``extra_sources``.

    Raises:
        MMPolypError: If another sampler or a dataset wrapper would ignore their ``ratio``.
    """
    for split, dataset_cfg in iter_lesion_datasets(cfg):
        if split != 'train' or not dataset_cfg.get('extra_sources'):
            continue
        loader = cfg.train_dataloader
        sampler_type = str(loader.sampler.get('type')).rpartition('.')[2]
        is_wrapped = loader.dataset.get('type') != 'LesionDataset'
        if is_wrapped or sampler_type not in ('DefaultSampler', 'VideoBalancedSampler'):
            raise MMPolypError(
                'extra_sources needs VideoBalancedSampler on an unwrapped LesionDataset to apply '
                f'its ratio, but train_dataloader has {sampler_type} on {loader.dataset.type}'
            )
        loader.sampler.type = 'VideoBalancedSampler'


def require_training_data(cfg: Config) -> None:
    """Raise ``MMPolypError`` if a file or directory that training reads does not exist.

    Call it before building the Runner, which would first print the config and load the weights.
    """
    cfg = copy.deepcopy(cfg)
    expand_labelled_option(cfg)
    for split, dataset_cfg in iter_lesion_datasets(cfg):
        if split != 'test':
            require_labels(get_annotation_path(dataset_cfg))
    for node in iter_config_dicts(
        [cfg.get(key) for key in ('train_dataloader', *HOOK_CONFIG_KEYS)]
    ):
        if parameter := UNLABELLED_SOURCE_PARAMETERS.get(str(node.get('type'))):
            if node.get(parameter) is None:
                raise MMPolypError(
                    f'{node["type"]} needs {parameter}: a pool, an image directory or a COCO file'
                )
            require_frames(str(node[parameter]))
            if node.get('withheld'):
                require_labels(node['withheld'])
        elif node.get('type') == 'ProbeHook' and 'labelled' in node:
            require_labels(node['labelled'])


def add_guard_hook(cfg: Config) -> None:
    """Add ``GuardHook`` to ``default_hooks`` if the model has a backbone."""
    if isinstance(cfg.get('model'), dict) and 'backbone' in cfg.model:
        cfg.default_hooks = {'guard': dict(type='GuardHook'), **(cfg.get('default_hooks') or {})}


CONFIG_STEPS.extend(
    [
        expand_labelled_option,
        infer_num_classes,
        ignore_file_metainfo,
        select_weighted_sampler,
        apply_timm_normalisation,
        add_guard_hook,
    ]
)
