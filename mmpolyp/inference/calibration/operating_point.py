"""Selecting the operating point (score threshold) by the false alarms on negative video."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mmpolyp.data.fov.field_of_view import AnyFrame
from mmpolyp.inference.backends.interfaces import Predictions
from mmpolyp.inference.frame_detector import FrameDetector
from mmpolyp.postprocessing.replay import VideoPredictions, compute_frame_durations
from mmpolyp.postprocessing.tracking import LOW_SCORE_RATIO
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.progress import track_progress

# The default limits.
ALARMS_PER_MINUTE = 1.0
FALSE_ALARM_TIME = 0.02  # the fraction of the recorded time with a drawn box
THRESHOLD_STEP = 0.01


@dataclass(frozen=True)
class AlarmLimits:
    """The maximum false alarms. Neither suffices alone: an endless alarm counts only once."""

    alarms_per_minute: float = ALARMS_PER_MINUTE
    false_alarm_time: float = FALSE_ALARM_TIME

    def __post_init__(self) -> None:
        if not 0 <= self.alarms_per_minute < math.inf:
            raise MMPolypError(
                f'invalid alarms_per_minute {self.alarms_per_minute}; expected a finite number >= 0'
            )
        if not 0 <= self.false_alarm_time <= 1:
            raise MMPolypError(
                f'invalid false_alarm_time {self.false_alarm_time}; expected a fraction from 0 to 1'
            )


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    """A score threshold, and its false alarms on negative video.

    Attributes:
        minutes: The recorded duration of the video.
        alarms, alarms_before: The number of alarms at ``threshold``, and at the exported one.
        false_alarm_time, false_alarm_time_before: Likewise, the fraction of time with a drawn box.
        float_threshold: The threshold of an int8 model's float graph, for the same limits.
    """

    threshold: float
    minutes: float
    alarms_before: int
    alarms: int
    false_alarm_time_before: float
    false_alarm_time: float
    float_threshold: float | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class NegativeSegment:
    """Consecutive frames without a lesion.

    Attributes:
        predictions: For each detector. They are valid from its threshold upwards.
        frame_durations: The recorded seconds of each frame.
    """

    predictions: list[VideoPredictions]
    frame_durations: np.ndarray

    @classmethod
    def from_frames(
        cls,
        detectors: Sequence[FrameDetector],
        frames: Iterable[tuple[float, AnyFrame]],
        fps: float,
        frame_count: int | None = None,
    ) -> 'NegativeSegment':
        """Run ``detectors``, which share their preprocessing, on ``(timestamp, image)`` pairs.

        ``frame_count`` is an estimate for the progress bar.
        """
        times: list[float] = []
        results: list[list[Predictions]] = [[] for _ in detectors]
        for time, image in track_progress(frames, 'Detecting', frame_count):
            times.append(time)
            inputs = detectors[0].network_input(image)
            for detector, predictions in zip(detectors, results, strict=True):
                min_score = LOW_SCORE_RATIO * detector.threshold
                predictions.append(detector.predict_video_frame(*inputs, min_score))
        timestamps = np.array(times)
        return cls(
            [VideoPredictions.from_frames(timestamps, predictions) for predictions in results],
            compute_frame_durations(timestamps) if times[1:] else np.full(len(times), 1 / fps),
        )


def compute_minutes(segments: Sequence[NegativeSegment]) -> float:
    """Return the recorded duration of ``segments``."""
    return sum(float(segment.frame_durations.sum()) for segment in segments) / 60


def select_operating_point(
    segments: Sequence[NegativeSegment],
    detector_index: int,
    min_threshold: float,
    limits: AlarmLimits,
) -> OperatingPoint:
    """Return the lowest threshold at and above which one detector meets ``limits``.

    Args:
        min_threshold: The detector's threshold. The result is never lower, because negatives
            are no evidence about sensitivity.

    Raises:
        MMPolypError: If no threshold below 1 meets ``limits``.
    """
    minutes = compute_minutes(segments)

    def measure_alarms(threshold: float) -> tuple[int, float]:
        alarm_count, drawn_seconds = 0, 0.0
        for segment in segments:
            predictions = segment.predictions[detector_index]
            event_numbers = predictions.replay_tracker(threshold)
            drawn_frames = np.unique(predictions.frame_indices[event_numbers > 0])
            alarm_count += int(event_numbers.max(initial=0))
            drawn_seconds += float(segment.frame_durations[drawn_frames].sum())
        return alarm_count, drawn_seconds / 60 / minutes

    # Descending, because the count is not monotonic: a low threshold merges events.
    threshold, candidates = None, np.arange(min_threshold, 1, THRESHOLD_STEP).round(6)[::-1]
    for candidate in track_progress(candidates.tolist(), 'Trying thresholds'):
        alarm_count, time_fraction = measure_alarms(candidate)
        if (
            alarm_count > limits.alarms_per_minute * minutes + 1e-6
            or time_fraction > limits.false_alarm_time + 1e-9
        ):
            break
        threshold = candidate
    if threshold is None:
        raise MMPolypError(
            f'no threshold below 1.0 gives alarms_per_minute <= {limits.alarms_per_minute} and '
            f'false_alarm_time <= {limits.false_alarm_time}; check that the video has no lesion'
        )
    before, after = measure_alarms(min_threshold), measure_alarms(threshold)
    return OperatingPoint(
        threshold=threshold,
        minutes=minutes,
        alarms_before=before[0],
        alarms=after[0],
        false_alarm_time_before=before[1],
        false_alarm_time=after[1],
    )
