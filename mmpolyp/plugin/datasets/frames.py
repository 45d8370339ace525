"""The dataset of unlabelled images: a pool, a directory tree, or the images of a COCO file."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import Compose
from mmengine.logging import print_log
from mmengine.registry import DATASETS
from torch.utils.data import Dataset

from mmpolyp.data.io.directories import find_files
from mmpolyp.data.pool.index import Pool, is_pool
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.plugin.datasets.data_checks import require_frames
from mmpolyp.structures.coco import load_coco
from mmpolyp.utils.errors import MMPolypError

DEFAULT_FPS = 25
# Unreadable images are skipped until their count exceeds both this and the count of readable ones.
MAX_READ_FAILURES = 20


class ImageFileIndex:
    """A list of image files with the interface of ``Pool``.

    It holds only NumPy arrays, which forked data loader workers share without copying.

    Args:
        names: Paths relative to ``root``.
        video: Video index of each image. Defaults to 0.
        time: Timestamp of each image in seconds. Defaults to NaN, which denotes a still image.
    """

    def __init__(self, root: Path, names: list[str], video: Any = None, time: Any = None) -> None:
        self.root = root
        self.names = np.array([os.fsencode(name) for name in names], dtype=bytes)
        self.video = np.zeros(len(names), int) if video is None else np.array(video, int)
        self.time = np.full(len(names), np.nan) if time is None else np.array(time, float)

    @classmethod
    def from_coco(cls, path: Path) -> 'ImageFileIndex':
        """Index the images of a COCO file, sorted by video and then by timestamp."""
        coco = load_coco(path)
        require_image_files(coco['images'], path)
        videos = {
            video['id']: (index, video.get('fps') or DEFAULT_FPS)
            for index, video in enumerate(coco['videos'], 1)
        }
        rows: list[tuple[str, int, float]] = []
        for image in coco['images']:
            video_index, fps = videos.get(image.get('video_id'), (0, None))
            has_timestamp = fps and image.get('frame_id') is not None
            timestamp = image.get('time', image['frame_id'] / fps) if has_timestamp else np.nan
            rows.append((image['file_name'], video_index, timestamp))
        rows.sort(key=lambda row: (row[1], np.nan_to_num(row[2])))
        names = [row[0] for row in rows]
        return cls(path.parent, names, [row[1] for row in rows], [row[2] for row in rows])

    def path(self, index: int) -> Path:
        """Return the path of image ``index``."""
        return self.root / os.fsdecode(self.names[index])


def require_image_files(images: Sequence[dict], source: object) -> None:
    """Raise ``MMPolypError`` if the ``file_name`` of a COCO image is a video file."""
    for image in images:
        if is_video_file(image['file_name']):
            raise MMPolypError(
                f'{source}: file_name {image["file_name"]} is a video, not an image; '
                'run mmpolyp import on this file to extract its frames'
            )


def open_frame_index(source: Path) -> Pool | ImageFileIndex:
    """Index the frames of a COCO file, a pool or a directory tree."""
    if source.is_file():
        return ImageFileIndex.from_coco(source)
    if is_pool(source):
        return Pool.open(source)
    return ImageFileIndex(source, list(find_files(source)))


@DATASETS.register_module()
class FrameDataset(Dataset):
    """A dataset of unlabelled frames, for self-supervised pre-training and pseudo-labelling.

    The pipeline receives ``img_path``, the index of the frame's ``video``, and its ``time`` in
    seconds. A still image counts as a video of one frame. An unreadable image is logged and
    replaced by a random one.

    Args:
        data_root: A pool from ``mmpolyp frames``, a directory tree of images, or a COCO file.
        neighbour_seconds: If positive, the second view is taken from a random frame of the same
            video within this many seconds, which may be the frame itself. Any other frame is
            passed to the pipeline as ``neighbour_path``.
    """

    metainfo: dict = {}

    def __init__(
        self,
        data_root: str,
        pipeline: Sequence[dict | Callable] = (),
        neighbour_seconds: float = 0,
    ) -> None:
        require_frames(data_root)
        self.source = data_root  # read by GuardHook, for its error messages
        self.frames = open_frame_index(Path(data_root))
        if not len(self):
            raise MMPolypError(
                f'{data_root}: contains no images; extract frames from videos with mmpolyp frames'
            )
        is_still = np.isnan(self.frames.time)
        is_first = is_still | np.roll(is_still, 1) | (np.diff(self.frames.video, prepend=-1) != 0)
        self.video_indices = is_first.cumsum() - 1
        self.video_offsets = np.append(np.flatnonzero(is_first), len(self))
        self.timestamps = np.nan_to_num(self.frames.time)
        self.neighbour_seconds = neighbour_seconds
        self.pipeline = Compose(pipeline)
        self.success_count = self.failure_count = 0

    def __len__(self) -> int:
        return len(self.frames.video)

    def sample_neighbour(self, index: int) -> int:
        """Sample a frame of the same video within ``neighbour_seconds``; it may be ``index``."""
        video_index, timestamp = self.video_indices[index], self.timestamps[index]
        start, stop = self.video_offsets[video_index], self.video_offsets[video_index + 1]
        low = self.timestamps[start:stop].searchsorted(timestamp - self.neighbour_seconds)
        high = self.timestamps[start:stop].searchsorted(timestamp + self.neighbour_seconds, 'right')
        return start + np.random.randint(low, high)

    def get_data_info(self, index: int) -> dict[str, Any]:
        """Return the input of the pipeline for frame ``index``."""
        info = {
            'img_path': str(self.frames.path(index)),
            'sample_idx': index,
            'video': int(self.video_indices[index]),
            'time': float(self.timestamps[index]),
            'pool_size': len(self),
        }
        if self.neighbour_seconds and (neighbour_index := self.sample_neighbour(index)) != index:
            info['neighbour_path'] = str(self.frames.path(neighbour_index))
        return info

    def __getitem__(self, index: int) -> Any:
        while True:
            try:
                item = self.pipeline(self.get_data_info(index))
            except MMPolypError as error:
                self.failure_count += 1
                if self.failure_count > max(MAX_READ_FAILURES, self.success_count):
                    raise MMPolypError(
                        f'{self.source}: most images are unreadable, such as {error}'
                    ) from None
                print_log(f'Skipped {error}', 'current', logging.WARNING)
                index = np.random.randint(len(self))
            else:
                self.success_count += 1
                return item
