"""Extracting the zip archives that annotation tools export, with zip bomb and path checks."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath

from mmpolyp.data.labels.formats.embedded_images import extract_embedded_images, has_embedded_images
from mmpolyp.utils.errors import MMPolypError, summarise_exception
from mmpolyp.utils.progress import track_progress

MAX_FILE_COUNT = 1_000_000
MAX_NESTING_DEPTH = 1  # levels of archives within the outermost one
# An archive may expand to MAX_COMPRESSION_RATIO times its size, or to MIN_SIZE_LIMIT_BYTES if that
# is more.
MAX_COMPRESSION_RATIO = 100
MIN_SIZE_LIMIT_BYTES = 2**30
_UTF8_FILENAME_FLAG = 0x800


def is_archive(path: Path) -> bool:
    """Return whether ``path`` is a zip file, or Label Studio tasks with embedded images."""
    return path.is_file() and (path.suffix.lower() == '.zip' or has_embedded_images(path))


def extract_archive(archive: Path, extraction_directory: Path) -> Path:
    """Extract ``archive`` atomically, and return its directory under ``extraction_directory``.

    The directory is named by a checksum of the content, so an archive is extracted only once.
    Nothing is written outside ``extraction_directory``.
    """
    directory = extraction_directory / f'{_compute_checksum(archive):08x}' / archive.stem
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix='.', dir=directory.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, 'files')
            if has_embedded_images(archive):
                extract_embedded_images(archive, staging_directory)
            else:
                _ZipExtractor(archive).extract(archive, staging_directory, depth=0)
            staging_directory.rename(directory)
    return directory


def _compute_checksum(archive: Path) -> int:
    if has_embedded_images(archive):
        return zlib.crc32(archive.read_bytes())
    with _open_zip(archive) as zip_file:
        entries = [(entry.filename, entry.CRC, entry.file_size) for entry in zip_file.infolist()]
    return zlib.crc32(repr(entries).encode(errors='replace'))


@contextmanager
def _open_zip(archive: Path, reported_path: Path | None = None) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(archive) as zip_file:
            yield zip_file
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        cause = (
            'it is password-protected' if 'password' in str(error) else summarise_exception(error)
        )
        raise MMPolypError(f'{reported_path or archive}: cannot extract it: {cause}') from None


class _ZipExtractor:
    """Extracts ``root_archive`` and the archives within it, which share one set of limits."""

    def __init__(self, root_archive: Path) -> None:
        self.root_archive = root_archive
        archive_bytes = root_archive.stat().st_size
        self.remaining_bytes = max(MIN_SIZE_LIMIT_BYTES, MAX_COMPRESSION_RATIO * archive_bytes)
        self.remaining_files = MAX_FILE_COUNT

    def extract(self, archive: Path, directory: Path, depth: int) -> None:
        """Extract ``archive``, which is nested ``depth`` levels deep, into ``directory``."""
        directory.mkdir(parents=True, exist_ok=True)
        with _open_zip(archive, self.root_archive) as zip_file:
            entries = {
                self._get_target_path(entry, directory): entry
                for entry in zip_file.infolist()
                if _is_data_file(entry)
            }
            self._reserve_space(list(entries.values()), directory)
            for target_path, entry in track_progress(entries.items(), f'Extracting {archive.name}'):
                target_path.parent.mkdir(parents=True, exist_ok=True)
                with zip_file.open(entry) as source, target_path.open('xb') as target:
                    shutil.copyfileobj(source, target)
        for nested in (path for path in entries if path.suffix.lower() == '.zip'):
            if depth == MAX_NESTING_DEPTH:
                raise self._make_error(f'{nested.name} is nested too deeply; extract it first')
            self.extract(nested, nested.with_suffix(''), depth + 1)
            nested.unlink()

    def _reserve_space(self, entries: list[zipfile.ZipInfo], directory: Path) -> None:
        total_bytes = sum(entry.file_size for entry in entries)  # zipfile never reads more
        self.remaining_bytes -= total_bytes
        self.remaining_files -= len(entries)
        if self.remaining_bytes < 0 or self.remaining_files < 0:
            raise self._make_error(
                f'it expands to over {MAX_COMPRESSION_RATIO} times its size, or to over '
                f'{MAX_FILE_COUNT:,} files; if you trust it, extract it yourself'
            )
        if total_bytes > shutil.disk_usage(directory).free:
            raise self._make_error(f'not enough disk space to extract {total_bytes / 1e6:,.0f} MB')

    def _get_target_path(self, entry: zipfile.ZipInfo, directory: Path) -> Path:
        name = entry.filename
        if not entry.flag_bits & _UTF8_FILENAME_FLAG:
            with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag
                name = name.encode('cp437').decode()
        path = PureWindowsPath(name)  # parses both separators, and drive letters
        if path.anchor or '..' in path.parts:
            raise self._make_error(f'the entry {name!r:.80} is outside the output directory')
        return directory.joinpath(*path.parts)

    def _make_error(self, cause: str) -> MMPolypError:
        return MMPolypError(f'{self.root_archive}: {cause}')


def _is_data_file(entry: zipfile.ZipInfo) -> bool:
    return not entry.filename.endswith(('/', '\\')) and '__MACOSX' not in entry.filename


@contextmanager
def prune_extracted_archives(extraction_directory: Path) -> Iterator[set[str]]:
    """Remove extracted archives on exit: the new ones after an error, else the unused ones.

    Yields:
        A set to which the caller adds the paths of the files that it still uses.
    """
    retained, used_paths = set(extraction_directory.glob('*')), set[str]()
    try:
        yield used_paths
        retained = {
            directory
            for directory in extraction_directory.glob('*')
            if any(path.startswith(directory.as_posix()) for path in used_paths)
        }
    finally:
        for directory in set(extraction_directory.glob('*')) - retained:
            shutil.rmtree(directory)
        with suppress(OSError):
            extraction_directory.rmdir()
