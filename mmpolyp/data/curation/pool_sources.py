"""The inputs of a pool: recordings, directories of video frames, and directories of stills."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmpolyp.data.curation.source_frame import SourceFrame
from mmpolyp.data.fov.field_of_view import AnyFrame, FieldOfView, find_picture
from mmpolyp.data.fov.frame_quality import THUMBNAIL_SIZE, measure_frame_quality
from mmpolyp.data.fov.redaction import RecordingRedactor, Redactor
from mmpolyp.data.io.directories import get_natural_sort_key
from mmpolyp.data.io.images import read_image
from mmpolyp.data.sources.media_files import (
    MAX_REPORTED_FILES,
    SourceContents,
    SourceKind,
    hash_bytes_short,
    hash_file_samples,
    prefix_diagnostics,
    read_chunk,
    scan_sources,
)
from mmpolyp.data.video.frame import SeekPoint
from mmpolyp.data.video.reader import Video
from mmpolyp.structures.diagnostics import Diagnostic, Severity, format_diagnostics
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import Paths, describe_sources, to_path_list
from mmpolyp.utils.resizing import resize_image

SOURCE_IS_POOL = Diagnostic('source-is-pool', Severity.WARNING, 'The source is already a pool.')
NESTED_POOL = Diagnostic(
    'nested-pool', Severity.WARNING, 'Skipped directories that are already pools'
)
NO_MEDIA = Diagnostic('empty-source', Severity.WARNING, 'contains no recordings or images.')

_FOV_DETECTION_INTERVAL = 8  # in assessed frames, while they have the recording's usual FOV
_MAX_SEQUENCE_SAMPLES = 12
_MAX_SEQUENCE_DIFFERENCE = 15  # mean absolute difference of consecutive frames, out of 255
_MAX_REPORTED_UNREADABLE = 5
_MIN_DYED_SAMPLE_COUNT = 2  # the first sample alone may show a drape


class _CachedFovFinder:
    """Reuses a recent frame's field of view. That suits quality assessment, but not redaction."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._fov = FieldOfView((0, 0, 0, 0))
        self._call_count = 0

    def __call__(self, frame: AnyFrame) -> FieldOfView:
        if (
            self._call_count % _FOV_DETECTION_INTERVAL == 0
            or self._fov is not self._redactor.default_fov
        ):
            self._fov = self._redactor.find_fov(frame)
        self._call_count += 1
        return self._fov


@dataclass
class PoolSource:
    """A recording or an image directory, which becomes one ``video`` of a pool.

    Attributes:
        name: The name in reports and in the manifest.
        files: The images, relative to ``path``. Empty for a recording; [''] for a single still.
        directory_name: The name of the directory that ``name`` is relative to.
        damage: A description of the decoding errors in the frames read so far.
    """

    path: Path
    name: str
    files: list[str] = field(default_factory=list)
    directory_name: str = ''
    damage: str | None = None

    def estimate_byte_count(self) -> int:
        """Estimate the size of the source. Return 0 if it is inaccessible."""
        with suppress(OSError):
            if self.files:
                return len(self.files) * (self.path / self.files[0]).stat().st_size
            return self.path.stat().st_size
        return 0

    def estimate_frame_count(self) -> int:
        """Return the file count, or the frame count in the video's header, or 0 if unknown."""
        with suppress(MMPolypError):
            return len(self.files) or Video(self.path).frame_count or 0
        return 0

    def hash_path(self) -> str:
        """Hash the resolved path, which a pool must not store."""
        return hash_bytes_short(os.fsencode(self.path.resolve()))

    def hash_header(self, file_name: str) -> str:
        """Hash the first bytes of one of ``files``, or of the recording if ``file_name`` is ''."""
        return hash_bytes_short(read_chunk(self.path / file_name, 0))

    def hash_content(self) -> str:
        """Hash samples of the content. The result does not change when the source is moved."""
        if not (self.files or self.estimate_byte_count()):
            return self.hash_path()  # or all empty files and broken links would be duplicates
        return hash_file_samples([self.path / name for name in self.files] or [self.path])

    def is_dyed(self) -> bool:
        """Return whether frames from throughout the source show blue dye."""
        samples = self._sample_if_sequence() if self.files else Video(self.path).sample()
        blue_count = 0
        for sample in samples:
            fov = find_picture(sample)
            thumbnail, mask = fov.crop(sample, THUMBNAIL_SIZE), fov.get_mask(THUMBNAIL_SIZE)
            quality = measure_frame_quality(thumbnail, mask)
            blue_count += quality.is_blue and quality.is_in_body
        return blue_count >= min(_MIN_DYED_SAMPLE_COUNT, len(samples))

    def iter_frames(
        self, *, crop: bool, fps: float, thread_count: int, start_index: int, bookmark: SeekPoint
    ) -> Iterator[SourceFrame]:
        """Yield the frames from ``start_index`` on.

        Args:
            crop: Whether to crop to the field of view and redact text.
            fps: The frame rate of an image directory that is a video sequence.
            thread_count: The number of decoder threads for a recording.
            bookmark: The key frame at which decoding of a recording starts.
        """
        if self.files:
            return self._iter_images(crop, fps, start_index)
        return self._iter_video_frames(crop, thread_count, start_index, bookmark)

    def _iter_video_frames(
        self, crop: bool, thread_count: int, start_index: int, bookmark: SeekPoint
    ) -> Iterator[SourceFrame]:
        video = Video(self.path, thread_count)
        redactor = RecordingRedactor(video.sample()) if crop else Redactor(full_frame=True)
        find_fov = _CachedFovFinder(redactor)
        for frame in video.iter_frames_from(start_index, bookmark):
            image = None if frame.raw.is_corrupt else frame
            yield SourceFrame(frame.index, frame.time, image, find_fov, redactor, frame.seek_point)
            self.damage = video.damage
        self.damage = video.damage

    def _iter_images(self, crop: bool, fps: float, start_index: int) -> Iterator[SourceFrame]:
        samples = self._sample_if_sequence()
        redactor = RecordingRedactor(samples) if crop and samples else Redactor(not crop)
        unreadable = []
        for index in range(start_index, len(self.files)):
            image = self._try_read_image(index)
            time = round(index / fps, 6) if samples else math.nan
            yield SourceFrame(index, time, image, redactor.find_fov, redactor)
            if image is None:
                unreadable.append(self.files[index])
                self.damage = f'cannot read {", ".join(unreadable[:_MAX_REPORTED_UNREADABLE])}'
                if len(unreadable) > _MAX_REPORTED_UNREADABLE:
                    self.damage += f' and {len(unreadable) - _MAX_REPORTED_UNREADABLE} more'

    def _try_read_image(self, index: int) -> np.ndarray | None:
        with suppress(MMPolypError):
            return read_image(self.path / self.files[index])
        return None

    def _sample_if_sequence(self) -> list[np.ndarray]:
        """Return evenly spaced images if consecutive files are similar, or else an empty list."""
        samples, differences = [], []
        for index in range(0, len(self.files) - 1, len(self.files) // _MAX_SEQUENCE_SAMPLES + 1):
            first, second = self._try_read_image(index), self._try_read_image(index + 1)
            if first is None or second is None:
                continue
            samples.append(first)
            if not first.shape == second.shape == samples[0].shape:
                return []
            fov = find_picture(first)  # uncropped, a wide panel would make all images similar
            cells = [
                resize_image(fov.crop(image), (16, 16)).astype(int) for image in (first, second)
            ]
            differences.append(np.abs(cells[0] - cells[1]).mean())
        return samples if differences and np.median(differences) < _MAX_SEQUENCE_DIFFERENCE else []


def find_pool_sources(
    paths: Paths, ignored_paths: Collection[Path] = ()
) -> tuple[list[PoolSource], list[Diagnostic]]:
    """Return a ``PoolSource`` for each recording, image directory and single image in ``paths``.

    With several ``paths``, names start with the unique name of their path, so that none collide.
    The diagnostics list the pools and other files that were skipped, except ``ignored_paths``.

    Raises:
        MMPolypError: If a path is not a file or a directory, or if there is no source at all.
    """
    roots = to_path_list(paths)
    for root in roots:
        if not (root.is_file() or root.is_dir()):  # a pipe or a device cannot be read twice
            raise MMPolypError(f'{root}: no such file or directory')
    scanned = scan_sources(roots, ignored_paths)
    all_sources, all_diagnostics = [], []
    for root_name, contents in scanned:
        sources, diagnostics = _build_sources(contents)
        if len(scanned) > 1:
            if not (sources or diagnostics):
                diagnostics = [NO_MEDIA]
            diagnostics = prefix_diagnostics(root_name, diagnostics)
            for source in sources:
                _prefix_source_name(source, contents.path, root_name)
        all_sources += sources
        all_diagnostics += diagnostics
    if not all_sources:
        roots_name = describe_sources([contents.path for _, contents in scanned])
        causes = format_diagnostics(all_diagnostics, MAX_REPORTED_FILES)[:3]
        raise MMPolypError(' '.join([f'{roots_name}: {NO_MEDIA.message}', *causes]))
    return all_sources, all_diagnostics


def _prefix_source_name(source: PoolSource, root: Path, root_name: str) -> None:
    source.name = root_name if source.path == root else f'{root_name}/{source.name}'
    if '/' in source.name:
        source.directory_name = ''  # it is now a part of the name


def _build_sources(contents: SourceContents) -> tuple[list[PoolSource], list[Diagnostic]]:
    root = contents.path
    if contents.kind is SourceKind.POOL:
        return [], [SOURCE_IS_POOL]
    if contents.kind is not SourceKind.DIRECTORY:
        # Any file but a still is opened as a recording, and is reported if that fails.
        return [PoolSource(root, root.name, contents.stills, root.resolve().parent.name)], []

    root_name = root.resolve().name
    sources = [PoolSource(root / name, name, [], root_name) for name in contents.recordings]
    files_by_directory = defaultdict(list)
    for name in contents.stills:
        directory, _, file_name = name.rpartition('/')
        files_by_directory[directory].append(file_name)
    for directory, files in files_by_directory.items():
        name, directory_name = (directory, root_name) if directory else (root_name, '')
        files.sort(key=get_natural_sort_key)
        sources.append(PoolSource(root / directory, name, files, directory_name))
    return sources, contents.get_diagnostics() + NESTED_POOL.with_paths(contents.pools)
