"""Merging the labels that several files or annotators give for one image."""

from collections.abc import Iterable

from mmpolyp.data.io.images import read_image_size
from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.records import DEFAULT_CLASS, LabelledBox, LabelSet, Sample
from mmpolyp.data.labels.suggested_frames import accept_if_checked, remove_marker_classes
from mmpolyp.data.video.reader import is_video_file
from mmpolyp.structures.boxes import compute_box_iou
from mmpolyp.structures.coco import normalise_class_name
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.structures.provenance import PERSON
from mmpolyp.utils.errors import MMPolypError

_MATCH_IOU_THRESHOLD = 0.5  # between two labels of one lesion

OVERRIDDEN_NEGATIVE = Diagnostic(
    'overridden-negative',
    Severity.WARNING,
    'Used the boxes of one label for images that another label marks as negative',
)
CONFLICTING_LABELS = Diagnostic(
    'conflicting-labels',
    Severity.ERROR,
    'Skipped images with conflicting labels; remove one label, or select a format with --format',
)


def merge_samples(tree: FileTree, samples: Iterable[Sample], label_set: LabelSet) -> list[Sample]:
    """Return one sample for each image, without unchecked suggested frames.

    Of labels that agree, the first is kept. A label with boxes overrides a negative one. Images
    with conflicting labels are skipped.

    Raises:
        MMPolypError: If over a fifth of the images with two positive labels have a conflict.
    """
    merged: dict[tuple, Sample] = {}
    compared, conflicts = set(), {}
    for sample in samples:
        if not accept_if_checked(sample, label_set):
            continue
        is_video_frame = sample.frame_id is not None and is_video_file(sample.image)
        key = (sample.image, sample.frame_id if is_video_frame else None)
        first = merged.setdefault(key, sample)
        if first is sample:
            continue
        if first.split and sample.split and first.split != sample.split:
            merged[(*key, sample.split)] = sample  # the splitter handles it like any duplicate
            continue
        first.split = first.split or sample.split
        if first.boxes and sample.boxes:
            compared.add(key)
            if not _has_same_boxes(tree, first, sample):
                conflicts[key] = sample.image
            elif sample.provenance.labelled_by != PERSON:  # the first format may not state it
                first.mark_model_labelled()
        elif first.boxes or sample.boxes:
            label_set.diagnostics.append(OVERRIDDEN_NEGATIVE.with_path(sample.image))
            if sample.boxes:
                first.boxes, first.size = sample.boxes, sample.size
                first.provenance = sample.provenance
    if len(conflicts) > len(compared) / 5:
        raise MMPolypError(
            f'{tree.get_path(min(conflicts.values()))} has conflicting labels, like '
            f'{len(conflicts)} of {len(compared)} images ({label_set.layout}); remove one set of '
            'labels, or select one with --format'
        )
    for key, image in conflicts.items():
        label_set.diagnostics.append(CONFLICTING_LABELS.with_path(image))
        del merged[key]
    label_set.classes = remove_marker_classes(label_set.classes)
    return list(merged.values())


def _has_same_boxes(tree: FileTree, first: Sample, second: Sample) -> bool:
    try:
        size = read_image_size(tree.get_path(first.image))
    except MMPolypError:
        size = max(first.size or (1, 1), second.size or (1, 1))
    first_boxes, second_boxes = _rescale_boxes(first, size), _rescale_boxes(second, size)
    return _is_subset(first_boxes, second_boxes) and _is_subset(second_boxes, first_boxes)


def _rescale_boxes(sample: Sample, size: tuple[int, int]) -> list[LabelledBox]:
    width, height = sample.size if sample.size and min(sample.size) > 0 else size
    return [box.rescale(size[0] / width, size[1] / height) for box in sample.boxes]


def _is_subset(boxes: list[LabelledBox], others: list[LabelledBox]) -> bool:
    """Return whether each non-degenerate box matches one of ``others``."""
    valid_boxes = (box for box in boxes if not box.is_degenerate)
    return all(any(_is_same_lesion(box, other) for other in others) for box in valid_boxes)


def _is_same_lesion(box: LabelledBox, other: LabelledBox) -> bool:
    """Compare by IoU and class. A class name that a reader generated matches any class."""
    names = {normalise_class_name(box.name), normalise_class_name(other.name)}
    declared = {name for name in names if name != DEFAULT_CLASS and not name.startswith('class ')}
    return len(declared) < 2 and compute_box_iou(box[:4], other[:4]) > _MATCH_IOU_THRESHOLD
