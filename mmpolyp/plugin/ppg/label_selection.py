"""Pseudo-label filtering: which detections are kept, and which frames are used for training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torchvision.ops import box_iou, clip_boxes_to_image

from mmpolyp.plugin.datasets.polygons import fit_polygon_to_box, format_coco_polygon
from mmpolyp.plugin.ppg.fusion import FrameDetections
from mmpolyp.plugin.ppg.memory import PPGMemoryBank

OUTCOMES = ('candidates', 'kept', 'relabelled')
# A rejected detection with a higher IoU with a pseudo-label counts as part of the same lesion.
COVERAGE_IOU_THRESHOLD = 0.1
# The thresholds rise linearly as the fraction of frames without a candidate crosses this range.
EMPTY_FRACTION_RANGE = (0.25, 0.75)


@dataclass
class PseudoLabelledFrame:
    """The result of filtering the detections of one unlabelled image.

    Attributes:
        record: The image and its pseudo-labels, as an mmdet data record.
        is_ambiguous: Whether the image may contain a lesion that has no pseudo-label.
        counts: Number of detections by (outcome, label), for each of ``OUTCOMES``.
    """

    record: dict
    is_ambiguous: bool
    counts: Counter[tuple[str, int]]


@dataclass(frozen=True)
class PseudoLabelSelector:
    """The thresholds that filter an image's detections into pseudo-labels.

    ``PPGHook`` and ``Extensions`` document them, with ``ambiguous_thr`` as ``doubt_thr``,
    ``negative_thr`` as ``clean_thr``, and ``max_negative_thr`` as ``most_clean_thr``.
    """

    score_thr: float
    similarity_thr: float | None
    ambiguous_thr: float
    negative_thr: float
    strict_thr: float | None = None
    max_negative_thr: float = 1.0

    def adapt_thresholds(self, pool: Sequence[FrameDetections]) -> 'PseudoLabelSelector':
        """Return a selector whose score thresholds rise with the fraction of empty frames.

        A frame is empty if it has no score above ``score_thr``. In a mostly negative pool, a
        detection with a medium score is nearly always a false positive, and its frame is a hard
        negative.
        """
        if self.strict_thr is None or not pool:
            return self
        empty_fraction = np.mean([not (frame.scores > self.score_thr).any() for frame in pool])
        max_increase = max(self.strict_thr - self.score_thr, 0)
        increase = float(np.interp(empty_fraction, EMPTY_FRACTION_RANGE, (0, max_increase)))
        return PseudoLabelSelector(
            self.score_thr + increase,
            self.similarity_thr,
            self.ambiguous_thr + increase,
            self.negative_thr + increase,
            self.strict_thr,
            self.max_negative_thr,
        )

    def __call__(
        self, detections: FrameDetections, memory: PPGMemoryBank | None
    ) -> PseudoLabelledFrame:
        """Filter ``detections`` by score; with ``memory``, filter and relabel by prototype too."""
        boxes = clip_boxes_to_image(detections.boxes, detections.shape)
        scores, labels = detections.scores, detections.labels
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        keep = is_candidate = (scores > self.score_thr) & has_area
        if memory is not None and self.similarity_thr is not None:
            similarities, labels = memory.classify(detections.features)
            keep = is_candidate & (similarities > self.similarity_thr)

        # A rejected detection with a medium score may be a lesion, which training on this frame
        # would treat as background.
        is_covered = (box_iou(boxes, boxes[keep]) > COVERAGE_IOU_THRESHOLD).any(1)
        threshold = (
            self.ambiguous_thr if keep.any() else min(self.negative_thr, self.max_negative_thr)
        )
        is_ambiguous = bool(((scores > threshold) & ~is_covered).any())

        counts = Counter(
            ('candidates', label) for label in detections.labels[is_candidate].tolist()
        )
        counts.update(('kept', label) for label in labels[keep].tolist())
        is_relabelled = keep & (labels != detections.labels)
        counts.update(('relabelled', label) for label in labels[is_relabelled].tolist())

        record = make_record(replace(detections, labels=labels), keep.nonzero()[:, 0].tolist())
        return PseudoLabelledFrame(record, is_ambiguous, counts)


def make_record(detections: FrameDetections, indices: Sequence[int]) -> dict:
    """Return an mmdet data record whose instances are the detections with these ``indices``."""
    boxes = clip_boxes_to_image(detections.boxes, detections.shape)
    instances = []
    for index in indices:
        instance = {
            'bbox': boxes[index].tolist(),
            'bbox_label': int(detections.labels[index]),
            'score': float(detections.scores[index]),
            'ignore_flag': 0,
        }
        if detections.outlines is not None:
            polygon = fit_polygon_to_box(detections.outlines[index].numpy(), instance['bbox'])
            instance['mask'] = format_coco_polygon(polygon)
        instances.append(instance)
    height, width = detections.shape
    return dict(img_path=detections.path, height=height, width=width, instances=instances)


def select_training_records(
    frames: Sequence[PseudoLabelledFrame], negative_ratio: float
) -> list[dict]:
    """Select all unambiguous positive frames, and up to ``negative_ratio`` negatives for each."""
    records = [frame.record for frame in frames if not frame.is_ambiguous]
    positives = [record for record in records if record['instances']]
    negatives = [record for record in records if not record['instances']]
    return positives + negatives[: int(negative_ratio * len(positives))]


def compute_repeat_factors(records: Sequence[dict], balance: float) -> list[float]:
    """Compute class-balancing sampling weights: LVIS's repeat factors (Gupta et al., 2019).

    A record's factor is ``(frame count of the commonest class / frame count of the record's rarest
    class) ** balance``, and 1 for a negative frame.
    """
    label_sets = [
        {instance['bbox_label'] for instance in record['instances']} for record in records
    ]
    frame_counts = Counter(label for labels in label_sets for label in labels)
    max_count = max(frame_counts.values(), default=1)
    rarest_counts = [
        min((frame_counts[label] for label in labels), default=max_count) for labels in label_sets
    ]
    return [(max_count / count) ** balance for count in rarest_counts]


def format_outcome_counts(frames: Sequence[PseudoLabelledFrame], classes: Sequence[str]) -> str:
    """Format the number of detections with each of ``OUTCOMES``, by class, for the log."""
    counts: Counter[tuple[str, int]] = sum((frame.counts for frame in frames), Counter())
    return '; '.join(
        f'{name}: ' + ', '.join(f'{counts[outcome, label]} {outcome}' for outcome in OUTCOMES)
        for label, name in enumerate(classes)
    )
