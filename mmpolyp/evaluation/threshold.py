"""Selecting the score threshold (operating point) on validation data."""

import math
from dataclasses import dataclass

import numpy as np

from mmpolyp.evaluation.alignment import align_detections
from mmpolyp.evaluation.clinical_metrics import (
    DetectionMatches,
    compute_f_score,
    count_scores_reaching,
)
from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.evaluation.matching import Overlaps
from mmpolyp.evaluation.metrics import DEFAULT_THRESHOLD
from mmpolyp.evaluation.results import DetectionResults
from mmpolyp.structures.coco import Coco
from mmpolyp.utils.errors import MMPolypError

F1_TOLERANCE = 0.02
# With enough negative frames, the threshold is the lowest that marks TARGET_FALSE_POSITIVE_RATE of
# them. A missed lesion costs more than a false box, so it is lowered further to reach
# TARGET_SENSITIVITY, as long as MAX_FALSE_POSITIVE_RATE holds.
TARGET_FALSE_POSITIVE_RATE = 0.02
TARGET_SENSITIVITY = 0.93
MAX_FALSE_POSITIVE_RATE = 0.08
MIN_NEGATIVES_PER_SOURCE = 50  # the rates also hold for each source with this many
# Easy negatives allow any threshold, so the precision on the frames with a lesion also bounds it.
MIN_PRECISION = 0.6
PRIOR_THRESHOLD = 0.5  # about what large validation splits give
MIN_LESIONS_WITHOUT_SHRINKAGE = 30

_RULE_REASONS = {
    'sensitivity': 'The threshold is as sensitive as the false positives in validation allow',
    'false_positive_rate': 'The threshold is raised to limit the false positives in validation',
    'F1': 'The threshold gives about the best F1 in validation',
    'default': 'The threshold is the default, because no lesion was detected in validation',
}


@dataclass(frozen=True)
class Threshold:
    """A score threshold, and the rule that selected it."""

    value: float
    rule: str  # 'sensitivity', 'false_positive_rate', 'F1' or 'default'
    reason: str  # the rule and its result as sentences, for a report


def fit_threshold(
    truth: Coco, detections: DetectionResults, false_positive_rate: float = MAX_FALSE_POSITIVE_RATE
) -> Threshold:
    """Select a score threshold from the sensitivity and the false positives of single frames.

    With at least 50 negative frames, it balances the ``TARGET_`` constants. With fewer, it is the
    median of the thresholds with about the best F1. It is lowered if lesions are few.

    Args:
        truth: The ground truth of the validation split. Never pass the test split.
        detections: A COCO results list, or the content of a ``detections.json``.
        false_positive_rate: The maximum fraction of negative frames with a detection. It is
            ignored if they are too few to measure it (under 13, for 8%).
    """
    if not 0 < false_positive_rate < 1:
        raise MMPolypError(f'the false-positive rate is {false_positive_rate}, not between 0 and 1')
    ground_truth = GroundTruth(truth)
    ranked = align_detections(ground_truth, detections).detections
    matches = DetectionMatches(ground_truth, ranked, Overlaps.from_boxes(ground_truth, ranked))
    negative_scores = matches.frame_fp_scores[matches.is_negative]
    score_groups = [negative_scores, *_group_negative_scores(matches)]
    lesion_scores = matches.gt_scores[matches.lesion_indices]
    # A threshold just below any other score would only add false positives.
    candidates = np.unique(lesion_scores[np.isfinite(lesion_scores)])

    value, rule = DEFAULT_THRESHOLD, 'default'
    if len(candidates):
        score, rule = _select_by_f1(matches, candidates), 'F1'
        target_bound = _find_rate_bound(score_groups, TARGET_FALSE_POSITIVE_RATE)
        if target_bound is not None:
            score = _select_by_targets(matches, candidates, target_bound, score)
            rule = 'sensitivity'
        value = _shrink_threshold(_find_midpoint_below(score, ranked.scores), len(lesion_scores))
    bound = _find_rate_bound(score_groups, false_positive_rate)
    if bound is not None and value <= bound:
        min_threshold, remaining = float(np.nextafter(bound, 1)), candidates[candidates > bound]
        value = _find_midpoint_below(remaining[0], ranked.scores) if len(remaining) else 0
        value = max(_shrink_threshold(value, len(lesion_scores)), min_threshold)
        rule = 'false_positive_rate'
    reason = (
        f'{_RULE_REASONS[rule]}. There it finds {(lesion_scores >= value).sum():,} of '
        f'{len(lesion_scores):,} lesions, and marks {(negative_scores >= value).sum():,} of '
        f'{len(negative_scores):,} negative frames.'
    )
    return Threshold(value, rule, reason)


def _group_negative_scores(matches: DetectionMatches) -> list[np.ndarray]:
    """Return the negative frames' scores by source, so that an easy source hides no hard one."""
    score_groups = (
        matches.frame_fp_scores[indices][matches.is_negative[indices]]
        for indices in matches.ground_truth.group_by_source().values()
    )
    return [scores for scores in score_groups if len(scores) >= MIN_NEGATIVES_PER_SOURCE]


def _find_rate_bound(score_groups: list[np.ndarray], rate: float) -> float | None:
    """Return the score that a threshold must exceed to mark at most ``rate`` of each group.

    None means that in every group the scores are too few, or that no threshold does.
    """
    bounds = [
        float(np.sort(scores)[-1 - max_count])
        for scores in score_groups
        if (max_count := math.floor(rate * len(scores) + 1e-9))
    ]
    return max((bound for bound in bounds if bound < 1), default=None)


def _select_by_f1(matches: DetectionMatches, candidates: np.ndarray) -> float:
    """Return the median of the F1 plateau. The maximum is noisy, and may precede a steep fall."""
    lesion_scores = matches.gt_scores[matches.lesion_indices]
    tp = count_scores_reaching(lesion_scores, candidates)
    fp = count_scores_reaching(matches.detections.scores[matches.is_false_positive], candidates)
    f1 = compute_f_score(1, tp, fp, np.array(len(lesion_scores)))
    plateau = candidates[f1 >= f1.max() - F1_TOLERANCE]
    return plateau[(len(plateau) - 1) // 2]


def _select_by_targets(
    matches: DetectionMatches, candidates: np.ndarray, target_bound: float, f1_score: float
) -> float:
    """Return the lowest of the ascending ``candidates`` that one of the targets calls for.

    Args:
        target_bound: The result of ``_find_rate_bound`` for ``TARGET_FALSE_POSITIVE_RATE``.
        f1_score: The result of ``_select_by_f1``. ``MIN_PRECISION`` applies only below it.
    """
    lesion_scores, detections = matches.gt_scores[matches.lesion_indices], matches.detections
    tp = count_scores_reaching(lesion_scores, candidates)
    is_beside_lesion = matches.is_false_positive & matches.has_lesion[detections.image_indices]
    fp = count_scores_reaching(detections.scores[is_beside_lesion], candidates)
    sensitive = candidates[tp >= TARGET_SENSITIVITY * len(lesion_scores) - 1e-9]
    score = candidates[candidates > target_bound].min(initial=sensitive.max(initial=candidates[0]))
    min_score = candidates[tp >= MIN_PRECISION * (tp + fp)].min(initial=f1_score)
    return max(score, min_score)


def _find_midpoint_below(score: float, all_scores: np.ndarray) -> float:
    """Return the midpoint to the next lower score, to tolerate another backend's rounding."""
    next_lower = all_scores[all_scores < score].max(initial=0)
    return float(max((score + next_lower) / 2, np.nextafter(next_lower, 1)))


def _shrink_threshold(threshold: float, lesion_count: int) -> float:
    """Lower a high threshold towards the prior, because a few lesions may all be easy ones."""
    shrinkage = max(1 - lesion_count / MIN_LESIONS_WITHOUT_SHRINKAGE, 0)
    return threshold - shrinkage * max(threshold - PRIOR_THRESHOLD, 0)
