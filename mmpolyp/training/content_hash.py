"""Cache keys for files and datasets. They never depend on a directory, a date or the hardware."""

from collections.abc import Sequence
from pathlib import Path

from mmpolyp.data.curation.pool_sources import PoolSource
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.coco import Coco
from mmpolyp.utils.files import PathLike
from mmpolyp.utils.hashing import hash_file, hash_values
from mmpolyp.utils.threads import map_in_threads


def hash_file_content(path: PathLike) -> str | None:
    """Hash a file's bytes, or return None if it is missing. A video file is only sampled."""
    path = Path(path)
    if not path.is_file():
        return None
    if is_video_file(path):
        return PoolSource(path, path.name).hash_content()
    return hash_file(path)


def hash_files(paths: Sequence[PathLike]) -> str:
    """Hash the content of ``paths``, in their order. A repeated path counts once."""
    unique_paths = list(dict.fromkeys(paths))
    return hash_values(list(map_in_threads(hash_file_content, unique_paths, 'Checking files')))


def hash_coco(coco: Coco) -> str:
    """Hash the labels and image files of a COCO dataset, whose file names must be absolute."""
    images = [{**image, 'file_name': Path(image['file_name']).name} for image in coco['images']]
    videos = [{**video, 'fingerprints': None} for video in coco['videos']]
    for video in videos:  # stored hashes lack it, and it follows from the files
        video.pop('recording_code', None)
    files_hash = hash_files([image['file_name'] for image in coco['images']])
    return hash_values(images, videos, coco['annotations'], coco['categories'], files_hash)
