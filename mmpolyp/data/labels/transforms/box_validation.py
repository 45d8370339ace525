"""Validating boxes against their images, and repairing them: rescale, clip, deduplicate."""

import unicodedata
from collections import Counter

from mmpolyp.data.io.images import ImageHeader, read_image_header
from mmpolyp.data.labels.records import (
    DEFAULT_CLASS,
    MAX_DEGENERATE_SIZE,
    NORMALISED_SIZE,
    UNUSABLE_MASK,
    LabelledBox,
    LabelSet,
    Polygons,
    Sample,
)
from mmpolyp.data.labels.transforms.orientation import apply_exif_orientations
from mmpolyp.data.splits.splitter import UNREADABLE_IMAGE
from mmpolyp.structures.box_formats import check_box_format
from mmpolyp.structures.boxes import MIN_MASK_IOU, compute_box_iou
from mmpolyp.structures.coco import normalise_class_name
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.threads import map_in_threads

_MIN_INSIDE_FRACTION = 0.7  # of a box's area; with less inside the image, it counts as invalid
_ASPECT_RATIO_TOLERANCE = 0.02

BOX_OUTSIDE_IMAGE = Diagnostic(
    'box-outside-image', Severity.WARNING, 'Dropped boxes outside their image'
)
BOX_FAR_OUT_OF_BOUNDS = Diagnostic(
    'box-far-out-of-bounds', Severity.WARNING, 'Clipped boxes that extend far outside their image'
)
REVERSED_BOX = Diagnostic('reversed-box', Severity.WARNING, 'Swapped the corners of reversed boxes')
CLIPPED_BOX = Diagnostic('clipped-box', Severity.WARNING, 'Clipped boxes to their image')
DEGENERATE_BOX = Diagnostic(
    'degenerate-box',
    Severity.WARNING,
    f'Dropped degenerate boxes with a width or height of at most {MAX_DEGENERATE_SIZE} pixels',
)
DUPLICATE_BOX = Diagnostic('duplicate-box', Severity.WARNING, 'Dropped duplicate boxes')
RESCALED_BOXES = Diagnostic(
    'rescaled-boxes', Severity.WARNING, 'Rescaled boxes to the size of their image'
)
ASPECT_RATIO_MISMATCH = Diagnostic(
    'aspect-ratio-mismatch',
    Severity.ERROR,
    'Skipped images whose aspect ratio differs from that in their labels, as after cropping or '
    'padding; use the images that were labelled',
)
NO_VALID_BOXES = Diagnostic(
    'no-valid-boxes', Severity.ERROR, 'Skipped images whose boxes were all dropped'
)
UNLISTED_CLASS = Diagnostic(
    'unlisted-class', Severity.INFO, 'Found classes that are in no class list'
)
MERGED_CLASS_SPELLING = Diagnostic(
    'merged-class-spelling', Severity.WARNING, 'Merged the spellings of a class'
)


def repair_labels(label_set: LabelSet) -> None:
    """Repair ``label_set`` in place, and drop the samples that cannot be repaired.

    Afterwards each sample has its image's actual size, and valid boxes in pixels within it.

    Raises:
        MMPolypError: If the boxes follow another coordinate convention than their format's.
    """
    _normalise_class_names(label_set)
    align_with_images(label_set)
    box_count = sum(len(sample.boxes) for sample in label_set.samples)
    label_set.samples = [s for s in label_set.samples if _repair_boxes(s, label_set.diagnostics)]
    _check_invalid_box_count(label_set, box_count)


def align_with_images(label_set: LabelSet) -> None:
    """Convert each sample's boxes to the pixels of its image, and set its actual size, in place.

    A sample is dropped if its image is unreadable, or has another aspect ratio than its labels.
    """

    def read_header(sample: Sample) -> ImageHeader | None:
        try:
            return read_image_header(label_set.get_path(sample.image))
        except MMPolypError:
            return None

    samples, diagnostics = label_set.samples, label_set.diagnostics
    results = zip(samples, map_in_threads(read_header, samples, 'Checking images'), strict=True)
    headers = {sample: header for sample, header in results if header}
    diagnostics += UNREADABLE_IMAGE.with_paths(s.image for s in samples if s not in headers)
    apply_exif_orientations(label_set, headers)
    label_set.samples = [
        sample for sample in headers if _rescale_sample(sample, headers[sample].size, diagnostics)
    ]
    rows = [(*box[:4], *headers[s].size) for s in label_set.samples for box in s.boxes]
    check_box_format(rows, label_set.root)


def _check_invalid_box_count(label_set: LabelSet, box_count: int) -> None:
    """Raise an error if over a fifth of the boxes, and over two, were reversed or out of bounds."""
    paths = [
        diagnostic.path
        for kind in (BOX_OUTSIDE_IMAGE, BOX_FAR_OUT_OF_BOUNDS, REVERSED_BOX)
        for diagnostic in label_set.diagnostics
        if diagnostic.code == kind.code
    ]
    if len(paths) > max(2, box_count / 5):
        raise MMPolypError(
            f'{label_set.get_path(paths[0])}: its box, like {len(paths)} of {box_count}, '
            f'is reversed or outside the image; the coordinates are not in the order of '
            f'{label_set.layout}, so convert them'
        )


def _normalise_class_names(label_set: LabelSet) -> None:
    """Merge names such as "Polyp" and "polyp " into the listed or else the commonest spelling."""
    counts = Counter(box.name for sample in label_set.samples for box in sample.boxes)
    spellings: dict[str, str] = {}
    new_names = {}
    for name in label_set.classes + [name for name, _ in counts.most_common()]:
        normalised = ' '.join(unicodedata.normalize('NFKC', name).split())
        if not normalised:
            raise MMPolypError(f'{label_set.root}: one of the classes has an empty name')
        new_names[name] = spellings.setdefault(normalise_class_name(name), normalised)
    listed = dict.fromkeys(new_names[name] for name in label_set.classes)
    unlisted = sorted(set(spellings.values()) - listed.keys())
    if listed:
        label_set.diagnostics += UNLISTED_CLASS.with_details(unlisted)
    label_set.classes = [*listed, *unlisted] or [DEFAULT_CLASS]
    if changes := [f'{old!r} to {new!r}' for old, new in new_names.items() if old != new]:
        label_set.diagnostics += MERGED_CLASS_SPELLING.with_details(changes)
        for sample in label_set.samples:
            sample.boxes = [box._replace(name=new_names[box.name]) for box in sample.boxes]


def _compute_bounds(polygons: Polygons) -> tuple[float, float, float, float]:
    coordinates = sum(polygons, ())
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def _compute_inside_fraction(start: float, end: float, size: int) -> float:
    """Return the fraction of the interval ``[start, end]`` that is within ``[0, size]``."""
    return (min(end, size) - max(start, 0)) / max(end - start, 1)


def _rescale_sample(sample: Sample, size: tuple[int, int], diagnostics: list[Diagnostic]) -> bool:
    """Rescale the boxes to an image of ``size``, and return whether that is possible."""
    width, height = size
    reference_size = sample.size if sample.size and min(sample.size) > 0 and sample.boxes else size
    scale_x, scale_y = width / reference_size[0], height / reference_size[1]
    if reference_size not in (size, NORMALISED_SIZE):
        detail = f'{width}x{height} labelled as {reference_size[0]}x{reference_size[1]}'
        if abs(scale_x / scale_y - 1) > _ASPECT_RATIO_TOLERANCE:
            diagnostics.append(ASPECT_RATIO_MISMATCH.with_path(sample.image, detail))
            return False
        diagnostics.append(RESCALED_BOXES.with_path(sample.image, detail))
    sample.boxes, sample.size = [box.rescale(scale_x, scale_y) for box in sample.boxes], size
    return True


def _repair_boxes(sample: Sample, diagnostics: list[Diagnostic]) -> bool:
    """Repair the boxes of an aligned sample, and return whether it is still usable."""
    width, height = sample.size or (0, 0)
    boxes: dict[LabelledBox, None] = {}  # an ordered set
    for box in sample.boxes:
        if box.polygons and compute_box_iou(box[:4], _compute_bounds(box.polygons)) < MIN_MASK_IOU:
            box = box._replace(polygons=())
            diagnostics.append(UNUSABLE_MASK.with_path(sample.image))
        x1, y1, x2, y2 = box[:4]
        diagnostic = None
        if x1 > x2 or y1 > y2:
            (x1, x2), (y1, y2), diagnostic = sorted((x1, x2)), sorted((y1, y2)), REVERSED_BOX
        if min(x1, y1, width - x2, height - y2) < -1:  # one pixel outside is a rounding error
            inside_x = _compute_inside_fraction(x1, x2, width)
            inside_y = _compute_inside_fraction(y1, y2, height)
            is_far_outside = inside_x * inside_y < _MIN_INSIDE_FRACTION
            diagnostic = diagnostic or (BOX_FAR_OUT_OF_BOUNDS if is_far_outside else CLIPPED_BOX)
        x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
        box = LabelledBox(round(x1, 2), round(y1, 2), round(x2, 2), round(y2, 2), *box[4:])
        if x1 > x2 or y1 > y2:
            diagnostic = BOX_OUTSIDE_IMAGE
        elif box.is_degenerate:
            diagnostic = DEGENERATE_BOX
        elif box in boxes:
            diagnostic = DUPLICATE_BOX
        else:
            boxes[box] = None
        if diagnostic:
            diagnostics.append(diagnostic.with_path(sample.image))
    if sample.boxes and not boxes:
        diagnostics.append(NO_VALID_BOXES.with_path(sample.image))
        return False
    sample.boxes = list(boxes)
    return True
