"""Building a pool: plans which sources to read or resume, and extracts them in parallel."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Event
from typing import Any

import cv2

from mmpolyp.data.curation.extraction import ExtractionSettings, extract_frames
from mmpolyp.data.curation.pool_sources import PoolSource, find_pool_sources
from mmpolyp.data.curation.summary import OUTPUT_NAMES, write_summary_files
from mmpolyp.data.pool.index import is_pool, read_summary
from mmpolyp.data.pool.source_records import SourceRecord, load_records
from mmpolyp.data.sources.origins import find_patient_directory, read_patient_code
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, Paths, lock_output_directory, to_path_list
from mmpolyp.utils.progress import track_progress

_MIN_TIME_SLICE_SECONDS = 1.0  # a shorter one would be spent on detecting the field of view
_MAX_DECODER_THREADS = 8
_PROGRESS_INTERVAL_SECONDS = 0.25


@dataclass
class _ExtractionJob:
    source: PoolSource
    record: SourceRecord
    read_count: int = 0  # frames read by this run


def make_pool(
    src: Paths,
    out: PathLike,
    settings: ExtractionSettings | None = None,
    *,
    seconds: float | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    share_time: bool = True,
) -> dict[str, Any]:
    """Extract frames from the recordings and images in ``src``, and add them to the pool ``out``.

    Sources that are already in the pool are skipped. The pool is valid even if the call fails or is
    interrupted, but may be empty.

    Args:
        src: A file, a directory, or a list of them.
        settings: Defaults to the settings of the existing pool.
        seconds: The time limit. A later call resumes each source where this one stopped.
        workers: The number of sources read in parallel. Defaults to the number of CPUs.
        overwrite: Whether to empty the pool first.
        share_time: Whether to divide ``seconds`` among all sources. If False, sources are read to
            their end, the smallest first.

    Returns:
        The content of ``pool.json``, and under ``skipped`` the number of skipped sources.
    """
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    roots = to_path_list(src)
    _check_no_overlap(roots, out)
    sources, diagnostics = find_pool_sources(roots, [Path(out, name) for name in OUTPUT_NAMES])
    with lock_output_directory(
        out, 'frames', OUTPUT_NAMES, overwrite or is_pool(out)
    ) as pool_directory:
        settings = _initialise_pool(pool_directory, settings, overwrite)
        try:
            jobs = _plan_jobs(sources, pool_directory)
            worker_count = workers or cv2.getNumberOfCPUs()
            _run_jobs(jobs, pool_directory, settings, deadline, worker_count, share_time)
        finally:
            records = load_records(pool_directory)
            summary = write_summary_files(pool_directory, records, settings, diagnostics)
    return {**summary, 'skipped': len(sources) - len(jobs)}


def _check_no_overlap(roots: list[Path], output_directory: PathLike) -> None:
    pool_directory = Path(output_directory).resolve()
    for root in map(Path.resolve, roots):
        # From the second run on, a wildcard in the pool's parent directory matches the pool too.
        is_skipped = len(roots) > 1 and is_pool(root)
        if root.is_relative_to(pool_directory / 'frames') or (
            root == pool_directory and not is_skipped
        ):
            raise MMPolypError(
                f'{output_directory}: the pool overlaps its input {root}; choose another directory'
            )


def _initialise_pool(
    pool_directory: Path, settings: ExtractionSettings | None, overwrite: bool
) -> ExtractionSettings:
    """Ensure that ``pool_directory`` is a valid pool, and return the settings to use."""
    if is_pool(pool_directory) and not overwrite:
        stored = read_summary(pool_directory).get('settings', {})
        stored_settings = ExtractionSettings(**{**stored, 'keep': tuple(stored.get('keep', ()))})
        if settings in (None, stored_settings):
            return stored_settings
        raise MMPolypError(
            f'{pool_directory} was created with other settings ({asdict(stored_settings)}); '
            'omit the options, choose another directory, or pass --overwrite'
        )
    settings = settings or ExtractionSettings()
    for record in load_records(pool_directory):
        record.remove(pool_directory)
    write_summary_files(pool_directory, [], settings)
    return settings


def _plan_jobs(sources: list[PoolSource], pool_directory: Path) -> list[_ExtractionJob]:
    """Return a job for each distinct unfinished source, and reserve a video id for new sources."""
    records = load_records(pool_directory)
    records_by_content = {record.content_hash: record for record in records}
    records_by_path = defaultdict(list)
    for record in records:
        records_by_path[record.path_hash].append(record)
    last_video_id = max((record.video_id for record in records), default=0)
    content_hashes = [
        source.hash_content() for source in track_progress(sources, 'Hashing sources')
    ]
    jobs: dict[str, _ExtractionJob] = {}
    for source, content_hash in zip(sources, content_hashes, strict=True):
        previous = records_by_content.get(content_hash)
        if content_hash in jobs or (previous and previous.finished and previous.read_count):
            continue
        if previous and previous.can_resume(pool_directory):
            jobs[content_hash] = _ExtractionJob(source, previous)
            continue
        # A file that was still being copied, or a directory with new images, replaces its record.
        outdated = (
            record
            for record in records_by_path[source.hash_path()]
            if record.content_hash not in content_hashes and _is_previous_version(record, source)
        )
        if previous := previous or next(outdated, None):
            record = _create_record(previous.video_id, source, content_hash, pool_directory)
        else:
            last_video_id += 1
            record = _create_record(last_video_id, source, content_hash, pool_directory)
            record.save(pool_directory)
        jobs[content_hash] = _ExtractionJob(source, record)
    return list(jobs.values())


def _create_record(
    video_id: int, source: PoolSource, content_hash: str, pool_directory: Path
) -> SourceRecord:
    """Create the record of a source that has not been read yet."""
    first_file = source.files[0] if source.files else ''
    codes = {name: read_patient_code(source.path / name) for name in source.files or ['']}
    return SourceRecord(
        video_id=video_id,
        name=source.name,
        content_hash=content_hash,
        path_hash=source.hash_path(),
        first_file=first_file,
        header_hash=source.hash_header(first_file),
        directory_name=source.directory_name,
        patient_directory=find_patient_directory(source.path, pool_directory),
        patient_codes={name: code for name, code in codes.items() if code},
    )


def _is_previous_version(record: SourceRecord, source: PoolSource) -> bool:
    """Return whether ``record`` describes ``source``, and not another file that had its path."""
    return not record.read_count or record.header_hash == source.hash_header(record.first_file)


def _run_jobs(
    jobs: list[_ExtractionJob],
    pool_directory: Path,
    settings: ExtractionSettings,
    deadline: float,
    worker_count: int,
    divide_time: bool,
) -> None:
    # Threads suffice, because PyAV and OpenCV release the GIL, and none outlives a killed run.
    worker_count = max(1, min(worker_count, len(jobs)))
    # The extra decoder thread uses the CPUs of workers that have finished.
    thread_count = min(_MAX_DECODER_THREADS, cv2.getNumberOfCPUs() // worker_count + 1)
    # Largest first minimises the total time. With a deadline, smallest first passes unused time on.
    jobs.sort(key=lambda job: job.source.estimate_byte_count(), reverse=deadline == math.inf)
    stop_event = Event()

    def run_job(job: _ExtractionJob, remaining_job_count: int) -> None:
        start_time = time.monotonic()
        if start_time > deadline or stop_event.is_set():
            return
        end_time = deadline
        if divide_time:
            slice_seconds = (deadline - start_time) / math.ceil(remaining_job_count / worker_count)
            end_time = min(deadline, start_time + max(slice_seconds, _MIN_TIME_SLICE_SECONDS))

        def should_continue() -> bool:
            nonlocal end_time
            if not job.read_count and job.record.read_count:
                # Seeking to the bookmark is not counted, or it could use up every time slice.
                end_time += time.monotonic() - start_time
            job.read_count += 1
            return time.monotonic() < end_time and not stop_event.is_set()

        extract_frames(
            job.source, job.record, pool_directory, settings, should_continue, thread_count
        )

    with ThreadPoolExecutor(worker_count) as executor:
        try:
            futures = [
                executor.submit(run_job, job, len(jobs) - index) for index, job in enumerate(jobs)
            ]
            total_frame_count = sum(
                max(0, job.source.estimate_frame_count() - job.record.read_count)
                for job in jobs
                if time.monotonic() < deadline
            )
            progress = _poll_progress(jobs, futures)
            for _ in track_progress(progress, 'Reading frames', total_frame_count or None):
                pass
        finally:
            stop_event.set()


def _poll_progress(jobs: list[_ExtractionJob], futures: list[Future]) -> Iterator[int]:
    """Yield once for each frame read until all futures are done. Re-raise a worker's exception."""
    reported_count, pending = 0, set(futures)
    while pending:
        done, pending = wait(pending, _PROGRESS_INTERVAL_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        read_count = sum(job.read_count for job in jobs)
        yield from range(reported_count, read_count)
        reported_count = read_count
