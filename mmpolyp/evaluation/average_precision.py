"""COCO mean average precision (mAP), on the data and on all bootstrap resamples at once."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.sparse import csr_array, vstack

from mmpolyp.evaluation.bootstrap import Bootstrap, compute_nanmean
from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.evaluation.matching import Overlaps, rank_within_groups
from mmpolyp.evaluation.results import RankedDetections
from mmpolyp.utils.progress import track_progress

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
AREA_RANGES = {
    'all': (0, 1e10),
    'small': (0, 32**2),
    'medium': (32**2, 96**2),
    'large': (96**2, 1e10),
}
MAX_DETECTIONS = 100  # per class and image
RESAMPLE_BLOCK_SIZE = 16  # small enough to stay in the CPU cache


class AveragePrecision:
    """COCO's box AP, equal to that of pycocotools.

    Attributes:
        ap_by_area: For each of ``area_names``, AP as ``(classes, IoU thresholds, 1 + resamples)``.
        precision_curves: For each label with boxes, the precision at IoU 0.5 and at each of
            ``RECALL_THRESHOLDS``.
    """

    def __init__(
        self,
        ground_truth: GroundTruth,
        detections: RankedDetections,
        overlaps: Overlaps,
        bootstrap: Bootstrap,
        area_names: Sequence[str] = tuple(AREA_RANGES),
    ) -> None:
        class_count, gt_labels = len(ground_truth.class_names), ground_truth.labels
        shape = class_count, len(IOU_THRESHOLDS), bootstrap.weights.shape[1]
        self.ap_by_area = {name: np.full(shape, np.nan) for name in area_names}
        self.precision_curves: dict[int, np.ndarray] = {}
        groups = detections.image_indices * class_count + detections.labels
        is_kept = rank_within_groups(groups) < MAX_DETECTIONS
        same_class = detections.labels[overlaps.detection_indices] == gt_labels[overlaps.gt_indices]
        overlaps = overlaps[same_class & is_kept[overlaps.detection_indices]]
        areas, gt_areas = detections.xywh[:, 2:].prod(1), ground_truth.areas
        clusters = bootstrap.cluster_indices[detections.image_indices]

        settings = list(product(area_names, range(len(IOU_THRESHOLDS))))
        for area_name, iou_index in track_progress(settings, 'Average precision'):
            min_area, max_area = AREA_RANGES[area_name]
            is_target = ~ground_truth.is_crowd & (gt_areas >= min_area) & (gt_areas <= max_area)
            if not is_target.any():
                continue
            pairs = overlaps[overlaps.ious >= IOU_THRESHOLDS[iou_index]]
            # A detection matches an ignored box only if no other box is available.
            pairs = pairs.sort_ignored_last(~is_target)
            matches = pairs.match_greedily(len(areas), ground_truth.is_crowd)
            is_in_range = (areas >= min_area) & (areas <= max_area)
            is_counted = is_kept & np.where(matches >= 0, is_target[matches], is_in_range)
            for label in np.unique(gt_labels[is_target]).tolist():
                selected = is_counted & (detections.labels == label)
                gt_counts = bootstrap.compute_sum(
                    ground_truth.image_indices[is_target & (gt_labels == label)]
                )
                curves = _compute_precision_curves(
                    matches[selected] >= 0, clusters[selected], gt_counts, bootstrap.weights
                )
                ap = np.where(gt_counts > 0, curves.mean(1), np.nan)
                self.ap_by_area[area_name][label, iou_index] = ap
                if (area_name, iou_index) == ('all', 0):
                    self.precision_curves[label] = curves[0]

    def compute_metrics(self) -> dict[str, np.ndarray]:
        """Return resampled AP, AP50, AP75 and the AP of each area range, over all classes."""
        area_metrics = {
            f'AP_{name}': compute_nanmean(ap.mean(1))
            for name, ap in self.ap_by_area.items()
            if name != 'all'
        }
        return self.average_over_classes(slice(None)) | area_metrics

    def average_over_classes(self, labels: slice) -> dict[str, np.ndarray]:
        """Return resampled AP, AP50 and AP75, averaged over the ``labels`` that have boxes."""
        ap = self.ap_by_area['all'][labels]
        per_class = {'AP': ap.mean(1), 'AP50': ap[:, 0], 'AP75': ap[:, 5]}
        return {name: compute_nanmean(values) for name, values in per_class.items()}


def _compute_precision_curves(
    is_tp: np.ndarray, clusters: np.ndarray, gt_counts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Compute interpolated precision, of shape ``(1 + resamples, RECALL_THRESHOLDS)``.

    Precision peaks only at the end of a run of true positives. So each segment (a run of false
    positives, and the true positives after it) is first summed by cluster, and a resample costs
    one step per segment instead of one per detection.

    Args:
        is_tp, clusters: For each detection by descending score, whether it is a true positive,
            and its row of ``weights``.
        gt_counts: The resampled number of ground-truth boxes.
    """
    segment_ends = np.flatnonzero(is_tp & ~np.append(is_tp[1:], False))
    if not len(segment_ends):
        return np.zeros((len(gt_counts), len(RECALL_THRESHOLDS)))
    segments = np.repeat(np.arange(len(segment_ends)), np.diff(segment_ends, prepend=-1))
    is_tp, clusters = is_tp[: len(segments)], clusters[: len(segments)]
    # A sentinel segment with precision 0 serves the recalls that are never reached.
    shape = len(segment_ends) + 1, len(weights)
    # Counts by segment and cluster: the rows of true positives, then those of all detections.
    counts = vstack(
        [
            csr_array((np.ones(len(rows), np.int32), (rows, columns)), shape)
            for rows, columns in ((segments[is_tp], clusters[is_tp]), (segments, clusters))
        ],
        format='csr',
    )

    # The minimum true positives for each recall, rounded as `tp / gt_count >= recall` rounds.
    totals = np.maximum(gt_counts, 1)[:, None]
    min_tp = np.round(RECALL_THRESHOLDS * totals).astype(int)
    min_tp += min_tp / totals < RECALL_THRESHOLDS

    peaks = []
    for start in range(0, len(gt_counts), RESAMPLE_BLOCK_SIZE):
        block = slice(start, start + RESAMPLE_BLOCK_SIZE)
        sums = (counts @ weights[:, block]).reshape(2, shape[0], -1).cumsum(1, np.int32)
        tp, detection_counts = sums.transpose(0, 2, 1).copy()
        precision = tp / np.maximum(detection_counts, 1)
        precision[:, -1], tp[:, -1] = 0, totals.max()
        # The offsets make the flattened rows ascending, so that one search serves all of them.
        offsets = np.arange(len(tp))[:, None] * (totals.max() + 1)
        starts = np.searchsorted((tp + offsets).ravel(), (min_tp[block] + offsets).ravel())
        peaks.append(np.maximum.reduceat(precision.ravel(), starts).reshape(len(tp), -1))
    return np.maximum.accumulate(np.concatenate(peaks)[:, ::-1], 1)[:, ::-1]
