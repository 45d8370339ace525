"""The unlabelled frames among which ``suggest`` selects."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mmpolyp.data.curation.pool_builder import make_pool
from mmpolyp.data.pool.diagnostics import get_pool_diagnostics
from mmpolyp.data.pool.index import read_summary
from mmpolyp.data.sources.frame_list import list_frames, list_stills
from mmpolyp.data.sources.media_files import (
    SourceContents,
    SourceKind,
    hash_bytes_short,
    hash_file_samples,
    scan_sources,
)
from mmpolyp.data.splits.held_out import add_patient_ids
from mmpolyp.data.splits.name_parsing import strip_common_directories
from mmpolyp.data.splits.pseudonyms import encode_recording, get_recording_code
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import merge_coco_datasets, select_coco_subset
from mmpolyp.structures.diagnostics import Diagnostic
from mmpolyp.utils.errors import MMPolypError


def list_candidates(
    paths: Sequence[Path], patient_pattern: str | None, pools_directory: Path
) -> tuple[Coco, list[Diagnostic]]:
    """List the frames of all sources as one COCO dataset.

    Each image has a ``source``, which is the user's name for it. Each video has a
    ``recording_code``.

    Args:
        paths: The sources, as absolute paths.
        pools_directory: Where recordings are extracted into pools.
    """
    diagnostics: list[Diagnostic] = []
    datasets = [
        add_patient_ids(dataset, patient_pattern)
        for _, contents in scan_sources(paths)
        for dataset in _iter_datasets(contents, pools_directory, diagnostics)
    ]
    frames = merge_coco_datasets(datasets)
    # One source may be inside another.
    images_by_file = {image['file_name']: image for image in frames['images']}
    return select_coco_subset(frames, images_by_file.values()), diagnostics


def _iter_datasets(
    contents: SourceContents, pools_directory: Path, diagnostics: list[Diagnostic]
) -> Iterator[Coco]:
    """Yield at least one dataset for a source, and append to ``diagnostics``."""
    for name in contents.pools:
        yield _list_pool_frames(contents.path / name, diagnostics)
    if contents.kind is SourceKind.COCO_FILE:
        yield _list_coco_frames(contents.path)
    elif contents.recordings:  # the new pool also has the source's stills and diagnostics
        pool_directory = pools_directory / hash_bytes_short(bytes(contents.path))
        make_pool(contents.path, pool_directory)
        yield _list_pool_frames(pool_directory, diagnostics)
    elif contents.kind is not SourceKind.POOL:
        diagnostics += contents.get_diagnostics()
        yield _add_source_names(list_stills(contents.path / name for name in contents.stills))


def _list_pool_frames(pool_directory: Path, diagnostics: list[Diagnostic]) -> Coco:
    diagnostics += get_pool_diagnostics(read_summary(pool_directory))
    return list_frames(pool_directory)


def _list_coco_frames(coco_file: Path) -> Coco:
    frames = _add_source_names(list_frames(coco_file))
    paths_by_video: dict[object, list[Path]] = {video['id']: [] for video in frames['videos']}
    for image in frames['images']:
        if is_video_file(image['file_name']):
            raise MMPolypError(
                f'{coco_file}: lists frames of {image["source"]}; pass that recording instead'
            )
        if image.get('video_id') is not None:
            paths = paths_by_video[image['video_id']]
            if image.get('frame_id') is None:
                image['frame_id'] = len(paths)
            paths.append(Path(image['file_name']))
    frames = select_coco_subset(frames, frames['images'])  # drops the videos that have no frame
    for video in frames['videos']:
        video['recording_code'] = get_recording_code(video) or encode_recording(
            hash_file_samples(paths_by_video[video['id']])
        )
    return frames


def _add_source_names(frames: Coco) -> Coco:
    names = strip_common_directories([image['file_name'] for image in frames['images']])
    for image, name in zip(frames['images'], names, strict=True):
        image.setdefault('source', name)
    return frames
