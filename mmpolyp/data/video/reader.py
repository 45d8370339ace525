"""Reading recordings: video files, and DICOM files with several frames or an embedded video."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from mmpolyp.data.io.dicom import read_dicom_header
from mmpolyp.data.io.images import NON_DICOM_IMAGE_SUFFIXES
from mmpolyp.data.video.container import MAX_SCANNED_FRAME_COUNT, ContainerReader
from mmpolyp.data.video.dicom_series import DicomSeriesReader
from mmpolyp.data.video.frame import Frame, SeekPoint
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike

VIDEO_SUFFIXES = frozenset(
    {'.mp4', '.m4v', '.mov', '.3gp', '.3g2', '.avi', '.divx', '.mkv', '.webm', '.wmv', '.asf'}
    | {'.mxf', '.flv', '.f4v', '.ogv', '.dv', '.mpg', '.mpeg', '.vob', '.ts', '.mts', '.m2ts'}
    | {'.m2t', '.m2v', '.h264', '.264', '.h265', '.265', '.hevc', '.mjpeg', '.mjpg', '.y4m'}
)


def is_video_file(path: PathLike) -> bool:
    """Return whether ``path`` is a recording, by its suffix or by its DICOM header."""
    suffix = os.path.splitext(path)[1].lower()
    is_known_suffix = suffix in VIDEO_SUFFIXES or suffix in NON_DICOM_IMAGE_SUFFIXES
    # An archive names a DICOM file by its UID, which may happen to end in .264.
    header = None if is_known_suffix and not suffix[1:].isdigit() else read_dicom_header(path)
    return header.is_recording if header else suffix in VIDEO_SUFFIXES


class Video:
    """A recording. Each iteration streams every decodable ``Frame``, from the start.

    Args:
        path: A video file or a DICOM file.
        threads: The number of decoder threads. 0 uses every core.

    Attributes:
        fps: The typical frame rate, measured from timestamps. For times, use ``Frame.time``.
        duration: The declared duration in seconds, or None.
        frame_count: The declared or estimated number of frames, or None.

    Raises:
        MMPolypError: If ``path`` does not exist, or has no readable video stream.
    """

    def __init__(self, path: PathLike, threads: int = 0) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise MMPolypError(f'{self.path}: no such file')
        header = read_dicom_header(path)
        self._reader: ContainerReader | DicomSeriesReader
        if header and header.frame_count and not header.has_embedded_video:
            self._reader = DicomSeriesReader(self.path, header)
        else:
            self._reader = ContainerReader(self.path, threads, header)
        self.fps: float = self._reader.fps
        self.duration: float | None = self._reader.duration
        self.frame_count: int | None = self._reader.frame_count

    @property
    def width(self) -> int:
        """The displayed width of a frame, in pixels."""
        return self._display_size[0]

    @property
    def height(self) -> int:
        """The displayed height of a frame, in pixels."""
        return self._display_size[1]

    @property
    def damage(self) -> str | None:
        """How the file is truncated or corrupt, or None. It is final after a full iteration."""
        diagnostic = self._reader.damage
        return f'{diagnostic.message}: {diagnostic.detail}' if diagnostic else None

    @cached_property
    def _display_size(self) -> tuple[int, int]:
        # The rotation tag is side data of the frames, so one must be decoded.
        first_frame = next(iter(Video(self.path, threads=1)))
        return first_frame.size

    def __iter__(self) -> Iterator[Frame]:
        return self._reader.iter_frames(SeekPoint())

    def iter_frames_from(self, index: int, start: SeekPoint) -> Iterator[Frame]:
        """Yield the frames from ``index`` on.

        Args:
            start: Where decoding resumes: the ``seek_point`` of that frame or of a previous one.
        """
        return (frame for frame in self._reader.iter_frames(start) if frame.index >= index)

    def list_seek_points(self) -> list[SeekPoint]:
        """Return seek points in order, without decoding. Their frame indices are estimates."""
        reader = self._reader
        return reader.list_seek_points() if isinstance(reader, ContainerReader) else [SeekPoint()]

    def sample(self, count: int = 16) -> list[Frame]:
        """Return at most ``count`` frames from throughout the recording.

        A frame that was reached by seeking in a video stream has the index -1.
        """
        frames = self._reader.sample_key_frames((index + 0.5) / count for index in range(count))
        if len(frames) > count // 4:
            return frames
        # Too few key frames: a short clip, or an unseekable one.
        stop_index = min(self.frame_count or MAX_SCANNED_FRAME_COUNT, MAX_SCANNED_FRAME_COUNT)
        return list(islice(self, 0, stop_index, -(-stop_index // count)))


def decode_frames_at(path: PathLike, indices: Iterable[int]) -> Iterator[Frame]:
    """Yield the frame at each distinct index, in ascending order, in one pass over the video.

    Raises:
        MMPolypError: If an index is out of range, after the other frames have been yielded.
    """
    remaining_indices = set(indices)
    if not remaining_indices:
        return
    for frame in Video(path):
        if frame.index in remaining_indices:
            remaining_indices.remove(frame.index)
            yield frame
            if not remaining_indices:
                return
    raise MMPolypError(
        f'{path}: has no frame {min(remaining_indices)}; the last frame index is {frame.index}'
    )


def read_frames(path: PathLike, indices: Iterable[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield ``(index, image)`` as ``decode_frames_at`` orders them. Images are uint8 BGR."""
    return ((frame.index, frame.to_bgr()) for frame in decode_frames_at(path, indices))
