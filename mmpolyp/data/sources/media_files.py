"""Source scanning: which stills, recordings and pools a path consists of, and their hashes.

A source is a path that the user passes: an image, a recording, a COCO file, a pool or a directory.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from pathlib import Path, PurePosixPath

from mmpolyp.data.io.dicom import read_dicom_header
from mmpolyp.data.io.directories import find_files
from mmpolyp.data.io.images import IMAGE_SUFFIXES, NON_DICOM_IMAGE_SUFFIXES
from mmpolyp.data.pool.index import is_pool
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import get_unique_names
from mmpolyp.utils.hashing import hash_bytes

# Outputs of ``mmpolyp detect``. Its videos have boxes drawn on them, and must not be read as input.
DETECTIONS_FILE_NAME = 'detections.json'
DRAWN_DIRECTORY_NAME = 'drawn'
IN_PROGRESS_DIRECTORY_NAME = 'detect-in-progress'

MAX_REPORTED_FILES = 10  # of each kind of diagnostic
DETECT_OUTPUT_SKIPPED = Diagnostic(
    'detect-output', Severity.WARNING, 'Skipped directories that were written by detect'
)
_CHUNK_BYTES = 1 << 20


class SourceKind(Enum):
    """The type of a source. A pool is not counted as a ``DIRECTORY``."""

    STILL = auto()
    RECORDING = auto()
    COCO_FILE = auto()
    POOL = auto()
    DIRECTORY = auto()


@dataclass
class SourceContents:
    """The files of one source, without hidden files.

    The lists have POSIX paths relative to ``path``. A source that is itself a still, a recording or
    a pool has the single entry ''. A COCO file is not opened, and has no entries.

    Attributes:
        pools: Pool directories, whose files are in no other list.
        detect_outputs: Directories that ``mmpolyp detect`` wrote, whose files are skipped.
    """

    path: Path
    kind: SourceKind
    stills: list[str] = field(default_factory=list)
    recordings: list[str] = field(default_factory=list)
    pools: list[str] = field(default_factory=list)
    detect_outputs: list[str] = field(default_factory=list)
    unsupported_files: list[str] = field(default_factory=list)

    def get_diagnostics(self) -> list[Diagnostic]:
        """Return a diagnostic for each entry of a directory that is skipped."""
        if self.kind is not SourceKind.DIRECTORY:
            return []
        diagnostics = DETECT_OUTPUT_SKIPPED.with_paths(self.detect_outputs)
        for name in self.unsupported_files:
            suffix = PurePosixPath(name).suffix.lower()
            file_type = suffix if suffix[1:2].isalpha() else 'other'
            message = f'Skipped {file_type} files, which are in no supported image or video format'
            diagnostics.append(Diagnostic('unsupported-file', Severity.WARNING, message, name))
        return diagnostics


def scan_sources(
    paths: Sequence[Path], ignored_paths: Collection[Path] = ()
) -> list[tuple[str, SourceContents]]:
    """Scan each distinct source once, and return pairs (unique name, contents) in input order.

    Raises:
        MMPolypError: If ``paths`` is empty, or one of them does not exist.
    """
    if not paths:
        raise MMPolypError('the list of sources is empty')
    distinct: dict[Path, Path] = {}
    for path in paths:
        _require_source(path)  # before any slow scan
        distinct.setdefault(path.resolve(), path)
    paths = list(distinct.values())
    contents = (scan_source(path, ignored_paths) for path in paths)
    return list(zip(get_unique_names(paths), contents, strict=True))


def scan_source(path: Path, ignored_paths: Collection[Path] = ()) -> SourceContents:
    """Classify one source, and list its files. A file of unknown type is assumed to be a recording.

    Args:
        ignored_paths: Files and subdirectories to exclude from a directory.

    Raises:
        MMPolypError: If ``path`` does not exist.
    """
    _require_source(path)
    if is_pool(path):
        return SourceContents(path, SourceKind.POOL, pools=[''])
    if path.is_dir():
        return _scan_directory(path, ignored_paths)
    if path.suffix.lower() == '.json':
        return SourceContents(path, SourceKind.COCO_FILE)
    if _is_still_file(path):
        return SourceContents(path, SourceKind.STILL, stills=[''])
    return SourceContents(path, SourceKind.RECORDING, recordings=[''])


def _require_source(path: Path) -> None:
    if not path.exists():
        raise MMPolypError(f'{path}: no such file or directory')


def _scan_directory(root: Path, ignored_paths: Collection[Path]) -> SourceContents:
    resolved_root = root.resolve()
    ignored_names = {
        path.resolve().relative_to(resolved_root).as_posix()
        for path in ignored_paths
        if path.resolve().is_relative_to(resolved_root)
    }
    contents = SourceContents(root, SourceKind.DIRECTORY)

    @cache
    def should_skip(directory: str) -> bool:
        """Return whether to skip a subdirectory's files. Records each pool and detect output."""
        if not directory:
            return False
        if directory in ignored_names or should_skip(directory.rpartition('/')[0]):
            return True
        if is_pool(root / directory):
            contents.pools.append(directory)
        elif _is_detect_output(root / directory):
            contents.detect_outputs.append(directory)
        else:
            return False
        return True

    for name in find_files(root, None):
        if name in ignored_names or should_skip(name.rpartition('/')[0]):
            continue
        path = os.path.join(root, name)
        if is_video_file(path):
            contents.recordings.append(name)
        elif _is_still_file(path):
            contents.stills.append(name)
        else:
            contents.unsupported_files.append(name)
    return contents


def _is_detect_output(directory: Path) -> bool:
    is_finished = (
        directory.name == DRAWN_DIRECTORY_NAME
        and directory.with_name(DETECTIONS_FILE_NAME).is_file()
    )
    return is_finished or directory.name == IN_PROGRESS_DIRECTORY_NAME


def _is_still_file(path: str | Path) -> bool:
    """Return whether a file is a single image: by its suffix, or for DICOM by its header."""
    suffix = os.path.splitext(path)[1].lower()
    header = None if suffix in NON_DICOM_IMAGE_SUFFIXES else read_dicom_header(path)
    if header is None:
        return suffix in IMAGE_SUFFIXES
    return header.frame_count == 1 and not header.is_recording


def prefix_diagnostics(source_name: str, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Prefix each message with ``source_name``, for a command that was given several sources."""
    return [item._replace(message=f'{source_name}: {item.message}') for item in diagnostics]


def hash_file_samples(paths: Sequence[Path]) -> str:
    """Hash the sizes of ``paths`` and three chunks of their content, regardless of location."""
    sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
    chunks = [
        read_chunk(paths[round(fraction * (len(paths) - 1))], fraction) for fraction in (0, 0.5, 1)
    ]
    return hash_bytes_short(b''.join([repr(sizes).encode(), *chunks]))


def read_chunk(path: Path, fraction: float) -> bytes:
    """Read 1 MiB at ``fraction`` of a file (0: start, 1: end). Return b'' if it is unreadable."""
    with suppress(OSError), path.open('rb') as file:
        file.seek(max(0, int(fraction * (path.stat().st_size - _CHUNK_BYTES))))
        return file.read(_CHUNK_BYTES)
    return b''


def hash_bytes_short(data: bytes) -> str:
    """Hash ``data`` to the 24 hexadecimal digits by which pools and detect identify inputs."""
    return hash_bytes(data, 24)
