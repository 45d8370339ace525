"""Path handling, atomic writes, JSON files, and locking of output directories."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmpolyp.utils.errors import MMPolypError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]  # one source, or several


def to_path_list(paths: Paths | None) -> list[Path]:
    """Return one path, several paths or None as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths or ()))


def describe_sources(sources: Sequence[PathLike]) -> str:
    """Name the first source and count the others, for use in a message."""
    return f'{sources[0]} and {len(sources) - 1:,} more' if sources[1:] else str(sources[0])


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary sibling of ``path``, which replaces ``path`` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix is kept because OpenCV, PyAV and matplotlib choose the format by it.
    temporary_path = path.with_name(f'.{path.stem}.{os.getpid()}.partial{path.suffix}')
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_json(path: PathLike) -> Any:
    """Parse a JSON file. Raise ``MMPolypError`` if it is unreadable or malformed."""
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise MMPolypError(f'{path}: {error.strerror}') from None
    except (ValueError, RecursionError) as error:
        raise MMPolypError(f'{path}: not valid JSON: {error}') from None


def write_json(path: PathLike, content: Any, indent: int | None = None) -> None:
    """Write JSON atomically. Raise ``ValueError`` if ``content`` has a NaN."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            json.dumps(content, indent=indent, allow_nan=False), encoding='utf-8'
        )


def get_relative_path(path: PathLike, directory: PathLike) -> str:
    """Return ``path`` relative to ``directory``, with forward slashes, for storing in a file there.

    A path on another Windows drive has no relative form, and is returned as an absolute path.
    """
    try:
        name = os.path.relpath(path, directory)
    except ValueError:
        name = os.path.abspath(path)
    return name.replace(os.sep, '/')


def get_unique_names(paths: Sequence[PathLike]) -> list[str]:
    """Return the shortest trailing part of each path that distinguishes it from the other paths.

    Equal paths get equal names. The time is linear in the number of paths.
    """
    all_parts = [Path(os.path.abspath(path)).parts for path in paths]
    unnamed = set(all_parts)
    names = {}
    depth = 0
    while unnamed:
        depth += 1
        counts = Counter(parts[-depth:] for parts in unnamed)
        unique = {parts for parts in unnamed if counts[parts[-depth:]] == 1}
        names.update({parts: Path(*parts[-depth:]).as_posix() for parts in unique})
        unnamed -= unique
    return [names[parts] for parts in all_parts]


def check_overwrite(path: PathLike, overwrite: bool) -> None:
    """Raise ``MMPolypError`` if ``path`` exists and ``overwrite`` is false."""
    if not overwrite and Path(path).exists():
        raise MMPolypError(f'{path} exists; choose another path, or pass --overwrite')


@contextmanager
def lock_output_directory(
    path: PathLike, command: str, results: Sequence[str] = (), overwrite: bool = False
) -> Iterator[Path]:
    """Create the output directory ``path``, and lock it for one run of ``command``.

    Args:
        results: The names of the files and directories that the command writes.

    Raises:
        MMPolypError: If another run holds the lock, or if a result exists and ``overwrite`` is
            false. Results of an interrupted run are allowed, so that a rerun can complete them.
    """
    from filelock import FileLock, Timeout

    directory = Path(path)
    if directory.is_file():
        raise MMPolypError(f'{directory} is a file; the output must be a directory')
    directory.mkdir(parents=True, exist_ok=True)
    unfinished_marker = directory / f'.{command}.unfinished'
    lock = FileLock(directory / f'.{command}.lock', timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise MMPolypError(f'{directory} is in use by another run of {command}') from None

    def list_existing_results() -> list[Path]:
        return [directory / name for name in results if (directory / name).exists()]

    try:
        if not list_existing_results():
            unfinished_marker.touch()
        elif not unfinished_marker.exists():
            check_overwrite(list_existing_results()[0], overwrite)
        yield directory
        unfinished_marker.unlink(missing_ok=True)
    finally:
        if not list_existing_results():
            unfinished_marker.unlink(missing_ok=True)
        lock.release()
