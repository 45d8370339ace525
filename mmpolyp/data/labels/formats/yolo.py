"""YOLO text labels: a class index, then a box or a polygon in normalised coordinates."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.files.paths import get_directory
from mmpolyp.data.labels.formats.class_lists import ClassList, ClassListFinder
from mmpolyp.data.labels.formats.text import parse_number, parse_rows, split_fields
from mmpolyp.data.labels.records import (
    DEFAULT_CLASS,
    NORMALISED_SIZE,
    LabelledBox,
    LabelSet,
    Sample,
)
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.progress import track_progress

_VALID_HEADERS = ('xywh', 'xywidthheight', 'cxcywh', 'xcycwh', 'xcenterycenterwidthheight')
_MAX_COORDINATE = 1.5  # a point may be slightly outside the image
_MIN_KEYPOINT_ROWS = 10  # to conclude that rows are boxes with keypoints, and not polygons
_MAX_CONCATENATED_BOXES = 6  # per image
_NO_CLASS_LIST = ClassList('', {})

GENERATED_CLASS_NAME = Diagnostic(
    'generated-class-name',
    Severity.WARNING,
    'Generated class names, because there is no data.yaml or classes.txt',
)
ONE_BASED_CLASSES = Diagnostic(
    'one-based-classes', Severity.WARNING, 'Interpreted the class indices as starting at 1'
)

BoxesByFile = dict[str, list[LabelledBox]]


def read_yolo(
    tree: FileTree, pairs: Sequence[tuple[str, str]], label_set: LabelSet
) -> list[Sample]:
    """Read a sample for each ``(image, label file)``, with the class names of its own export."""
    find_class_list = cache(ClassListFinder(tree).find)
    pairs_by_class_list = defaultdict(list)
    for image, file in pairs:
        class_list = find_class_list(get_directory(file)) or _NO_CLASS_LIST
        pairs_by_class_list[class_list].append((image, file))
    samples = []
    for class_list, export_pairs in pairs_by_class_list.items():
        files = track_progress([file for _, file in export_pairs], 'Reading labels')
        boxes_by_file = {file: _read_boxes(tree, file, class_list) for file in files}
        _check_no_extra_columns(tree, boxes_by_file)
        _check_no_concatenated_rows(tree, boxes_by_file)
        used_indices = {int(box.name) for boxes in boxes_by_file.values() for box in boxes}
        class_names = _resolve_class_names(tree, class_list, used_indices, label_set)
        label_set.classes += class_names.values()
        for image, file in export_pairs:
            if not used_indices <= class_names.keys():
                _read_boxes(tree, file, class_list, class_names)  # raises with the line number
            boxes = [box._replace(name=class_names[int(box.name)]) for box in boxes_by_file[file]]
            samples.append(Sample(image, boxes, NORMALISED_SIZE))
    return samples


def _read_boxes(
    tree: FileTree, file: str, class_list: ClassList, class_names: dict[int, str] | None = None
) -> list[LabelledBox]:
    """Read rows of ``class cx cy w h`` or ``class x1 y1 x2 y2 x3 y3 ...``.

    Each box's ``name`` is its class index, which must be in ``class_names`` if that is passed.
    """
    boxes = []

    def parse_row(line: str) -> None:
        index, *values = map(parse_number, split_fields(line))
        if len(values) == 4 + class_list.keypoint_column_count:
            values = values[:4]
        if index < 0 or index % 1 or len(values) < 4 or len(values) % 2:
            hint = ', with extra columns such as a score' if len(values) > 4 else ''
            raise ValueError(f'expected "class cx cy width height", found {line!r:.60}{hint}')
        if class_names and index not in class_names:
            raise ValueError(
                f'class {index:g} is not listed; the last index in {class_list.file} is '
                f'{max(class_names)}'
            )
        if max(values) > _MAX_COORDINATE:
            hint = '; check for an extra column' if max(values[:4]) <= _MAX_COORDINATE else ''
            raise ValueError(f'YOLO coordinates must be in [0, 1], found {max(values):g}{hint}')
        xs, ys = values[::2], values[1::2]
        if len(values) == 4:
            xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
        polygons = (tuple(values),) if len(values) > 4 else ()
        corners = min(xs), min(ys), max(xs), max(ys)
        boxes.append(LabelledBox(*corners, str(int(index)), polygons=polygons))

    parse_rows(tree, file, parse_row, _VALID_HEADERS)
    return boxes


def _check_no_extra_columns(tree: FileTree, boxes_by_file: BoxesByFile) -> None:
    """Reject rows of one length that may be boxes with extra columns. Polygons vary in length."""
    rows = {
        box.polygons[0] if box.polygons else () for boxes in boxes_by_file.values() for box in boxes
    }
    if len(lengths := {len(row) for row in rows}) != 1 or lengths == {0}:
        return
    has_only_triangles = lengths == {6} and len(rows) > 1
    if has_only_triangles or (
        len(rows) >= _MIN_KEYPOINT_ROWS and all(map(_is_box_with_keypoints, rows))
    ):
        file = next(file for file, boxes in boxes_by_file.items() if boxes)
        raise MMPolypError(
            f'{tree.get_path(file)}: every row has {max(lengths) + 1} columns, which may be a '
            'polygon or a box with extra columns; remove them, or set kpt_shape in data.yaml'
        )


def _check_no_concatenated_rows(tree: FileTree, boxes_by_file: BoxesByFile) -> None:
    """Reject rows written without newlines, which parse as one polygon of four values per box."""
    if any(len(boxes) > 1 for boxes in boxes_by_file.values()):
        return
    rows = {file: boxes[0].polygons for file, boxes in boxes_by_file.items() if boxes}
    polygon_rows = {file: polygons[0] for file, polygons in rows.items() if polygons}
    if 0 < len(polygon_rows) < len(rows) and all(map(_is_box_sequence, polygon_rows.values())):
        raise MMPolypError(
            f'{tree.get_path(min(polygon_rows))}: its only row may be a polygon, or several boxes '
            'with no newline between them, since the other files have boxes; write one box per line'
        )


def _is_box_sequence(row: tuple[float, ...]) -> bool:
    if len(row) % 4 or len(row) > 4 * _MAX_CONCATENATED_BOXES:
        return False
    return all(_is_box_with_keypoints(row[start : start + 4]) for start in range(0, len(row), 4))


def _is_box_with_keypoints(row: tuple[float, ...]) -> bool:
    """Return whether ``row`` is a cxcywh box inside the image, followed by points inside it."""
    for centre, size, *points in (row[::2], row[1::2]):
        is_in_image = size / 2 - 0.01 <= centre <= 1.01 - size / 2
        if not is_in_image or any(point and abs(point - centre) > size / 2 for point in points):
            return False
    return True


def _resolve_class_names(
    tree: FileTree, class_list: ClassList, used_indices: set[int], label_set: LabelSet
) -> dict[int, str]:
    names = class_list.names
    if not names:
        names = {
            index: f'class {index}' if len(used_indices) > 1 else DEFAULT_CLASS
            for index in sorted(used_indices)
        }
        label_set.diagnostics += GENERATED_CLASS_NAME.with_details(names.values())
    elif max(used_indices, default=-1) >= class_list.first_ambiguous_index:
        raise MMPolypError(
            f'{tree.get_path(class_list.file)}, line {class_list.first_ambiguous_index + 1}: no '
            'class name, so the following indices are ambiguous; remove the line or add a name'
        )
    elif (
        not class_list.has_explicit_indices
        and used_indices - names.keys()
        and {index - 1 for index in used_indices} <= names.keys()
    ):
        names = {index + 1: name for index, name in names.items()}
        details = (f'{index} is {name}' for index, name in names.items())
        label_set.diagnostics += ONE_BASED_CLASSES.with_details(details)
    return names
