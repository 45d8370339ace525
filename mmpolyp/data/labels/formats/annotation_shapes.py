"""Converting the shapes and tags of CVAT, Label Studio and LabelMe to samples.

An image that is annotated only with points, lines or tags is not a negative frame.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mmpolyp.data.labels.formats.masks.label_map import is_lesion_class
from mmpolyp.data.labels.records import NEGATIVE_NAME_PATTERN, LabelledBox, LabelSet, Sample
from mmpolyp.data.labels.suggested_frames import CHECKED, FrameOrigin
from mmpolyp.structures.boxes import compute_box_iou
from mmpolyp.structures.coco import normalise_class_name
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError, summarise_exception

_DUPLICATE_IOU_THRESHOLD = 0.8  # between a lesion's rectangle and the box of its polygon

NO_AREA_SHAPES = Diagnostic(
    'no-area-shapes',
    Severity.ERROR,
    'Skipped images annotated only with points, lines or tags; draw a box, or tag them "normal"',
)
IGNORED_CLASS_SHAPE = Diagnostic(
    'ignored-class-shape', Severity.WARNING, 'Excluded shapes of an "ignore" or "background" class'
)
ZERO_AREA_SHAPE = Diagnostic(
    'zero-area-shape', Severity.WARNING, 'Excluded points and lines, which have no area'
)


def build_sample(
    image: str,
    shapes: Sequence[LabelledBox | None],
    tags: Sequence[str],
    size: tuple[int, int] | None,
    label_set: LabelSet,
) -> Sample | None:
    """Build the sample for an image, or add a diagnostic to ``label_set`` and return None.

    Args:
        shapes: The image's shapes, with None for each point or line.
        tags: Image-level tags. If there is no box, each must be a word such as "normal".
    """
    # On a suggested frame, the marker must not count as the box of a lesion that has only a point
    # or a tag.
    markers = [shape for shape in shapes if shape and normalise_class_name(shape.name) == CHECKED]
    markers = markers if markers and FrameOrigin.from_file_name(image) else []
    shapes = [shape for shape in shapes if shape not in markers]
    if ignored := [shape for shape in shapes if shape and not is_lesion_class(shape.name)]:
        label_set.diagnostics.append(IGNORED_CLASS_SHAPE.with_path(image))
        if not (shapes := [shape for shape in shapes if shape not in ignored]):
            return None
    boxes = [shape for shape in shapes if shape]
    if not boxes and (shapes or not all(map(NEGATIVE_NAME_PATTERN.fullmatch, tags))):
        label_set.diagnostics.append(NO_AREA_SHAPES.with_path(image))
        return None
    if len(boxes) < len(shapes):
        label_set.diagnostics.append(ZERO_AREA_SHAPE.with_path(image))
    segmented = [box for box in boxes if box.polygons]
    boxes = [box for box in boxes if box.polygons or not _is_duplicate(box, segmented)]
    return Sample(image, boxes, size, is_checked=bool(tags or markers))


def _is_duplicate(rectangle: LabelledBox, segmented: list[LabelledBox]) -> bool:
    """Return whether ``rectangle`` bounds a lesion that also has a polygon."""
    return any(
        box.name == rectangle.name
        and compute_box_iou(rectangle[:4], box[:4]) > _DUPLICATE_IOU_THRESHOLD
        for box in segmented
    )


@contextmanager
def wrap_parse_errors(location: str) -> Iterator[None]:
    """Re-raise the exceptions that a malformed entry causes as MMPolypError with ``location``."""
    try:
        yield
    except KeyError as key:
        raise MMPolypError(f'{location}: missing key {key}') from None
    except ValueError as error:  # the readers' own messages end with the remedy
        raise MMPolypError(f'{location}: {summarise_exception(error, 500)}') from None
    except (TypeError, AttributeError, IndexError, OverflowError) as error:
        raise MMPolypError(f'{location}: {summarise_exception(error)}') from None
