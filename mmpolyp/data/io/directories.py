"""Walking a directory tree, and sorting file names in natural order."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from mmpolyp.data.io.images import IMAGE_SUFFIXES
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike


def find_files(root: PathLike, suffixes: Collection[str] | None = IMAGE_SUFFIXES) -> Iterator[str]:
    """Yield the files under ``root`` as relative POSIX paths, in a deterministic order.

    Hidden files and ``__MACOSX`` are skipped. A symbolic link to a directory outside ``root`` is
    followed, once for each target.

    Args:
        suffixes: The lower-case suffixes to accept, with the dot. None accepts every file.

    Raises:
        MMPolypError: If ``root`` is not a directory.
    """
    if not Path(root).is_dir():
        raise MMPolypError(f'{root}: no such directory')
    resolved_root = Path(root).resolve()
    visited_roots = [resolved_root]

    def should_visit(directory: Path) -> bool:
        if directory.name[0] == '.' or directory.name == '__MACOSX':
            return False
        if directory.is_symlink():
            target = directory.resolve()
            is_ancestor = resolved_root.is_relative_to(target)
            if is_ancestor or any(map(target.is_relative_to, visited_roots)):
                return False
            visited_roots.append(target)
        return True

    for directory, subdirectories, file_names in os.walk(root, followlinks=True):
        subdirectories[:] = [
            name for name in sorted(subdirectories) if should_visit(Path(directory, name))
        ]
        prefix = os.path.relpath(directory, root).replace(os.sep, '/') + '/'
        for name in sorted(file_names):
            has_suffix = suffixes is None or os.path.splitext(name)[1].lower() in suffixes
            if has_suffix and name[0] != '.':
                yield prefix.removeprefix('./') + name


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key for natural sorting, in which ``frame9`` precedes ``frame10``."""
    parts = re.split(r'(\d{1,18})', name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
