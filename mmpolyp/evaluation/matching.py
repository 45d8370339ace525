"""IoU between detections and ground-truth boxes, and COCO's greedy matching."""

from dataclasses import dataclass

import numpy as np

from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.evaluation.results import RankedDetections
from mmpolyp.utils.errors import MMPolypError

MAX_PAIRS = 50_000_000


@dataclass(frozen=True)
class Overlaps:
    """A sparse IoU matrix: the intersecting (detection, ground-truth box) pairs, of any classes.

    Pairs are sorted by detection, then by descending IoU. For a crowd region, ``ious`` has the
    intersection over the detection's area.
    """

    detection_indices: np.ndarray
    gt_indices: np.ndarray
    ious: np.ndarray

    @classmethod
    def from_boxes(cls, ground_truth: GroundTruth, detections: RankedDetections) -> 'Overlaps':
        """Find the pairs in every image. More than ``MAX_PAIRS`` candidates are an error."""
        gt_counts = np.bincount(ground_truth.image_indices, minlength=len(ground_truth.images))
        pair_counts = gt_counts[detections.image_indices]
        if pair_counts.sum() > MAX_PAIRS:
            raise MMPolypError(
                f'{pair_counts.sum():,} pairs of a detection and a ground-truth box in one image '
                f'exceed the limit of {MAX_PAIRS:,}; drop the lowest-scoring detections'
            )
        detection_indices = np.repeat(np.arange(len(pair_counts)), pair_counts)
        offsets = (np.cumsum(gt_counts) - gt_counts)[detections.image_indices[detection_indices]]
        gt_order = np.argsort(ground_truth.image_indices, kind='stable')
        gt_indices = gt_order[offsets + rank_within_groups(detection_indices)]

        boxes, gt_boxes = detections.xywh[detection_indices], ground_truth.xywh[gt_indices]
        sizes = np.minimum(boxes[:, :2] + boxes[:, 2:], gt_boxes[:, :2] + gt_boxes[:, 2:])
        sizes -= np.maximum(boxes[:, :2], gt_boxes[:, :2])
        intersects = (sizes > 0).all(1)
        detection_indices, gt_indices = detection_indices[intersects], gt_indices[intersects]
        intersections = sizes[intersects].prod(1)
        areas = boxes[intersects, 2:].prod(1)
        unions = areas + gt_boxes[intersects, 2:].prod(1) - intersections
        ious = intersections / np.where(ground_truth.is_crowd[gt_indices], areas, unions)
        order = np.lexsort((-gt_indices, -ious, detection_indices))
        return cls(detection_indices[order], gt_indices[order], ious[order])

    def __getitem__(self, index: np.ndarray) -> 'Overlaps':
        return Overlaps(self.detection_indices[index], self.gt_indices[index], self.ious[index])

    def sort_ignored_last(self, is_ignored: np.ndarray) -> 'Overlaps':
        """Sort each detection's pairs with ignored ground-truth boxes after its other pairs."""
        keys = 2 * self.detection_indices + is_ignored[self.gt_indices]
        return self[np.argsort(keys, kind='stable')]

    def match_greedily(self, detection_count: int, is_crowd: np.ndarray) -> np.ndarray:
        """Match each detection to its first unmatched ground-truth box. Returns indices, or -1."""
        matches = {}
        is_available = [True] * len(is_crowd)
        is_reusable = is_crowd.tolist()  # a crowd region matches any number of detections
        pairs = zip(self.detection_indices.tolist(), self.gt_indices.tolist(), strict=True)
        for detection_index, gt_index in pairs:
            if is_available[gt_index] and detection_index not in matches:
                matches[detection_index] = gt_index
                is_available[gt_index] = is_reusable[gt_index]
        gt_indices = np.full(detection_count, -1)
        gt_indices[list(matches)] = list(matches.values())
        return gt_indices


def rank_within_groups(keys: np.ndarray) -> np.ndarray:
    """Return, for each item, the number of preceding items with the same key."""
    order = np.argsort(keys, kind='stable')
    sorted_keys, ranks = keys[order], np.empty_like(order)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return ranks
