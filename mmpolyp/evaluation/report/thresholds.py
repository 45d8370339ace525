"""The report's table of score thresholds against sensitivity and false alarms."""

from dataclasses import dataclass

from mmpolyp.evaluation.metrics import Evaluation
from mmpolyp.evaluation.threshold_table import ThresholdRow, compute_threshold_table

CANDIDATE_THRESHOLDS = tuple(tenths / 10 for tenths in range(1, 10))
NEIGHBOUR_COUNT = 6  # each row replays the tracker


@dataclass(frozen=True)
class ThresholdTable:
    """The rows of the table, and the evaluation from which they were computed."""

    evaluation: Evaluation
    rows: list[ThresholdRow]

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> 'ThresholdTable':
        """Tabulate the threshold of ``evaluation``, and the nearest ``CANDIDATE_THRESHOLDS``."""
        threshold = evaluation.metrics['threshold']
        candidates = [value for value in CANDIDATE_THRESHOLDS if value != round(threshold, 3)]
        candidates.sort(key=lambda value: abs(value - threshold))
        thresholds = sorted([threshold, *candidates[:NEIGHBOUR_COUNT]])
        return cls(evaluation, compute_threshold_table(evaluation, thresholds))
