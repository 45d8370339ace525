"""The SUN colonoscopy database's annotations: one text file for each case."""

import re

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.files.paths import get_stem
from mmpolyp.data.labels.formats.text import parse_number, parse_rows
from mmpolyp.data.labels.records import DEFAULT_CLASS, MISSING_IMAGE, LabelledBox, LabelSet, Sample

_FILE_PATTERN = re.compile(r'(?:^|/)annotation_txt/[^/]*$', re.I)


def is_sun_file(file: str) -> bool:
    """Return whether a text file is in SUN's annotation directory."""
    return '_txt/' in file.lower() and bool(_FILE_PATTERN.search(file))  # the fast test first


def read_sun(tree: FileTree, file: str, label_set: LabelSet) -> list[Sample]:
    """Read lines of ``name.jpg xmin,ymin,xmax,ymax,class ...``."""
    boxes_by_name: dict[str, list[LabelledBox]] = {}

    def parse_row(line: str) -> None:
        image_name, *values = re.findall(r'[^\s,;"]+', line)
        if not values or len(values) % 5:
            raise ValueError(f'expected "name xmin,ymin,xmax,ymax,class", found {line[-60:]!r}')
        for start in range(0, len(values), 5):
            x1, y1, x2, y2, class_index = map(parse_number, values[start : start + 5])
            class_name = f'class {class_index:g}' if class_index else DEFAULT_CLASS
            boxes_by_name.setdefault(image_name, []).append(LabelledBox(x1, y1, x2, y2, class_name))

    parse_rows(tree, file, parse_row)
    samples = []
    for image_name, boxes in boxes_by_name.items():
        if image := tree.image_index.resolve(f'{get_stem(file)}/{image_name}', file):
            samples.append(Sample(image, boxes))
        else:
            label_set.diagnostics.append(MISSING_IMAGE.with_path(file, image_name))
    return samples
