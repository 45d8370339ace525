"""Reading inference sources as clips: one clip per video or camera, and one for the stills."""

import os
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path

from mmpolyp.data.fov.field_of_view import AnyFrame
from mmpolyp.data.io.images import read_image
from mmpolyp.data.sources.listing import CocoEntry, InputListing, list_detection_inputs
from mmpolyp.data.sources.media_files import hash_file_samples
from mmpolyp.data.video.frame import DEFAULT_FPS, Frame
from mmpolyp.data.video.reader import Video
from mmpolyp.inference.inputs.camera import Camera
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, Paths, describe_sources, get_relative_path
from mmpolyp.utils.hashing import hash_text

UNREADABLE_FILE = Diagnostic('unreadable-file', Severity.ERROR, 'skipped an unreadable file')


@dataclass(frozen=True)
class InputFrame:
    """One image or video frame to run the detector on."""

    entry: CocoEntry  # the COCO image record, which has an id only if the source gave one
    image: AnyFrame
    time: float = 0.0  # in seconds
    path: Path | None = None  # of the image or video file


@dataclass(frozen=True)
class Clip:
    """The frames of one video, or a set of unrelated stills.

    Attributes:
        video_entry: The COCO video record, or None for stills.
        video_file: The reader of the file, if the frames are decoded from a video file.
        is_from_coco: Whether a COCO file lists the frames.
        digest: Identifies the content and the file names. A camera's is random, so that it is
            never resumed.
    """

    video_entry: CocoEntry | None
    frames: Iterator[InputFrame]
    frame_count: int | None = None
    video_file: Video | None = None
    is_live: bool = False
    is_from_coco: bool = False
    digest: str = field(default_factory=lambda: os.urandom(12).hex())


class ClipReader:
    """Reads images, videos, directories, pools and COCO files, or one camera, as clips.

    Args:
        source: One or more paths, or a camera's index or device path.
        base_directory: File names in COCO records are relative to this directory.
        stop_event: Ends the clip of a camera.

    Attributes:
        files: The files that ``read_clips`` listed.
        warnings: Diagnostics for inputs that were excluded, or read only in part.
        read_errors: Diagnostics for files that were skipped as unreadable. Each ``detail`` is the
            error message, which names the file.
    """

    def __init__(
        self, source: Paths | int, base_directory: Path, stop_event: threading.Event | None = None
    ) -> None:
        self._sources: list = (
            [source] if isinstance(source, int | str | os.PathLike) else list(source)
        )
        self._stop_event = stop_event
        self._get_relative_directory = cache(
            lambda directory: get_relative_path(directory.resolve(), base_directory.resolve())
        )
        self.paths = [Path(str(item)) for item in self._sources]
        self.files: set[Path] = set()
        self.warnings: list[Diagnostic] = []
        self.read_errors: list[Diagnostic] = []

    @property
    def name(self) -> str:
        """The name of the sources in messages."""
        return describe_sources(self.paths)

    def read_clips(self, ignored_paths: Collection[Path] = ()) -> Iterable[Clip]:
        """List the files eagerly, and return clips that read them lazily.

        ``ignored_paths`` are excluded when a directory is listed.
        """
        if camera := next(map(str, filter(is_camera, self._sources)), None):
            if len(self.paths) > 1:
                raise MMPolypError(f'{camera}: is a camera, which must be the only source')
            return [self._open_camera(int(camera) if camera.isdecimal() else camera)]
        listing = list_detection_inputs(self.paths, ignored_paths)
        self.files |= listing.files
        for message in listing.notes:
            self.add_warning('excluded-input', message)
        return self._iter_clips(listing)

    def add_warning(self, code: str, message: str, path: PathLike = '') -> None:
        """Append a diagnostic to ``warnings``."""
        self.warnings.append(Diagnostic(code, Severity.WARNING, message, str(path)))

    def add_read_error(self, cause: str) -> None:
        """Append a diagnostic to ``read_errors``."""
        self.read_errors += UNREADABLE_FILE.with_details([cause])

    def format_warnings(self) -> list[str]:
        """Return one line for each of ``warnings`` and then ``read_errors``."""
        return list(map(format_warning, self.warnings + self.read_errors))

    def check_readable(self, frame_count: int) -> None:
        """Raise an error if no frame was read, or if more than half of the files are unreadable."""
        error_count = len(self.read_errors)
        if error_count and not frame_count or 2 * error_count > len(self.files):
            others = f' (and {error_count - 1:,} more unreadable files)' if error_count > 1 else ''
            raise MMPolypError(self.read_errors[0].detail + others)
        if not frame_count:
            causes = ''.join(f'. {line}'.rstrip('.') for line in self.format_warnings()[:3])
            raise MMPolypError(f'{self.name}: contains no images or video frames{causes}')

    def _iter_clips(self, listing: InputListing) -> Iterator[Clip]:
        for series in listing.series:
            video_entry, files = series.video, series.files
            frames = self._read_images(files, (video_entry or {}).get('fps', DEFAULT_FPS))
            digest = self._hash_clip(
                [path for path, _ in files], video_entry, [entry for _, entry in files]
            )
            yield Clip(
                video_entry,
                frames,
                len(files),
                digest=digest,
                is_from_coco=series.is_from_coco_file,
            )
        for path, video_entry, listed_frames in listing.recordings:
            try:
                video = Video(path)
                decoder = iter(video)
                decoded_frames = chain([next(decoder)], decoder)  # fails now if it is unreadable
            except MMPolypError as error:
                self.add_read_error(str(error))
                continue
            yield Clip(
                video_entry | {'fps': video.fps},
                self._select_video_frames(video, decoded_frames, listed_frames),
                frame_count=len(listed_frames) if listed_frames else video.frame_count,
                video_file=video,
                is_from_coco=listed_frames is not None,
                digest=self._hash_clip([path], video_entry, listed_frames),
            )

    def _hash_clip(self, paths: list[Path], *entries: object) -> str:
        names = list(map(self._get_relative_name, paths))
        # The content digest only samples the files, and an edited raw image keeps its size.
        modification_times = [path.stat().st_mtime_ns for path in paths if path.exists()]
        return hash_text(ascii((hash_file_samples(paths), modification_times, names, entries)), 24)

    def _get_relative_name(self, path: Path) -> str:
        return Path(self._get_relative_directory(path.parent), path.name).as_posix()

    def _read_images(self, files: list[tuple[Path, CocoEntry]], fps: float) -> Iterator[InputFrame]:
        for path, entry in files:
            try:
                image = read_image(path)
            except MMPolypError as error:
                self.add_read_error(str(error))
                continue
            entry = entry | {'file_name': self._get_relative_name(path)}
            time = entry.get('time', entry.get('frame_id', 0) / fps)
            yield InputFrame(entry, image, time, path)

    def _select_video_frames(
        self, video: Video, frames: Iterator[Frame], pending_entries: dict[int, CocoEntry] | None
    ) -> Iterator[InputFrame]:
        """Yield the frames whose index is in ``pending_entries``, or all frames if it is None."""
        name = self._get_relative_name(video.path)
        for frame in frames:
            entry = {} if pending_entries is None else pending_entries.pop(frame.index, None)
            if entry is not None:
                entry |= {'file_name': name, 'frame_id': frame.index, 'time': frame.time}
                frame = frame.match_labelled_size(entry.get('width'), entry.get('height'))
                yield InputFrame(entry, frame, frame.time, video.path)
            if pending_entries == {}:
                break
        if video.damage:
            self.add_warning('corrupt-video', video.damage, video.path)
        if pending_entries:
            message = f'ends before frame {min(pending_entries)}, which the COCO file lists'
            self.add_warning('missing-frame', message, video.path)

    def _open_camera(self, device: int | str) -> Clip:
        camera, name = Camera(device, self._stop_event), f'camera {device}'

        def read_frames() -> Iterator[InputFrame]:
            index, processed_count = -1, 0
            for index, time, image in camera:
                processed_count += 1
                entry = {'file_name': name, 'frame_id': index, 'time': time}
                yield InputFrame(entry, image, time)
            if dropped_count := index + 1 - processed_count:
                message = f'dropped {dropped_count:,} stale frames to run in real time'
                self.add_warning('dropped-frames', message, name)
            if camera.interruption_count:
                message = f'the signal was interrupted {camera.interruption_count:,} time(s)'
                self.add_warning('signal-interrupted', message, name)
            if camera.has_timed_out:
                self.add_warning('signal-timeout', 'stopped sending frames', name)

        return Clip({'name': name, 'fps': camera.fps}, read_frames(), is_live=True)


def format_warning(diagnostic: Diagnostic) -> str:
    """Return the line for one diagnostic. They are not grouped: detections.json lists each."""
    return ': '.join(filter(None, (diagnostic.path, diagnostic.message, diagnostic.detail)))


def is_camera(source: PathLike | int) -> bool:
    """Return whether ``source`` is a Video4Linux device, or an index that names no file."""
    text = str(source)
    is_index = isinstance(source, int) or (text.isdecimal() and not os.path.exists(text))
    return is_index or bool(re.fullmatch(r'/dev/(video\d+|v4l/.+)', text))
