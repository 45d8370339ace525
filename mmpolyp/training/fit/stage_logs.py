"""Reading the training curves of ``fit`` from the scalar logs that mmengine writes."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from mmpolyp.evaluation.report.training_summary import TrainingCurve

LOG_PATTERN = '*/*/vis_data/scalars.json'  # stage, then the timestamp of one Runner
MAX_LOSS_POINTS = 100

_Points = list[tuple[int, float]]


def read_training_curves(stages_directory: Path) -> list[TrainingCurve]:
    """Return the curves of each stage that has logged a step, in the order of training."""
    logs_by_stage = defaultdict(list)
    for path in sorted(stages_directory.glob(LOG_PATTERN), key=lambda path: path.parts[-3]):
        logs_by_stage[path.parts[-4]].append(path)
    curves = (_read_curve(stage, paths) for stage, paths in logs_by_stage.items())
    return [curve for curve in curves if curve.loss or curve.ap]


def estimate_training_minutes(stages_directory: Path) -> float:
    """Estimate the duration of all training steps, from the logged mean step times."""
    seconds = 0.0
    for path in stages_directory.glob(LOG_PATTERN):
        records = (record for record in _iter_records(path) if 'loss' in record)
        for previous, record in pairwise(records):
            seconds += (record['step'] - previous['step']) * record.get('time', 0)
    return seconds / 60


def _read_curve(stage: str, log_paths: list[Path]) -> TrainingCurve:
    """Join the logs of a resumed stage. A repeated step replaces what was logged from it on."""
    loss: _Points = []
    ap: _Points = []
    step = 0
    for record in (record for path in log_paths for record in _iter_records(path)):
        if 'lesion/AP' in record:
            # An epoch-based loop logs the epoch as `step`, so the last training step is used.
            _append_point(ap, max(step, record['step']), record['lesion/AP'])
        elif 'loss' in record:
            step = record['step']
            _append_point(loss, step, record['loss'])
            _truncate_points(ap, step)
    return TrainingCurve(stage, _average_points(loss), ap)


def _iter_records(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines():
        try:
            yield json.loads(line)
        except ValueError:
            continue  # an interrupted run may leave a partial line


def _truncate_points(points: _Points, step: int) -> None:
    while points and points[-1][0] >= step:
        points.pop()


def _append_point(points: _Points, step: int, value: float) -> None:
    _truncate_points(points, step)
    if math.isfinite(value):
        points.append((step, value))


def _average_points(points: _Points) -> _Points:
    """Average consecutive values into at most ``MAX_LOSS_POINTS``, each at its last step."""
    chunks = np.array_split(points, min(len(points), MAX_LOSS_POINTS)) if points else []
    return [(int(chunk[-1, 0]), round(float(chunk[:, 1].mean()), 4)) for chunk in chunks]
