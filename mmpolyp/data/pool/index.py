"""The directory layout of a pool of unlabelled frames, and its frame index.

pool.json                      the format version, the settings, and a summary of each source
index.npy                      one row (video, frame, time) for each frame
frames/<video>/<frame>.jpg     both are integers, so that no file name contains a patient's name
records/<video>.prints         the fingerprint (64 int8) of every frame read, kept or dropped
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmpolyp.utils.errors import MMPolypError, check_version
from mmpolyp.utils.files import PathLike, read_json, write_atomically, write_json

FORMAT_VERSION = 1
INDEX_DTYPE = np.dtype([('video', '<i4'), ('frame', '<i4'), ('time', '<f8')])


def is_pool(directory: PathLike) -> bool:
    """Return whether ``directory`` was written by ``mmpolyp frames``."""
    return (Path(directory) / 'pool.json').is_file()


def format_frame_path(video_id: int, frame_index: int) -> str:
    """Return the path of a frame's JPEG file, relative to the pool."""
    return f'frames/{video_id:05d}/{frame_index:07d}.jpg'


def format_fingerprints_path(video_id: int) -> str:
    """Return the path of a recording's fingerprint file, relative to the pool."""
    return f'records/{video_id:05d}.prints'


def read_summary(pool_directory: PathLike) -> dict[str, Any]:
    """Read ``pool.json``, and check its format version."""
    path = Path(pool_directory) / 'pool.json'
    summary = read_json(path)
    version = summary.get('version') if isinstance(summary, dict) else None
    check_version(version, FORMAT_VERSION, path)
    return summary


def write_pool_index(pool_directory: PathLike, rows: Iterable[Any], **summary: Any) -> None:
    """Write ``rows`` to ``index.npy``, and ``summary`` to ``pool.json``.

    Args:
        rows: Sorted tuples (video id, frame index, seconds). The time of a still is NaN.
    """
    with write_atomically(Path(pool_directory) / 'index.npy') as temporary_path:
        np.save(temporary_path, np.fromiter(rows, INDEX_DTYPE))
    write_json(Path(pool_directory) / 'pool.json', {'version': FORMAT_VERSION, **summary}, indent=1)


@dataclass(frozen=True, eq=False)
class Pool:
    """The frame index of a pool. It has only arrays, so forked dataloader workers share its memory.

    The frames of a source are contiguous and in time order.

    Attributes:
        folder: The pool directory.
        video: (N,) id of each frame's source.
        frame: (N,) index of each frame within its source.
        time: (N,) seconds since the start of the source. It is NaN for an unrelated still, which
            therefore has no temporal neighbour.
        starts: Offsets: the k-th non-empty source has the frames ``starts[k]:starts[k + 1]``.
    """

    folder: Path
    video: np.ndarray
    frame: np.ndarray
    time: np.ndarray
    starts: np.ndarray

    @classmethod
    def open(cls, folder: PathLike) -> 'Pool':
        """Read the index of the pool in ``folder``.

        Raises:
            MMPolypError: If ``folder`` is not a pool, or is damaged or of a newer format.
        """
        if not is_pool(folder):
            raise MMPolypError(f'{folder}: not a pool; create one with `mmpolyp frames`')
        read_summary(folder)
        path = Path(folder) / 'index.npy'
        try:
            rows = np.load(path)
            video, frame, time = (rows[name].copy() for name in ('video', 'frame', 'time'))
        except (OSError, ValueError, EOFError, IndexError):
            raise MMPolypError(f'{path}: damaged; run `mmpolyp frames` to rebuild it') from None
        starts = np.flatnonzero(np.diff(video, prepend=-1, append=-1))
        return cls(Path(folder), video, frame, time, starts if len(video) else np.zeros(1, int))

    def __len__(self) -> int:
        return len(self.video)

    def path(self, index: int) -> Path:
        """Return the path of the JPEG file of frame ``index``."""
        return self.folder / format_frame_path(self.video[index], self.frame[index])
