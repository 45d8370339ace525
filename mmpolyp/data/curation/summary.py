"""The files that are derived from a pool's records: index, summary, manifest and contact sheet."""

import csv
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mmpolyp.data.curation.dropped_examples import MAX_EXAMPLES, load_thumbnails
from mmpolyp.data.curation.extraction import ExtractionSettings
from mmpolyp.data.fov.frame_quality import DROP_REASONS, THUMBNAIL_SIZE
from mmpolyp.data.io.images import read_image, write_image
from mmpolyp.data.pool.diagnostics import find_source_problems
from mmpolyp.data.pool.index import Pool, format_frame_path, read_summary, write_pool_index
from mmpolyp.data.pool.source_records import SourceRecord
from mmpolyp.data.sources.media_files import MAX_REPORTED_FILES
from mmpolyp.structures.diagnostics import Diagnostic, format_diagnostics
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import write_atomically
from mmpolyp.utils.text import escape_control_characters, escape_csv_formula
from mmpolyp.visualization.drawing import make_contact_sheet

OUTPUT_NAMES = ('pool.json', 'index.npy', 'manifest.csv', 'sheet.jpg', 'frames', 'records')
_SHEET_COLUMN_COUNT = MAX_EXAMPLES
_SHEET_KEPT_FRAME_COUNT = 3 * _SHEET_COLUMN_COUNT
_SHEET_JPEG_QUALITY = 90


def write_summary_files(
    pool_directory: Path,
    records: list[SourceRecord],
    settings: ExtractionSettings,
    diagnostics: Sequence[Diagnostic] = (),
) -> dict[str, Any]:
    """Write every file that is derived from ``records``. Return the content of ``pool.json``."""
    drop_counts = sum((Counter(record.drop_counts) for record in records), Counter())
    write_pool_index(
        pool_directory,
        (
            (record.video_id, frame_index, math.nan if time is None else time)
            for record in records
            for frame_index, time in zip(record.frame_indices, record.times, strict=True)
        ),
        settings=asdict(settings),
        read=sum(record.read_count for record in records),
        kept=sum(len(record.frame_indices) for record in records),
        dropped={reason: drop_counts[reason] for reason in DROP_REASONS},
        notes=format_diagnostics(diagnostics, MAX_REPORTED_FILES),
        videos=[_summarise_record(record) for record in records],
    )
    with (
        write_atomically(pool_directory / 'manifest.csv') as temporary_path,
        temporary_path.open('w', encoding='utf-8-sig', errors='replace', newline='') as file,
    ):
        csv.writer(file).writerows(_iter_manifest_rows(records))
    sheet = _draw_contact_sheet(Pool.open(pool_directory), records)
    write_image(pool_directory / 'sheet.jpg', sheet, _SHEET_JPEG_QUALITY)
    return read_summary(pool_directory)


def _summarise_record(record: SourceRecord) -> dict[str, Any]:
    return {
        'video': record.video_id,
        'name': record.name,
        'finished': record.finished,
        'problem': record.problem,
        'read': record.read_count,
        'kept': len(record.frame_indices),
        'dropped': record.drop_counts,
    }


def _iter_manifest_rows(records: list[SourceRecord]) -> Iterator[tuple]:
    yield 'file', 'video', 'frame', 'time', 'source_file'
    for record in records:
        name = escape_csv_formula(record.name)
        files = map(escape_csv_formula, record.files or [''] * len(record.frame_indices))
        for index, time, file in zip(record.frame_indices, record.times, files, strict=False):
            yield format_frame_path(record.video_id, index), name, index, time, file


def _draw_contact_sheet(pool: Pool, records: list[SourceRecord]) -> np.ndarray:
    """Draw three rows of kept frames, then one row for each drop reason, captioned video:frame."""
    tiles: list[tuple[np.ndarray, str]] = []
    padding_tile = np.full((1, 1, 3), 32, np.uint8), ''
    rng = random.Random(0)
    for index in np.linspace(0, len(pool) - 1, min(len(pool), _SHEET_KEPT_FRAME_COUNT)).astype(int):
        with suppress(MMPolypError):
            caption = f'kept {pool.video[index]}:{pool.frame[index]}'
            tiles.append((read_image(pool.path(index)), caption))
    for reason in DROP_REASONS:
        examples = [
            (record_index, example_index)
            for record_index, record in enumerate(records)
            for example_index, (example_reason, _) in enumerate(record.dropped_examples)
            if example_reason == reason
        ]
        if examples:
            tiles += [padding_tile] * (-len(tiles) % _SHEET_COLUMN_COUNT)
        sampled = rng.sample(examples, min(len(examples), _SHEET_COLUMN_COUNT))
        for record_index, example_index in sorted(sampled):
            record = records[record_index]
            thumbnails = load_thumbnails(record, pool.folder)
            if example_index < len(thumbnails):
                _, frame_index = record.dropped_examples[example_index]
                caption = f'{reason} {record.video_id}:{frame_index}'
                tiles.append((thumbnails[example_index], caption))
    images, captions = (image for image, _ in tiles), [caption for _, caption in tiles]
    return make_contact_sheet(images, captions, _SHEET_COLUMN_COUNT, THUMBNAIL_SIZE[0])


def format_pool_summary(summary: dict[str, Any]) -> str:
    """Format the result of ``make_pool`` for the terminal: frame counts, problems and notes."""
    source_count = len(summary['videos'])
    lines = [
        f'kept {summary["kept"]:,} of {summary["read"]:,} frames from {source_count:,} source(s)'
    ]
    lines += [f'  {count:>9,} {reason}' for reason, count in summary['dropped'].items() if count]
    if summary.get('skipped'):
        lines.append(
            f'{summary["skipped"]:,} source(s) were already in the pool, or are duplicates'
        )
    lines += format_diagnostics(find_source_problems(summary)) + summary['notes']
    return '\n'.join(map(escape_control_characters, lines))
