"""One text file per image with xyxy boxes in pixels, as in LDPolypVideo, PolypGen and EDD2020."""

import re

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.formats.text import NUMBER_PATTERN, parse_number, parse_rows, split_fields
from mmpolyp.data.labels.records import DEFAULT_CLASS, LabelledBox
from mmpolyp.utils.errors import MMPolypError


def read_corners(tree: FileTree, file: str) -> list[LabelledBox]:
    """Read rows of ``xmin ymin xmax ymax``.

    A class name may precede or follow the coordinates, and the first row may be a box count.
    """
    boxes: list[LabelledBox] = []
    declared_count: float | None = None

    def parse_row(line: str) -> None:
        nonlocal declared_count
        fields = split_fields(line)
        if len(fields) == 1 and not boxes and declared_count is None:
            declared_count = parse_number(fields[0])
        else:
            boxes.append(_parse_box(line, fields))

    parse_rows(tree, file, parse_row)
    if declared_count is not None and declared_count != len(boxes):
        raise MMPolypError(
            f'{tree.get_path(file)}, line {tree.read_lines(file)[0][0]}: the count is '
            f'{declared_count:g}, but {len(boxes)} boxes follow'
        )
    return boxes


def _parse_box(line: str, fields: list[str]) -> LabelledBox:
    if len(fields) > 4 and all(map(NUMBER_PATTERN.fullmatch, fields)):
        raise ValueError(
            f'{len(fields)} numbers: expected "xmin ymin xmax ymax" with a class name, '
            'or YOLO coordinates in [0, 1]'
        )
    if len(fields) < 4:
        raise ValueError(f'expected xmin ymin xmax ymax, found {line!r:.60}')
    start = len(fields) - 4 if NUMBER_PATTERN.fullmatch(fields[-1]) else 0
    x1, y1, x2, y2 = map(parse_number, fields[start : start + 4])
    class_words = fields[:start] + fields[start + 4 :]
    if class_words and NUMBER_PATTERN.fullmatch(class_words[-1 if start else 0]):
        raise ValueError(f'expected four numbers and a class name, found {line!r:.60}')
    if len(class_words) > 1 and not re.search('[ \xa0]+'.join(map(re.escape, class_words)), line):
        raise ValueError(f'extra columns next to the class name: {", ".join(class_words):.60}')
    return LabelledBox(x1, y1, x2, y2, ' '.join(class_words) or DEFAULT_CLASS)
