"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image size."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from mmpolyp.data.io.images import IMAGE_SUFFIXES
from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.formats.annotation_shapes import build_sample, wrap_parse_errors
from mmpolyp.data.labels.formats.masks.regions import MAX_RLE_PIXELS, convert_mask_to_box
from mmpolyp.data.labels.records import (
    DEFAULT_CLASS,
    MISSING_IMAGE,
    NORMALISED_SIZE,
    LabelledBox,
    LabelSet,
    Sample,
)
from mmpolyp.structures import shapes
from mmpolyp.structures.coco_dialects import get_patient_field
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import read_json

JsonObject = dict[str, Any]
_GEOMETRY_KEYS = {'x', 'points', 'rle', 'vertices', 'sequence', 'imageDataURL'}
# The number is the project id, and must not match a directory of the user's.
_UPLOAD_DIRECTORY_PATTERN = re.compile(r'^/data/upload/\d+/')

UNANNOTATED_TASK = Diagnostic(
    'unannotated-task', Severity.WARNING, 'Excluded tasks that nobody has annotated'
)


def read_label_studio(tree: FileTree, file: str, label_set: LabelSet) -> list[Sample]:
    """Read a sample for each submitted annotation. Predictions, drafts and skips are ignored."""
    tasks = read_json(tree.get_path(file))
    if not isinstance(tasks, list):
        raise MMPolypError(f'{tree.get_path(file)}: expected a list of Label Studio tasks')
    samples = []
    for task_number, task in enumerate(tasks, 1):
        with wrap_parse_errors(f'{tree.get_path(file)}: task {task_number}'):
            data = task.get('data', task)
            reference = _get_image_reference(data)
            image = tree.image_index.resolve(reference, file)
            annotations = list(_iter_annotations(task))
            if not image:
                label_set.diagnostics.append(MISSING_IMAGE.with_path(file, reference))
                continue
            if not annotations:
                label_set.diagnostics.append(UNANNOTATED_TASK.with_path(image))
            for values in annotations:
                regions = [value for value in values if _GEOMETRY_KEYS & value.keys()]
                tags = [tag for value in values for tag in _iter_tags(value)]
                size = _get_image_size(regions[0]) if regions else None
                boxes = list(map(_parse_region, regions))
                if sample := build_sample(image, boxes, tags, size, label_set):
                    sample.patient = get_patient_field(data)
                    sample.is_checked = True
                    # An edited prediction has the origin "prediction-changed".
                    if any(region.get('origin') == 'prediction' for region in regions):
                        sample.mark_model_labelled()
                    samples.append(sample)
    return samples


def _get_image_reference(data: JsonObject) -> str:
    """Return the path in a task's image URL, for an uploaded, a local or a cloud file."""
    paths = []
    data = {key: value for key, value in data.items() if not str(value).startswith('data:')}
    for url in (urlsplit(value) for value in data.values() if isinstance(value, str)):
        path = parse_qs(url.query).get('d', [unquote(url.path)])[0]
        if path.lower().endswith(tuple(IMAGE_SUFFIXES)):
            paths.append(_UPLOAD_DIRECTORY_PATTERN.sub('', path))
    if len(paths) != 1 and not ('image' in data and paths):
        raise ValueError('expected one image; video and multi-image tasks are not supported')
    return paths[0] if len(paths) == 1 else _get_image_reference({'only': data['image']})


def _iter_annotations(task: JsonObject) -> Iterator[list[JsonObject]]:
    """Yield each annotation as a list of values, with the results for one region merged."""
    if 'data' not in task:  # JSON-MIN stores the values in the task itself
        lists = (value for value in task.values() if isinstance(value, list))
        values = [value for values in lists for value in values if isinstance(value, dict)]
        if values:  # an empty annotation is indistinguishable from a skipped task or a choice
            yield _merge_by_geometry(values)
        return
    submitted = [
        annotation
        for annotation in task.get('annotations') or task.get('completions') or []
        if not (annotation.get('was_cancelled') or annotation.get('skipped'))
    ]
    ground_truth = [annotation for annotation in submitted if annotation.get('ground_truth')]
    for annotation in ground_truth or submitted:
        regions: dict[Any, JsonObject] = defaultdict(dict)
        for index, result in enumerate(annotation['result']):
            fields = {key: value for key, value in result.items() if key.startswith('original_')}
            value = result.get('value', {})
            if _GEOMETRY_KEYS & value.keys():  # the region's first result states who drew it
                regions[result.get('id', index)].setdefault('origin', result.get('origin'))
            regions[result.get('id', index)] |= fields | value
        yield list(regions.values())


def _merge_by_geometry(values: list[JsonObject]) -> list[JsonObject]:
    """Merge JSON-MIN results, which have no ids and repeat the geometry of their region."""
    regions: dict[object, JsonObject] = defaultdict(dict)
    for index, value in enumerate(values):
        geometry = [value.get(key) for key in (*_GEOMETRY_KEYS, 'y', 'width', 'height')]
        regions[repr(geometry) if _GEOMETRY_KEYS & value.keys() else index] |= value
    return list(regions.values())


def _iter_tags(value: JsonObject) -> Iterator[str]:
    """Yield the choices, the free text, and the leaf of each taxonomy path."""
    for answers in filter(None, map(value.get, ('choices', 'taxonomy', 'text'))):
        for answer in [answers] if isinstance(answers, str) else answers:
            yield answer if isinstance(answer, str) else answer[-1]


def _get_image_size(region: JsonObject) -> tuple[int, int]:
    if 'original_width' not in region and not region.get('rotation'):
        return NORMALISED_SIZE
    return int(region['original_width']), int(region['original_height'])


def _parse_region(region: JsonObject) -> LabelledBox | None:
    """Return the region's box, or None if it has no area."""
    labels = [label for key, value in region.items() if key.endswith('labels') for label in value]
    if len(set(labels)) > 1:
        raise ValueError(f'a region has several classes: {", ".join(labels)}')
    class_name, image_size = labels[0] if labels else DEFAULT_CLASS, _get_image_size(region)
    scale, degrees = np.array(image_size) / 100, float(region.get('rotation') or 0)
    if 'rle' in region:
        return convert_mask_to_box(_decode_brush_mask(region['rle'], *image_size), class_name)
    if 'points' in region:
        points = np.array(region['points'], float) * scale
        return LabelledBox.from_points(points, class_name, is_polygon=True)
    if 'radiusX' in region:
        points = shapes.make_ellipse(
            *(float(region[key]) for key in ('x', 'y', 'radiusX', 'radiusY'))
        )
        points = shapes.rotate_points(points * scale, degrees)
        return LabelledBox.from_points(points, class_name, is_polygon=True)
    if 'height' in region:
        x, y, width, height = (float(region[key]) for key in ('x', 'y', 'width', 'height'))
        points = shapes.make_rectangle(x, y, x + width, y + height) * scale
        points = shapes.rotate_points(points, degrees, points[0])
        return LabelledBox.from_points(points, class_name, is_polygon=False)
    return None


def _decode_brush_mask(rle: list[int], width: int, height: int) -> np.ndarray:
    """Decode an RGBA image in "rle-pack", a bit stream of runs and literals, to a binary mask."""
    bits, position = ''.join(f'{byte:08b}' for byte in bytes(rle)), 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError('a brush mask is truncated')
        return int(bits[position - count : position], 2)

    value_count, bits_per_value = read_bits(32), read_bits(5) + 1
    if not value_count == 4 * width * height <= 4 * MAX_RLE_PIXELS:
        raise ValueError(f'a brush mask does not match the image size {width}x{height}')
    length_bit_counts = [read_bits(4) + 1 for _ in range(4)]
    values, offset = np.zeros(value_count, np.uint8), 0
    while offset < value_count:
        is_run, length = read_bits(1), read_bits(length_bit_counts[read_bits(2)]) + 1
        if is_run:
            values[offset : offset + length] = read_bits(bits_per_value)
        else:
            values[offset : offset + length] = [read_bits(bits_per_value) for _ in range(length)]
        offset += length
    alpha = values[3::4].reshape(height, width)
    return (alpha > alpha.max() / 2).view(np.uint8)
