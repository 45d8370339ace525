"""Setting up the run directory of ``fit``: resuming a run, archiving it, or following a move."""

import itertools
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from mmpolyp.data.io.directories import get_natural_sort_key
from mmpolyp.data.splits.assignment import SPLITS
from mmpolyp.structures.coco import load_coco, save_coco
from mmpolyp.training.fit.inputs import FitInputs
from mmpolyp.training.fit.migration import compute_key_with_stored_groups, migrate_v1_record
from mmpolyp.training.result_cache import RESULT_FILE
from mmpolyp.training.run_directory import (
    HISTORY_DIRECTORY,
    LARGE_MODEL_DIRECTORY,
    PSEUDO_LABELS_FILE,
    RUN_RECORD_FILE,
)
from mmpolyp.utils.errors import MMPolypError, check_version
from mmpolyp.utils.files import get_relative_path, read_json, write_json

FORMAT_VERSION = 3  # 1 and 2 had other stages, so their unfinished runs cannot resume
OUTPUT_NAMES = ('model', LARGE_MODEL_DIRECTORY, 'report.html', 'metrics.json', 'stages')
ARCHIVE_DIRECTORY = 'earlier'


def validate_output_directory(run_directory: Path, inputs: FitInputs) -> None:
    """Raise ``MMPolypError`` if ``fit`` would overwrite an input, or write into one."""
    previous_models = [inputs.previous_run.model_directory] if inputs.previous_run else []
    output_paths = [run_directory / name for name in (*OUTPUT_NAMES, 'data')]
    for path in [*inputs.get_sources().values(), *previous_models]:
        if path == run_directory or any(map(path.is_relative_to, output_paths)):
            raise MMPolypError(f'fit would overwrite the input {path}; choose another --out')
        if run_directory.is_relative_to(path):
            raise MMPolypError(f'{run_directory} is inside the input {path}; choose another --out')


def prepare_run_directory(
    run_directory: Path, inputs: FitInputs, minutes: float | None, log: Callable[[str], None]
) -> float | None:
    """Write ``fit.json``, and return the ``minutes`` of the call that started this run.

    An existing run with the same key resumes, with those minutes or fewer, even if it or its inputs
    have moved. Any other run is archived in ``earlier/``; nothing is deleted.
    """
    key, minutes_of_calls, version = inputs.compute_run_key(), [minutes], FORMAT_VERSION
    data_directory, record_path = run_directory / 'data', run_directory / RUN_RECORD_FILE
    source_paths = {
        name: get_relative_path(path, data_directory) for name, path in inputs.get_sources().items()
    }
    outputs = [run_directory / name for name in OUTPUT_NAMES if (run_directory / name).exists()]
    if not record_path.exists():
        if outputs:
            raise MMPolypError(f'{outputs[0]} was not written by fit; choose another --out')
    else:
        record = read_json(record_path)
        check_version(record.get('version'), FORMAT_VERSION, record_path)
        if record['version'] == 1:
            record = migrate_v1_record(record, inputs, key, source_paths)
        elif record['version'] == 2 and record['key'] != key:
            is_match = record['key'] == compute_key_with_stored_groups(inputs, data_directory)
            record['key'] = key if is_match else None
        is_finished = (run_directory / 'metrics.json').exists()
        is_shorter = (minutes or math.inf) < (record['minutes'][0] or math.inf)
        if record['key'] != key:
            cause = 'The inputs have changed'
        elif not (minutes in record['minutes'] or is_shorter and not is_finished):
            cause = '--minutes has changed'
        elif record['version'] < FORMAT_VERSION and not is_finished:
            cause = 'An older release started this run with other stages, so it starts again'
        else:
            cause = None
        if not cause:
            version = record['version']
            minutes_of_calls = list(dict.fromkeys([*record['minutes'], minutes]))
            if record['places'] != source_paths:
                _relocate_images(data_directory, record['places'], source_paths)
        elif outputs or (data_directory / RESULT_FILE).exists():
            archive_directory = _archive_run(run_directory, outputs)
            log(f'{cause}. Moved the previous run to {archive_directory}')
    record = {
        'version': version,
        'key': key,
        'minutes': minutes_of_calls,
        'places': source_paths,
        # Read by ``fit --from`` and ``suggest``.
        'patient': inputs.patient,
        'classes': dict(inputs.class_changes),
    }
    write_json(record_path, record)
    return minutes_of_calls[0]


def restore_archived_splits(run_directory: Path) -> None:
    """Copy the last archived run's splits to ``data/labels``, where the import preserves them."""
    labels_directory = run_directory / 'data' / 'labels'
    archived_paths = run_directory.glob(f'{ARCHIVE_DIRECTORY}/*/data/labels/test.json')
    test_paths = sorted(archived_paths, key=lambda path: get_natural_sort_key(str(path)))
    if test_paths and not labels_directory.exists():
        labels_directory.mkdir(parents=True)
        for split in SPLITS:
            shutil.copy(test_paths[-1].with_stem(split), labels_directory)


def _archive_run(run_directory: Path, outputs: list[Path]) -> Path:
    candidates = (run_directory / ARCHIVE_DIRECTORY / str(index) for index in itertools.count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    archive_directory.mkdir(parents=True)
    for path in filter(
        Path.exists, [*outputs, run_directory / 'data', run_directory / RUN_RECORD_FILE]
    ):
        path.rename(archive_directory / path.name)
    return archive_directory


def _get_relative_path(start: str, end: str) -> str:
    """Return the path from ``start`` to ``end``. Their common base directory need not exist."""
    dummy_base = Path('/', *['dummy'] * (start + end).count('..'))
    return os.path.relpath(dummy_base / end, dummy_base / start)


def _relocate_images(
    data_directory: Path, old_sources: dict[str, str], new_sources: dict[str, str]
) -> None:
    """Rewrite the image paths in the COCO files of a run, after a move.

    ``old_sources`` and ``new_sources`` map source names to paths relative to ``data_directory``.
    """

    def relocate_path(path: str) -> str:
        """Both ``path`` and the result are relative to ``data_directory``."""
        if not path.startswith('..'):
            return path
        in_source = {
            name: _get_relative_path(old_sources[name], path)
            for name in new_sources
            if not os.path.isabs(old_sources[name])
        }
        nearest_first = sorted(in_source, key=lambda name: in_source[name].count('..'))
        candidates = (
            os.path.normpath(f'{new_sources[name]}/{in_source[name]}') for name in nearest_first
        )
        return next((new for new in candidates if (data_directory / new).exists()), path)

    patterns = ('*.json', '*labels/*.json', f'{HISTORY_DIRECTORY}/*', f'../{PSEUDO_LABELS_FILE}')
    for coco_path in [path for pattern in patterns for path in data_directory.glob(pattern)]:
        if coco_path.name != RESULT_FILE:
            coco, subdirectory = load_coco(coco_path), coco_path.parent.relative_to(data_directory)
            for image in coco['images']:
                new_path = relocate_path(os.path.normpath(subdirectory / image['file_name']))
                image['file_name'] = get_relative_path(data_directory / new_path, coco_path.parent)
            save_coco(coco_path, coco)
