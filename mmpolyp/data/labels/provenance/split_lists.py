"""Splits that a dataset declares in files: lists such as ``val.txt``, and YOLO's ``data.yaml``."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mmpolyp.data.io.images import IMAGE_SUFFIXES
from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.files.paths import get_basename, get_directory, infer_split, normalise_name
from mmpolyp.data.labels.formats.class_lists import read_dataset_yamls
from mmpolyp.data.labels.records import LabelSet
from mmpolyp.data.splits.assignment import SPLITS
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError

_SPLIT_KEYS = ('train', 'val', 'valid', 'validation', 'test')
_TEXT_BASENAMES = [f'{prefix}{key}.txt' for prefix in ('', 'autosplit_') for key in _SPLIT_KEYS]
_CSV_BASENAMES = [f'{key}.csv' for key in _SPLIT_KEYS]

MULTIPLE_SPLITS = Diagnostic(
    'multiple-splits', Severity.WARNING, 'Chose one split for images that are listed in several'
)
NOT_IN_YAML_SPLIT = Diagnostic(
    'not-in-yaml-split', Severity.ERROR, 'Skipped images that data.yaml assigns to no split'
)
UNRESOLVED_LIST_LINE = Diagnostic(
    'unresolved-list-line', Severity.WARNING, 'Found no image for these lines of a split list'
)
UNRESOLVED_YAML_PATH = Diagnostic(
    'unresolved-yaml-path', Severity.WARNING, 'Found no images at these paths in data.yaml'
)

SplitsByImage = dict[str, set[str]]


def apply_declared_splits(tree: FileTree, label_set: LabelSet) -> None:
    """Set the samples' splits from split files, and drop the samples that a ``data.yaml`` omits."""
    splits_by_image: SplitsByImage = defaultdict(set)
    for file in tree.find_by_basename(*_TEXT_BASENAMES) + tree.find_by_basename(*_CSV_BASENAMES):
        for image in _read_image_list(tree, file, label_set):
            splits_by_image[image].add(infer_split(get_basename(file)) or 'train')
    yaml_splits, omitted = _read_yaml_splits(tree, label_set)
    splits_by_image |= yaml_splits
    # If no image is in train alone, "val" repeats train only to fill a required entry.
    is_train_repeated = not any(splits == {'train'} for splits in splits_by_image.values())
    for sample in label_set.samples:
        if len(splits := splits_by_image.get(sample.image, set())) > 1:
            label_set.diagnostics.append(MULTIPLE_SPLITS.with_path(sample.image))
            if is_train_repeated and 'train' in splits:
                splits = {'train'}
            splits = splits & {infer_split(get_directory(sample.image)) or ''} or splits
        if splits:
            sample.split = max(splits, key=SPLITS.index)
    if dropped := [s.image for s in label_set.samples if s.image in omitted and not s.split]:
        label_set.diagnostics += NOT_IN_YAML_SPLIT.with_paths(dropped)
        label_set.samples = [s for s in label_set.samples if s.split or s.image not in omitted]


def _read_image_list(tree: FileTree, file: str, label_set: LabelSet) -> list[str]:
    tree.consumed_files.add(file)
    images = []
    for _, line in tree.read_lines(file):
        references = (text.strip('",; ') for text in (line, _find_image_field(line, file)))
        resolved = (tree.image_index.resolve(reference, file) for reference in references)
        if image := next(filter(None, resolved), None):
            images.append(image)
        else:
            label_set.diagnostics.append(UNRESOLVED_LIST_LINE.with_path(file, line))
    return images


def _find_image_field(line: str, file: str) -> str:
    """Return the first field with an image suffix.

    The fallback is the first field, or in a CSV file, where that may be a row index, the line.
    """
    is_csv = file.lower().endswith('.csv')
    fields = re.split(r'[\t,;]' if is_csv else r'[\s,;]', line.replace('"', ''))
    images = (field for field in fields if field.strip().lower().endswith(tuple(IMAGE_SUFFIXES)))
    return next(images, line if is_csv else fields[0])


def _read_yaml_splits(tree: FileTree, label_set: LabelSet) -> tuple[SplitsByImage, set[str]]:
    """Return the splits in the exports' YAML files, and the images that these omit.

    An image whose directory names a split does not count as omitted.
    """
    splits_by_image: SplitsByImage = defaultdict(set)
    omitted: set[str] = set()
    declaring_files: dict[str, str] = {}
    for file, content in read_dataset_yamls(tree).items():
        prefix = tree.get_export_prefix(file)
        images = [image for image in tree.get_files('image') if image.startswith(prefix)]
        declared, unresolved = _resolve_yaml_entries(tree, file, content, images, label_set)
        unassigned = [
            image
            for image in images
            if image not in declared and not infer_split(get_directory(image))
        ]
        if unresolved and unassigned:
            raise MMPolypError(
                f'{tree.get_path(file)}: found no image for "{unresolved[0]}"; correct the path'
            )
        label_set.diagnostics += UNRESOLVED_YAML_PATH.with_details(unresolved)
        for image, splits in declared.items():
            if splits_by_image.setdefault(image, splits) != splits:
                raise MMPolypError(
                    f'{tree.root}: {declaring_files[image]} and {file} assign {image} to different '
                    'splits; remove one of them'
                )
            declaring_files[image] = file
        omitted.update(unassigned if declared else ())
    return splits_by_image, omitted


def _resolve_yaml_entries(
    tree: FileTree, file: str, content: dict[str, Any], images: Sequence[str], label_set: LabelSet
) -> tuple[SplitsByImage, list[str]]:
    """Return the splits that one YAML file declares, and its entries that match no image."""
    splits_by_image: SplitsByImage = defaultdict(set)
    unresolved = []
    base_path = str(content.get('path', ''))
    for key in _SPLIT_KEYS:
        entries = content.get(key, [])
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            if entry.lower().endswith('.txt'):
                prefix = tree.get_export_prefix(file)
                text_files = [path for path in tree.get_files('.txt') if path.startswith(prefix)]
                split_images = [
                    image
                    for list_file in _match_path_suffix(base_path, entry, text_files, file)
                    for image in _read_image_list(tree, list_file, label_set)
                ]
            else:
                split_images = _match_path_suffix(base_path, entry, images, file)
            for image in split_images:
                splits_by_image[image].add(infer_split(key) or 'train')
            if not split_images:
                unresolved.append(f'{key}: {entry}')
    return splits_by_image, unresolved


def _get_components(path: str) -> list[str]:
    components = normalise_name(path).replace('\\', '/').split('/')
    return [component for component in components if component.strip('.')]


def _match_path_suffix(
    base_path: str, entry: str, files: Sequence[str], yaml_file: str
) -> list[str]:
    """Return the ``files`` at or under the longest matching suffix of ``base_path/entry``.

    That path may be from another machine. Each suffix is tried in the directory of ``yaml_file``,
    and then at any depth. A suffix must keep the entry's split word, or a missing ``test/images``
    would match ``images``.
    """
    entry_components = _get_components(entry)
    components = _get_components(base_path) + entry_components
    yaml_directory = _get_components(get_directory(yaml_file))
    keys = {file: f'/{normalise_name(file)}/' for file in files}
    split = infer_split('/'.join(entry_components[-2:]))
    suffixes = [components[i:] for i in range(len(components))] if entry_components else [[]]
    for suffix in suffixes:
        if split in (None, infer_split('/'.join(suffix))):
            prefix, infix = ('/'.join(['', *start, *suffix, '']) for start in (yaml_directory, []))
            matches = [file for file, key in keys.items() if key.startswith(prefix)]
            if matches := matches or [file for file, key in keys.items() if infix in key]:
                return matches
    return []
