"""Loading the images of a COCO file, whether they are image files or frames of a video file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mmpolyp.data.io.images import read_image
from mmpolyp.data.video.frame import Frame
from mmpolyp.data.video.reader import decode_frames_at, is_video_file
from mmpolyp.structures.coco import get_coco_image_path
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike

ImageRecord = dict[str, Any]


def iter_coco_images(
    coco_file: PathLike, images: Iterable[ImageRecord]
) -> Iterator[tuple[ImageRecord, np.ndarray]]:
    """Yield (record, BGR image): image files in input order, then each video in one decoding pass.

    If a record's ``file_name`` is a video, its ``frame_id`` is the zero-based frame index.

    Raises:
        MMPolypError: If a file is unreadable, or a video frame has no ``frame_id``.
    """
    records_by_video = defaultdict(list)
    for image in images:
        path = get_coco_image_path(coco_file, image)
        if is_video_file(path):
            records_by_video[path].append(image)
        else:
            yield image, read_image(path)
    for path, records in records_by_video.items():
        yield from ((record, frame.to_bgr()) for record, frame in iter_coco_frames(path, records))


def iter_coco_frames(
    video_path: PathLike, images: Iterable[ImageRecord]
) -> Iterator[tuple[ImageRecord, Frame]]:
    """Yield (record, frame) for the records of one video, by ascending ``frame_id``."""
    images_by_frame = defaultdict(list)
    for image in images:
        if not isinstance(image.get('frame_id'), int):
            raise MMPolypError(
                f'{video_path}: image {image.get("id")} is in this video but has no frame_id'
            )
        images_by_frame[image['frame_id']].append(image)
    for frame in decode_frames_at(video_path, images_by_frame):
        for image in images_by_frame[frame.index]:
            yield image, frame.match_labelled_size(image.get('width'), image.get('height'))
