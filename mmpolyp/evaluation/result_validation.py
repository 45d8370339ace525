"""Rejecting detections with wrong ids or a wrong box format, which would score as a bad model.

Each check reinterprets the detections under some hypotheses, and raises an error if one of them
matches far more ground-truth boxes. ``source`` is the file to name in the error.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PureWindowsPath

import numpy as np

from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.evaluation.matching import Overlaps
from mmpolyp.evaluation.results import RankedDetections
from mmpolyp.structures.box_formats import (
    BoxFormat,
    convert_boxes,
    denormalise_boxes,
    is_normalised,
)
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError

MATCH_IOU = 0.5
STRICT_MATCH_IOU = 0.75  # padding shifts a box so little that a large lesion matches at MATCH_IOU
MAX_NORMALISED_VALUE = 2  # a box may extend beyond its image
# The sizes to which detectors resize images.
COMMON_INPUT_SIZES = (224, 256, 320, 352, 384, 416, 448, 512, 608, 640, 768, 800, 896, 1024, 1280)
PADDING_STRIDE = 32  # Ultralytics pads the shorter edge to a multiple of this, or to a square
MIN_POSITIONS_FOR_RESIZE_CHECK = 8  # of lesions; fewer could match one of the sizes by chance
# A hypothesis must match this many times the boxes, this many in all, and a fraction of them.
MIN_MATCH_RATIO = 2
MIN_MATCH_COUNT = 3
MIN_RECALL_FOR_IDS = 0.25
# By IoU threshold. At the lower one, large lesions overlap a box in another format by chance.
MIN_RECALLS_FOR_BOX_FORMAT = {MATCH_IOU: 0.5, STRICT_MATCH_IOU: 0.3}
MIN_WARNING_Z_SCORE = 3  # of the gain in IoU


def check_class_overlap(
    ground_truth: GroundTruth, detections: RankedDetections, source: object
) -> None:
    """Raise an error if no detection has a class that occurs in the ground truth's boxes."""
    labels, gt_labels = set(detections.labels.tolist()), set(ground_truth.labels.tolist())
    if labels and gt_labels and not labels & gt_labels:
        names = [ground_truth.class_names[label] for label in sorted(labels)]
        gt_names = [ground_truth.class_names[label] for label in sorted(gt_labels)]
        raise MMPolypError(
            f'{source}: its boxes are all of the classes {names}, and the ground-truth boxes of '
            f'{gt_names}; check that both files use the same category ids and names'
        )


def check_id_numbering(
    ground_truth: GroundTruth, detections: RankedDetections, source: object
) -> None:
    """Raise an error if a results list's ids are off by one, or are numbers from file names."""
    hypotheses, detections = {}, _select_top_detections(ground_truth, detections)
    shifts = (1, 'lower'), (-1, 'higher')
    if not np.isin(detections.labels, ground_truth.labels).all():
        for shift, direction in shifts:
            cause = f"its category ids seem to start one {direction} than the ground truth's"
            hypotheses[cause] = replace(detections, labels=detections.labels + shift)
    for shift, direction in shifts:
        shifted = detections.image_indices + shift
        if ((shifted >= 0) & (shifted < len(ground_truth.images))).all():
            cause = f"its image ids seem to start one {direction} than the ground truth's"
            hypotheses[cause] = replace(detections, image_indices=shifted)
    if (index_map := _map_ids_to_file_numbers(ground_truth)) is not None:
        remapped = index_map[detections.image_indices]
        if (remapped >= 0).all():
            cause = 'its image ids seem to be the numbers in the file names'
            hypotheses[cause] = replace(detections, image_indices=remapped)
    remedy = 'use the ids of the ground truth'
    _check_hypotheses(
        ground_truth,
        detections,
        hypotheses.items(),
        {MATCH_IOU: MIN_RECALL_FOR_IDS},
        source,
        remedy,
    )


def check_detection_box_format(
    ground_truth: GroundTruth, detections: RankedDetections, source: object
) -> list[Diagnostic]:
    """Raise an error if the boxes are xyxy, cxcywh, normalised, or of resized or padded images.

    Returns:
        A warning if such a format fits significantly better, but not by enough for an error.
    """
    detections = _select_top_detections(ground_truth, detections)
    candidates = _iter_format_candidates(ground_truth, detections)
    hypotheses = ((cause, replace(detections, xywh=xywh)) for cause, xywh in candidates)
    remedy = f'a bbox is {BoxFormat.XYWH.value} in pixels of the original image'
    return _check_hypotheses(
        ground_truth, detections, hypotheses, MIN_RECALLS_FOR_BOX_FORMAT, source, remedy
    )


def _iter_format_candidates(
    ground_truth: GroundTruth, detections: RankedDetections
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each possible box format as a cause, and the boxes converted from it to xywh."""
    images = (ground_truth.images[index] for index in detections.image_indices.tolist())
    sizes = np.reshape([(i.get('width') or 1, i.get('height') or 1) for i in images], (-1, 2))
    boxes, unit = detections.xywh, ''
    if is_normalised(boxes, MAX_NORMALISED_VALUE):
        boxes, unit = denormalise_boxes(boxes, sizes), ' in fractions of the image'
        yield f'its boxes seem to be{unit}', boxes
    elif _count_lesion_positions(ground_truth) >= MIN_POSITIONS_FOR_RESIZE_CHECK:
        for description, restored in _iter_restored_boxes(boxes, sizes):
            yield f'its boxes seem to be those of images {description}', restored

    from_xyxy = convert_boxes(boxes, BoxFormat.XYXY, BoxFormat.XYWH)
    if (from_xyxy[:, 2:] >= 0).all():
        yield f'its boxes seem to be corners{unit}', from_xyxy
    from_cxcywh = convert_boxes(boxes, BoxFormat.CXCYWH, BoxFormat.XYWH)
    if (from_cxcywh[:, :2] >= -from_cxcywh[:, 2:] / 4).all():  # no box is far outside the image
        yield f'its boxes seem to start with centres{unit}', from_cxcywh


def _iter_restored_boxes(boxes: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each usual way to resize and pad images of ``sizes``, and ``boxes`` with it undone."""

    def remove_padding(padding: np.ndarray) -> np.ndarray:
        return boxes - np.pad(padding / 2, ((0, 0), (0, 2)))

    longer_edges = sizes.max(1, keepdims=True)
    yield 'padded to a square', remove_padding(longer_edges - sizes)
    for size in COMMON_INPUT_SIZES:
        scale = size / longer_edges
        padding = size - np.round(sizes * scale)
        yield f'resized to {size}x{size}', denormalise_boxes(boxes, sizes) / size
        yield f'resized to a longer edge of {size}', boxes / scale
        yield f'resized and padded to {size}x{size}', remove_padding(padding) / scale
        yield (
            f'resized to {size} and padded to a multiple of {PADDING_STRIDE}',
            remove_padding(padding % PADDING_STRIDE) / scale,
        )


def _select_top_detections(
    ground_truth: GroundTruth, detections: RankedDetections
) -> RankedDetections:
    """Keep two per ground-truth box. Among low scores, some match any hypothesis by chance."""
    return detections[: 2 * len(ground_truth.labels)]


def _count_lesion_positions(ground_truth: GroundTruth) -> int:
    """Count the distinct boxes on a grid of a median box's size, since a video repeats them."""
    if not len(boxes := ground_truth.xywh):
        return 0
    return len(np.unique(boxes // max(np.median(boxes[:, 2:]), 1), axis=0))


def _check_hypotheses(
    ground_truth: GroundTruth,
    detections: RankedDetections,
    hypotheses: Iterable[tuple[str, RankedDetections]],
    min_recall_by_iou: dict[float, float],
    source: object,
    remedy: str,
) -> list[Diagnostic]:
    """Raise an error if one of ``hypotheses``, each a cause and its detections, is far better.

    Returns:
        A warning if it raises the IoUs significantly, by a paired test.
    """
    results = ((cause, _compute_best_ious(ground_truth, x)) for cause, x in hypotheses)
    if not (best := max(results, key=lambda result: np.square(result[1]).sum(), default=None)):
        return []
    cause, ious = best
    original_ious = _compute_best_ious(ground_truth, detections)
    for iou, min_recall in min_recall_by_iou.items():
        count, original_count = (int((x > iou).sum()) for x in (ious, original_ious))
        min_count = max(min_recall * len(ground_truth.labels), MIN_MATCH_COUNT)
        if count >= max(MIN_MATCH_RATIO * original_count, min_count):
            raise MMPolypError(
                f'{source}: {cause}: {count:,} ground-truth boxes match that way, and '
                f'{original_count:,} as written; {remedy}'
            )
    gains = ious - original_ious
    if gains.sum() <= MIN_WARNING_Z_SCORE * np.linalg.norm(gains):
        return []
    message = (
        f'Check {source}: {cause}: the mean IoU is {ious.mean():.2f} that way, and '
        f'{original_ious.mean():.2f} as written; {remedy}.'
    )
    return [Diagnostic('suspect-box-format', Severity.WARNING, message)]


def _map_ids_to_file_numbers(ground_truth: GroundTruth) -> np.ndarray | None:
    """For each image, find the index of the image whose file stem is its id, or -1.

    Returns None if no stem is a number.
    """
    images = ground_truth.images
    stems = {name: PureWindowsPath(name).stem for name in {image['file_name'] for image in images}}
    index_by_number = {
        stem.lstrip('0'): index
        for index, image in enumerate(images)
        if (stem := stems[image['file_name']]).isdigit()
    }
    if not index_by_number:
        return None
    return np.array([index_by_number.get(str(image['id']).lstrip('0'), -1) for image in images])


def _compute_best_ious(ground_truth: GroundTruth, detections: RankedDetections) -> np.ndarray:
    """Return each ground-truth box's highest IoU with a detection of its class."""
    pairs = Overlaps.from_boxes(ground_truth, detections)
    same_class = detections.labels[pairs.detection_indices] == ground_truth.labels[pairs.gt_indices]
    best_ious = np.zeros(len(ground_truth.labels))
    np.maximum.at(best_ious, pairs.gt_indices[same_class], pairs.ious[same_class])
    return best_ious
