"""The main metrics for each label source, and their paired differences from a baseline."""

from dataclasses import dataclass, replace

import numpy as np

from mmpolyp.evaluation.alignment import AlignedDetections
from mmpolyp.evaluation.bootstrap import get_point_estimate
from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.evaluation.metrics import Difference, Evaluation, measure_aligned
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import select_coco_subset

ALL_IMAGES_NAME = 'All images'
BREAKDOWN_METRICS = (
    'AP',
    'lesion_sensitivity',
    'frame_sensitivity',
    'frame_false_positive_rate',
    'false_alarm_time_fraction',
    'false_alarms_per_minute',
)


@dataclass(frozen=True)
class SubsetMetrics:
    """The metrics of a subset of the test images. Fields are keys of ``parts`` in metrics.json.

    Attributes:
        images: The number of images.
        measures: The values of those ``BREAKDOWN_METRICS`` that are available.
        changes: Each metric's difference from the baseline, if there is one.
    """

    name: str
    images: int
    measures: dict[str, float]
    changes: dict[str, Difference]


def compute_breakdown(
    coco: Coco, evaluation: Evaluation, baseline: Evaluation | None = None
) -> list[SubsetMetrics]:
    """Summarise all images, then each label source if there are several.

    ``coco`` is the ground truth of both evaluations. They use the same resamples, so differences
    are paired. With one source and no ``baseline``, the result is empty.
    """
    indices_by_source = evaluation.matches.ground_truth.group_by_source()
    if len(indices_by_source) == 1:
        return [_summarise_subset(ALL_IMAGES_NAME, evaluation, baseline)] if baseline else []
    summaries = [_summarise_subset(ALL_IMAGES_NAME, evaluation, baseline)]
    for name, indices in indices_by_source.items():
        source_baseline = baseline and _evaluate_subset(coco, baseline, indices)
        source_evaluation = _evaluate_subset(coco, evaluation, indices)
        summaries.append(_summarise_subset(name, source_evaluation, source_baseline))
    return summaries


def _summarise_subset(
    name: str, evaluation: Evaluation, baseline: Evaluation | None
) -> SubsetMetrics:
    resampled, unit_name = evaluation.resampled_metrics, evaluation.metrics['resampling']['unit']
    estimates = {key: get_point_estimate(resampled[key]) for key in BREAKDOWN_METRICS}
    available = {key: value for key, value in estimates.items() if value is not None}
    differences = {
        key: Difference.from_resamples(baseline.resampled_metrics[key], resampled[key], unit_name)
        for key in available
        if baseline and baseline.metrics[key] is not None
    }
    return SubsetMetrics(name, evaluation.metrics['counts']['images'], available, differences)


def _evaluate_subset(coco: Coco, evaluation: Evaluation, image_indices: list[int]) -> Evaluation:
    """Repeat ``evaluation`` on some of its images, in ascending order, with the same settings."""
    ground_truth, ranked = evaluation.matches.ground_truth, evaluation.matches.detections
    # The timestamps may have come from the detections or from `fps`, which are not passed again.
    time_fields = {
        index: {'time': time}
        for video in evaluation.videos
        for index, time in zip(video.image_indices.tolist(), video.timestamps.tolist(), strict=True)
    }
    images = (ground_truth.images[index] | time_fields.get(index, {}) for index in image_indices)
    is_selected = np.isin(ranked.image_indices, image_indices)
    ranked = ranked[is_selected]
    ranked = replace(ranked, image_indices=np.searchsorted(image_indices, ranked.image_indices))
    settings = 'threshold', 'threshold_from', 'iou', 'alarm_seconds'
    return measure_aligned(
        GroundTruth(select_coco_subset(coco, images)),
        AlignedDetections(ranked, screen=evaluation.screen.select_detections(is_selected)),
        fps=None,
        resamples=evaluation.metrics['resampling']['resamples'],
        **{key: evaluation.metrics[key] for key in settings},
    )
