"""LabelMe JSON, with one file for each image. AnyLabeling writes the same format."""

import base64
import math
from collections import defaultdict
from typing import Any

import cv2
import numpy as np

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.formats.annotation_shapes import build_sample, wrap_parse_errors
from mmpolyp.data.labels.formats.masks.regions import convert_mask_to_box
from mmpolyp.data.labels.records import MISSING_IMAGE, LabelledBox, LabelSet, Sample
from mmpolyp.structures import shapes
from mmpolyp.structures.provenance import has_model_score
from mmpolyp.utils.files import read_json

_RECTANGLE_TYPES = ('rectangle', 'oriented_rectangle', 'rotation')
_NON_AREA_TYPES = ('point', 'points', 'line', 'linestrip', 'cuboid')


def read_labelme(
    tree: FileTree, file: str, matched_images: list[str], label_set: LabelSet
) -> Sample | None:
    """Read the sample in ``file``, or add a diagnostic to ``label_set`` and return None.

    Args:
        matched_images: The images with the file's stem. A unique one takes precedence over
            ``imagePath``, which is often stale.
    """
    content = read_json(tree.get_path(file))
    with wrap_parse_errors(tree.get_path(file)):
        image = matched_images[0] if len(matched_images) == 1 else None
        image = image or tree.image_index.resolve(content['imagePath'], file)
        if image is None:
            label_set.diagnostics.append(MISSING_IMAGE.with_path(file))
            return None
        parts_by_lesion = defaultdict(list)
        for index, shape in enumerate(content['shapes']):
            group_id = shape.get('group_id')
            key = (shape['label'], group_id) if group_id is not None else index
            parts_by_lesion[key].append(_parse_shape(shape))
        boxes = [_merge_parts([box for box in parts if box]) for parts in parts_by_lesion.values()]
        tags = [flag for flag, is_set in (content.get('flags') or {}).items() if is_set]
        size = int(content.get('imageWidth') or 0), int(content.get('imageHeight') or 0)
        sample = build_sample(image, boxes, tags, size, label_set)
    if sample:
        sample.is_checked = True  # LabelMe writes a file only when the user saves it
        if any(map(has_model_score, content['shapes'])):  # AnyLabeling's automatic labelling
            sample.mark_model_labelled()
    return sample


def _parse_shape(shape: dict[str, Any]) -> LabelledBox | None:
    """Return the shape's box, or None if it has no area."""
    shape_type, class_name = (shape.get('shape_type') or 'polygon').strip().lower(), shape['label']
    points = np.array([(float(x), float(y)) for x, y in shape['points']])
    if not isinstance(class_name, str):
        raise ValueError(f'the label {class_name!r:.40} is not a string')
    if shape_type == 'mask':
        mask = cv2.imdecode(np.frombuffer(base64.b64decode(shape['mask']), np.uint8), 0)
        if mask is None:
            raise ValueError('a mask is not a readable image')
        left, top = map(int, points.min(0))
        return convert_mask_to_box((mask > 0).view(np.uint8), class_name, (left, top))
    if shape_type == 'circle':
        centre, edge_point = points
        radius = math.dist(centre, edge_point)
        points = shapes.make_ellipse(centre[0], centre[1], radius, radius)
    elif shape_type in _RECTANGLE_TYPES:
        points = shapes.make_rectangle(*shapes.compute_points_bbox(points))
    elif shape_type in _NON_AREA_TYPES:
        return None
    elif shape_type != 'polygon':
        raise ValueError(f'unknown shape_type {shape_type!r:.40}; use "rectangle" or "polygon"')
    return LabelledBox.from_points(points, class_name, shape_type not in _RECTANGLE_TYPES)


def _merge_parts(parts: list[LabelledBox]) -> LabelledBox | None:
    """Merge the shapes with one class and ``group_id``, which are parts of one lesion."""
    if not parts:
        return None
    corners = shapes.compute_points_bbox(np.reshape([box[:4] for box in parts], (-1, 2)))
    polygons = tuple(polygon for box in parts for polygon in box.polygons)
    return LabelledBox(*corners, parts[0].name, polygons=polygons)
