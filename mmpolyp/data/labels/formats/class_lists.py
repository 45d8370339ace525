"""Class names by index, from each export's ``data.yaml``, ``classes.txt`` or ``*.names``."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.structures.coco import normalise_class_name
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import get_relative_path

_DATASET_YAML_PATTERN = re.compile(r'(?:^|/)data(?:set)?\.ya?ml$', re.I)
_NAMES_KEY_PATTERN = re.compile(rb'\bnames\W{0,3}:')
_INDEXED_LINE_PATTERN = re.compile(r'(\d{1,6})(?:\s*[:,;=]\s*|\s+)(\S.*)')
_HEADER_PATTERN = re.compile(r'(?:(?:id|index|number|class(?:es)?|names?|labels?)[\s_,;"]*)+', re.I)
_TEXT_BASENAMES = ('classes.txt', 'class_list.txt', 'class_names.txt', '_classes.txt')


@dataclass(frozen=True, eq=False)
class ClassList:
    """The class names that ``file`` declares.

    Attributes:
        has_explicit_indices: False if the file declares only the order of the classes.
        first_ambiguous_index: The index of the first blank line that precedes a class. The indices
            from there on depend on whether that line counts.
        keypoint_column_count: The number of columns after each box in a pose dataset.
    """

    file: str
    names: dict[int, str]
    has_explicit_indices: bool = False
    first_ambiguous_index: float = inf
    keypoint_column_count: int = 0


def read_dataset_yamls(tree: FileTree) -> dict[str, dict[str, Any]]:
    """Return the content of each YAML file that describes a YOLO dataset, not a run or a tool."""
    return {
        file: _read_yaml(tree, file)
        for file in tree.get_files('.yaml') + tree.get_files('.yml')
        if file == tree.dataset_yaml
        or _DATASET_YAML_PATTERN.search(file)
        or _NAMES_KEY_PATTERN.search(tree.read_bytes(file))
    }


def index_yaml_dataset(path: Path, excluded_directory: Path | None) -> FileTree:
    """Return the tree of the dataset that the ``data.yaml`` at ``path`` describes.

    Its root is the entry ``path`` if that exists, else the file's directory, and is widened to
    contain the splits. So paths from another machine, and Roboflow's ``../train``, are harmless.
    """
    directory = path.parent.resolve()
    content = _read_yaml(FileTree(directory.as_posix()), path.name)
    base = directory / str(content.get('path', '')).replace('\\', '/')
    base = base.resolve() if base.is_dir() else directory
    entries = [content.get(key, []) for key in ('train', 'val', 'valid', 'validation', 'test')]
    names = (name for entry in entries for name in (entry if type(entry) is list else [entry]))
    locations = [Path(os.path.abspath(base / str(name).replace('\\', '/'))) for name in names]
    locations = [location for location in locations if location.exists()]
    if not all(location.is_relative_to(base) for location in locations):
        # The labels are beside the directory "images": in "images/train" or "train/images".
        parents = (re.sub(r'/images(/[^/]+)?$', '', p.as_posix()) for p in locations)
        base = Path(os.path.commonpath([*parents]))
        base = base.parent if base.is_file() else base
    file = get_relative_path(directory / path.name, base)
    return FileTree(base.as_posix(), excluded_directory, dataset_yaml=file)


def _read_yaml(tree: FileTree, file: str) -> dict[str, Any]:
    """Return the non-null entries of a top-level mapping, or ``{}`` for any other document."""
    import yaml

    try:
        # BaseLoader constructs only strings, lists and dicts.
        content = yaml.load(tree.read_bytes(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise MMPolypError(f'{tree.get_path(file)}: {" ".join(str(error).split())}') from None
    if not isinstance(content, dict):
        return {}
    return {key: value for key, value in content.items() if value not in ('', 'null', '~')}


class ClassListFinder:
    """Finds the class list for a directory of labels. Each file is parsed on first use."""

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self._cache: dict[str, ClassList] = {}

    @cached_property
    def _yamls(self) -> dict[str, dict[str, Any]]:
        yamls = read_dataset_yamls(self.tree)
        return {file: data for file, data in yamls.items() if data.keys() & {'names', 'nc'}}

    @cached_property
    def _text_files(self) -> list[str]:
        files = self.tree.find_by_basename(*_TEXT_BASENAMES)
        return files + self.tree.get_files('.names') + self.tree.get_files('.labels')

    def find(self, directory: str) -> ClassList | None:
        """Return the class list that applies to ``directory``, or None.

        Raises:
            MMPolypError: If several lists apply and disagree.
        """
        tree = self.tree
        files = tree.select_applicable(self._yamls, directory)
        files += tree.select_applicable(self._text_files, directory)
        if not files:
            return None
        prefix = max(map(tree.get_export_prefix, files), key=len)
        class_lists = [self._load(file) for file in files if tree.get_export_prefix(file) == prefix]
        first, *others = [entry for entry in class_lists if entry.names] or class_lists
        for other in others:
            if [*map(normalise_class_name, first.names.values())] != [
                *map(normalise_class_name, other.names.values())
            ]:
                raise MMPolypError(
                    f'{tree.root}: {first.file} and {other.file} list different classes; '
                    'remove one of them'
                )
        return first

    def _load(self, file: str) -> ClassList:
        if file not in self._cache:
            parse = self._parse_yaml if file in self._yamls else self._parse_text
            self._cache[file] = parse(file)
        return self._cache[file]

    def _parse_yaml(self, file: str) -> ClassList:
        content, path = self._yamls[file], self.tree.get_path(file)
        entries = content.get('names') or []
        try:
            pairs = enumerate(entries) if isinstance(entries, list) else entries.items()
            names = {int(index): name.strip() for index, name in pairs}
            class_count = int(content.get('nc', len(names)))
            keypoint_count, columns_per_keypoint = map(int, content.get('kpt_shape', (0, 0)))
        except (ValueError, TypeError, AttributeError):
            raise MMPolypError(
                f'{path}: "names" must list the classes, and "nc" and "kpt_shape" must be integers'
            ) from None
        if names and class_count != len(names):
            raise MMPolypError(
                f'{path}: nc is {class_count}, but "names" lists {len(names)} classes'
            )
        return ClassList(
            file,
            names,
            has_explicit_indices=isinstance(entries, dict),
            keypoint_column_count=keypoint_count * columns_per_keypoint,
        )

    def _parse_text(self, file: str) -> ClassList:
        lines = {
            line_number: line.strip('",; \t')
            for line_number, line in self.tree.read_lines(file)
            if line[0] != '#'
        }
        first_line = 1
        if len(lines) > 1 and _HEADER_PATTERN.fullmatch(lines.get(1, '')):  # from a spreadsheet
            del lines[1]
            first_line = 2
        matches = list(filter(None, map(_INDEXED_LINE_PATTERN.fullmatch, lines.values())))
        if matches and len({match[1] for match in matches}) == len(lines):
            names = {int(match[1]): match[2].strip('"') for match in matches}
            return ClassList(file, names, has_explicit_indices=True)
        shifted = (index for index, number in enumerate(lines) if number != index + first_line)
        names = dict(enumerate(lines.values()))
        return ClassList(file, names, first_ambiguous_index=next(shifted, inf))
