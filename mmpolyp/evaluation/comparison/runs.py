"""The measurements of a comparison: each run's metrics and curves, and each model's cost."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

FALSE_POSITIVE_RATES = np.geomspace(0.01, 10, 121)  # per image: the x axis of the FROC curves


@dataclass(frozen=True)
class RunMetrics:
    """The metrics of one method, fold and seed on one test set. Fields are keys of comparison.json.

    Attributes:
        row: The method's name.
        metrics: The available metrics, as in metrics.json.
        test: The test set's name.
        fraction: The fraction of the training labels that was used.
        curves: The result of ``sample_curves``.
    """

    row: str
    fold: int
    seed: int
    metrics: dict[str, float]
    test: str = 'test'
    fraction: float = 1.0
    curves: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelCost:
    """A method's model size and speed. ``frames_per_second`` is None if it was not measured."""

    parameters: int
    frames_per_second: float | None
    device: str


def sample_curves(metrics: dict[str, Any]) -> dict[str, list[float]]:
    """Sample the curves of a metrics.json on fixed grids, so that runs can be averaged.

    Returns:
        'precision' at each of ``RECALL_THRESHOLDS``, as the mean over classes, and 'sensitivity' at
        each of ``FALSE_POSITIVE_RATES``. Empty if no lesion is labelled.
    """
    if (froc := metrics['froc']) is None:
        return {}
    class_curves = [record['precision_at_recall'] for record in metrics['classes']]
    precision = np.mean([curve for curve in class_curves if curve], 0)
    point_counts = np.searchsorted(froc['false_boxes_per_frame'], FALSE_POSITIVE_RATES, 'right')
    sensitivity = np.append(0, froc['sensitivity'])[point_counts]
    return {'precision': precision.round(4).tolist(), 'sensitivity': sensitivity.round(4).tolist()}
