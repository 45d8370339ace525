"""Kvasir-SEG's bounding box JSON."""

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.formats.coco import get_declared_size
from mmpolyp.data.labels.formats.text import parse_number
from mmpolyp.data.labels.records import DEFAULT_CLASS, MISSING_IMAGE, LabelledBox, LabelSet, Sample
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import read_json

BASENAMES = ('kavsir_bboxes.json', 'kvasir_bboxes.json')  # the published file is misspelt
_CORNER_KEYS = ('xmin', 'ymin', 'xmax', 'ymax')


def read_kvasir(tree: FileTree, file: str, label_set: LabelSet) -> list[Sample]:
    """Read the samples in ``file``, and add diagnostics to ``label_set``."""
    content = read_json(tree.get_path(file))
    if not isinstance(content, dict):
        raise MMPolypError(f'{tree.get_path(file)}: expected an object from image id to boxes')
    samples = []
    for stem, entry in content.items():
        try:
            boxes = []
            for box in entry['bbox']:
                x1, y1, x2, y2 = (parse_number(str(box[key])) for key in _CORNER_KEYS)
                boxes.append(LabelledBox(x1, y1, x2, y2, str(box.get('label') or DEFAULT_CLASS)))
            size = get_declared_size(entry)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f'missing key {error}' if isinstance(error, KeyError) else error
            raise MMPolypError(f'{tree.get_path(file)}: entry {stem:.60}: {cause}') from None
        if image := tree.image_index.resolve(stem, file):
            samples.append(Sample(image, boxes, size))
        else:
            label_set.diagnostics.append(MISSING_IMAGE.with_path(file, stem))
    return samples
