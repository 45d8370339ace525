"""The frames of an unlabelled source, as a COCO dataset without annotations."""

import math
from collections.abc import Iterable
from pathlib import Path

from mmpolyp.data.pool.diagnostics import get_pool_diagnostics
from mmpolyp.data.pool.index import Pool, format_fingerprints_path, is_pool, read_summary
from mmpolyp.data.pool.source_records import load_records
from mmpolyp.data.sources.media_files import SourceContents, SourceKind, scan_source
from mmpolyp.data.sources.origins import read_patient_code
from mmpolyp.data.splits.pseudonyms import encode_recording
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths, strip_coco_labels
from mmpolyp.structures.diagnostics import format_diagnostics
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike


def list_frames(source: PathLike) -> Coco:
    """List the images of a pool, a directory tree or a COCO file, with absolute file names.

    For a pool, each image has a ``source``: the name of the recording or file that it came from.
    Images and videos have the fields of ``Provenance``. A video's ``finished`` says
    whether it was read to the end.

    Raises:
        MMPolypError: If a directory contains recordings, or if there is no image. A pool may be
            empty, because its diagnostics give the cause.
    """
    contents = scan_source(Path(source).resolve())
    if contents.kind is SourceKind.POOL:
        return strip_coco_labels(_list_pool_frames(contents.path))
    if contents.kind is SourceKind.DIRECTORY:
        coco = _list_directory_frames(contents)
    else:  # any file is read as COCO, whatever its suffix
        coco = load_coco_with_absolute_paths(contents.path)
    if not coco['images']:
        raise MMPolypError(f'{contents.path}: contains no images')
    return strip_coco_labels(coco)


def format_pool_diagnostics(source: PathLike) -> list[str]:
    """Return the formatted diagnostics of a pool, or an empty list for any other source."""
    return format_diagnostics(get_pool_diagnostics(read_summary(source))) if is_pool(source) else []


def build_image_list(paths: Iterable[Path]) -> Coco:
    """Build a COCO dataset of stills, without annotations."""
    images = [{'id': image_id, 'file_name': str(path)} for image_id, path in enumerate(paths, 1)]
    return strip_coco_labels({'images': images, 'videos': []})


def list_stills(paths: Iterable[Path]) -> Coco:
    """Build a COCO dataset of stills, each with the ``patient_code`` that its file states."""
    frames = build_image_list(paths)
    for image in frames['images']:
        if code := read_patient_code(image['file_name']):
            image['patient_code'] = code
    return frames


def _list_directory_frames(contents: SourceContents) -> Coco:
    if contents.recordings:
        raise MMPolypError(
            f'{contents.path / contents.recordings[0]}: is a recording; '
            'extract a pool from it with `mmpolyp frames`'
        )
    paths = [contents.path / name for name in contents.stills]
    for name in contents.pools:
        pool = Pool.open(contents.path / name)
        paths += map(pool.path, range(len(pool)))
    return list_stills(paths)


def _list_pool_frames(pool_directory: Path) -> Coco:
    pool = Pool.open(pool_directory)
    records = {record.video_id: record for record in load_records(pool_directory)}
    images, videos = [], []
    for start, stop in zip(pool.starts, pool.starts[1:], strict=False):
        record = records[pool.video[start]]
        files = dict(zip(record.frame_indices, record.files, strict=False))
        name = '/'.join(filter(None, (record.directory_name, record.name)))
        is_video = not math.isnan(pool.time[start])
        for index in range(start, stop):
            frame_index = int(pool.frame[index])
            source = f'{name}/{files[frame_index]}' if files.get(frame_index) else name
            image = {'id': index + 1, 'file_name': str(pool.path(index)), 'source': source}
            if code := record.patient_codes.get(files.get(frame_index, '')):
                image['patient_code'] = code
            if record.patient_directory and record.patient_directory not in source.split('/'):
                image['patient_directory'] = record.patient_directory
            if is_video:
                time = float(pool.time[index])
                image.update(video_id=record.video_id, frame_id=frame_index, time=time)
            images.append(image)
        if is_video:
            videos.append(
                {
                    'id': record.video_id,
                    'name': name,
                    'recording_code': encode_recording(record.content_hash),
                    'fingerprints': str(pool_directory / format_fingerprints_path(record.video_id)),
                    'finished': record.finished,
                }
            )
    return {'images': images, 'videos': videos}
