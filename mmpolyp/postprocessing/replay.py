"""Replaying the tracker on stored predictions, to find what is drawn at any threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmpolyp.postprocessing.tracking import Tracker

PAUSE_INTERVAL_RATIO = 5  # an interval of more than this many median intervals is a pause


@dataclass(frozen=True)
class VideoPredictions:
    """The predictions for consecutive frames, as column arrays.

    Attributes:
        timestamps: ``(frames,)`` seconds.
        offsets: ``(frames + 1,)``. Frame i has the boxes from ``offsets[i]`` to ``offsets[i + 1]``,
            by descending score.
        boxes, scores, labels: As in ``Tracker.update``, concatenated over the frames.
    """

    timestamps: np.ndarray
    offsets: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_frames(
        cls, timestamps: np.ndarray, frames: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]
    ) -> 'VideoPredictions':
        """Concatenate the boxes, scores and labels of each frame."""
        offsets = np.cumsum([0, *(len(scores) for _, scores, _ in frames)])
        empty = np.zeros((0, 4)), np.zeros(0), np.zeros(0, int)
        return cls(timestamps, offsets, *map(np.concatenate, zip(empty, *frames, strict=True)))

    @property
    def frame_indices(self) -> np.ndarray:
        """For each box, the index of its frame."""
        return np.repeat(np.arange(len(self.timestamps)), np.diff(self.offsets))

    def replay_tracker(self, threshold: float) -> np.ndarray:
        """Return each box's event number at ``threshold``, from 1, or 0 if it is not drawn."""
        tracker, event_numbers = Tracker(threshold), np.zeros(len(self.scores), np.int32)
        # The tolerance covers the tracker's rounding. Skipping the other frames only saves time.
        start_frames = set(self.frame_indices[self.scores >= threshold - 1e-5].tolist())
        offsets = self.offsets.tolist()
        for frame, time in enumerate(self.timestamps.tolist()):
            if tracker.tracks or frame in start_frames:
                rows = slice(offsets[frame], offsets[frame + 1])
                predictions = self.boxes[rows], self.scores[rows], self.labels[rows]
                for index, event in tracker.update(frame, time, *predictions).items():
                    event_numbers[rows.start + index] = event.number
        return event_numbers


def compute_frame_durations(timestamps: np.ndarray) -> np.ndarray:
    """Return the recorded seconds of each of at least two frames, without the pauses between them.

    The last frame, and a frame before a pause, last the median interval.
    """
    intervals = np.diff(timestamps)
    median = np.median(intervals)
    return np.append(np.where(intervals > PAUSE_INTERVAL_RATIO * median, median, intervals), median)
