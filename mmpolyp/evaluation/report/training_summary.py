"""What the report of ``fit`` shows besides test metrics. Fields are keys of metrics.json."""

from dataclasses import dataclass
from typing import Any

from mmpolyp.evaluation.report.thresholds import ThresholdTable


@dataclass(frozen=True)
class TrainingCurve:
    """One stage's training loss and validation AP (from 0 to 1), as (step, value) pairs."""

    stage: str
    loss: list[tuple[int, float]]
    ap: list[tuple[int, float]]


@dataclass(frozen=True)
class ModelSummary:
    """An exported model's speed, and its test metrics at its own threshold.

    Attributes:
        name: The name of the model directory.
        size: The input's width and height.
        frames_per_second: For one frame at a time, with preprocessing and NMS, without decoding.
        device: The processor, backend and precision on which ``frames_per_second`` was measured.
        measures: The available metrics, by their key in metrics.json.
        intervals: The 95% confidence interval of each of ``measures``, or None.
    """

    name: str
    size: list[int]
    threshold: float
    frames_per_second: float
    device: str
    measures: dict[str, float]
    intervals: dict[str, Any]


@dataclass(frozen=True)
class NextStep:
    """A recommendation: the action, the figures that motivate it, and its shell commands."""

    title: str
    reason: str
    commands: list[str]


@dataclass(frozen=True)
class TrainingSummary:
    """The report's sections on a training run.

    Attributes:
        thresholds: From the validation split, since test images must not choose a threshold.
    """

    curves: list[TrainingCurve]
    models: list[ModelSummary]
    next_steps: list[NextStep]
    thresholds: ThresholdTable
