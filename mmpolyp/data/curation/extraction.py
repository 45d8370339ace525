"""Frame extraction from one source: writes the selected frames, and counts the dropped ones."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from mmpolyp.data.curation.dropped_examples import DroppedExamples
from mmpolyp.data.curation.frame_selection import select_frames
from mmpolyp.data.curation.pool_sources import PoolSource
from mmpolyp.data.curation.source_frame import SourceFrame
from mmpolyp.data.duplicates.fingerprints import compute_grey_fingerprint, pack_fingerprint
from mmpolyp.data.fov.field_of_view import AnyFrame, crop_and_resize
from mmpolyp.data.fov.frame_quality import DROP_REASONS
from mmpolyp.data.io.images import write_image
from mmpolyp.data.pool.index import format_fingerprints_path, format_frame_path
from mmpolyp.data.pool.source_records import SourceRecord
from mmpolyp.data.video.frame import Frame, SeekPoint
from mmpolyp.structures.boxes import Box
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import write_atomically

_FINGERPRINT_INPUT_SIZE = (128, 128)
_FINGERPRINT_BYTES = 64
_JPEG_QUALITY = 92
_MIN_CHECKPOINT_INTERVAL_SECONDS = 1.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.01  # of the run time; a checkpoint gets slower as a record grows


@dataclass(frozen=True)
class ExtractionSettings:
    """The frame selection and storage options of a pool. The field names are keys of ``pool.json``.

    Attributes:
        size: The maximum length of a stored frame's longer edge, in pixels.
        gap: The target interval between kept frames while the view changes, in seconds.
        crop: Whether to crop to the field of view and redact text.
        keep: Drop reasons that are disabled.
        fps: The frame rate of directories of video frames.
    """

    size: int = 640
    gap: float = 0.4
    crop: bool = True
    keep: tuple[str, ...] = ()
    fps: float = 25

    def __post_init__(self) -> None:
        if not (self.size >= 32 and 0 <= self.gap < math.inf and 0 < self.fps < math.inf):
            raise MMPolypError(
                'expected size >= 32, a finite gap >= 0 and a finite fps > 0; '
                f'got size={self.size}, gap={self.gap}, fps={self.fps}'
            )
        if unknown := set(self.keep) - set(DROP_REASONS):
            raise MMPolypError(
                f'keep has the unknown reason {min(unknown)!r}; '
                f'choose from {", ".join(DROP_REASONS)}'
            )


def extract_frames(
    source: PoolSource,
    record: SourceRecord,
    pool_directory: Path,
    settings: ExtractionSettings,
    should_continue: Callable[[], bool],
    thread_count: int,
) -> None:
    """Read ``source`` from where ``record`` ends, write the selected frames, and save ``record``.

    ``record`` is also saved every few seconds, so that a killed run can be resumed.
    An unreadable source raises no error, and is described in ``record.problem``.

    Args:
        should_continue: Called before each frame. Reading stops when it returns False.
        thread_count: The number of decoder threads.
    """
    start_index = record.read_count
    examples = DroppedExamples.from_record(record, pool_directory)
    fingerprints_path = pool_directory / format_fingerprints_path(record.video_id)
    fingerprints = bytearray(fingerprints_path.read_bytes() if start_index else b'')
    del fingerprints[start_index * _FINGERPRINT_BYTES :]
    last_decided_index = start_index - 1

    def save_checkpoint() -> None:
        record.problem = source.damage or record.problem
        examples.save(record, pool_directory)
        with write_atomically(fingerprints_path) as temporary_path:
            temporary_path.write_bytes(fingerprints)
        record.save(pool_directory)

    def read_frames() -> Iterator[SourceFrame]:
        fov, checkpoint_time = None, time.monotonic() + _MIN_CHECKPOINT_INTERVAL_SECONDS
        for frame in source.iter_frames(
            crop=settings.crop,
            fps=settings.fps,
            thread_count=thread_count,
            start_index=start_index,
            bookmark=record.bookmark or SeekPoint(),
        ):
            if not should_continue():
                return
            # Resuming starts at read_count, so no frame before that index may be undecided.
            has_gap = record.read_count <= last_decided_index
            if not has_gap and (now := time.monotonic()) > checkpoint_time:
                save_checkpoint()
                interval = (time.monotonic() - now) / _MAX_CHECKPOINT_TIME_FRACTION
                checkpoint_time = now + max(interval, _MIN_CHECKPOINT_INTERVAL_SECONDS)
            yield frame
            if frame.image is not None and not math.isnan(frame.time):
                # A frame that was dropped without assessment reuses the previous field of view.
                fov = frame.fov if frame.has_cached_fov or fov is None else fov
                fingerprints.extend(
                    pack_fingerprint(compute_grey_fingerprint(_crop_to_grey(frame.image, fov.box)))
                )
        record.finished = True

    try:
        decisions = select_frames(
            read_frames(),
            settings.gap,
            settings.keep,
            bool(record.frame_indices),
            cache(source.is_dyed),
        )
        for frame, reason, thumbnail, _ in decisions:
            if frame.index > last_decided_index:
                last_decided_index, record.bookmark = frame.index, frame.bookmark
            if reason is None:
                path = pool_directory / format_frame_path(record.video_id, frame.index)
                write_image(path, frame.redact(settings.size), _JPEG_QUALITY)
                record.frame_indices.append(frame.index)
                record.times.append(None if math.isnan(frame.time) else frame.time)
                record.files += source.files[frame.index : frame.index + 1]
                continue
            record.drop_counts[reason] = record.drop_counts.get(reason, 0) + 1
            if thumbnail is not None:
                examples.add(frame, reason, thumbnail, record.drop_counts[reason])
    except MMPolypError as error:
        source.damage, record.finished = str(error).removeprefix(f'{source.path}: '), True
    if record.finished or record.read_count > start_index:
        record.bookmark = None if record.finished else record.bookmark
        save_checkpoint()
        record.remove_stale_frames(pool_directory)


def _crop_to_grey(image: AnyFrame, box: Box) -> np.ndarray:
    if isinstance(image, Frame):
        return image.sample_grey(box, _FINGERPRINT_INPUT_SIZE)
    return cv2.cvtColor(crop_and_resize(image, box, _FINGERPRINT_INPUT_SIZE), cv2.COLOR_BGR2GRAY)
