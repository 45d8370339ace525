"""Non-standard COCO files of other tools: other id keys, rotated boxes, wrong box formats."""

from contextlib import suppress
from math import isclose
from typing import Any

import numpy as np

from mmpolyp.structures import shapes
from mmpolyp.structures.box_formats import BoxFormat, check_box_format, convert_boxes, is_normalised
from mmpolyp.structures.boxes import compute_box_iou
from mmpolyp.utils.errors import MMPolypError

Entry = dict[str, Any]
ROTATED_BOX_MESSAGE = 'Replaced rotated boxes with their axis-aligned bounding boxes'
BRUSH_MASK_MESSAGE = "Treated CVAT's brush masks as lesions, although it sets iscrowd on them"
PATIENT_KEYS = ('patient', 'patient_id')
# Fractions of a file's boxes: those that are valid as xyxy, and those with evidence of it.
_MIN_VALID_XYXY_FRACTION = 0.9
_MIN_XYXY_EVIDENCE_FRACTION = 0.2


def get_patient_field(record: Entry) -> str | None:
    """Return an image's ``patient`` or ``patient_id`` as a string, or None.

    Ids from a data frame may be floats: 7.0 gives '7', and NaN gives None.
    """
    for key in PATIENT_KEYS:
        value = record.get(key)
        if isinstance(value, float):
            value = int(value) if value.is_integer() else value if np.isfinite(value) else None
        if value not in (None, ''):
            return str(value)
    return None


def get_instance_id_field(annotation: Entry) -> int | str | None:
    """Return the lesion id under any of its usual keys. Trackers write -1 for no id."""
    attributes = annotation.get('attributes')  # written by CVAT
    for fields in (annotation, attributes if isinstance(attributes, dict) else {}):
        for value in map(fields.get, ('instance_id', 'track_id', 'unique_id')):
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            if type(value) in (int, str) and value not in (-1, '-1', ''):
                return value
    return None


def infer_videos(images: list[Any]) -> list[Entry]:
    """Build the ``videos`` list from the ``video_id`` of unvalidated image records."""
    values = (record.get('video_id') for record in images if isinstance(record, dict))
    video_ids = dict.fromkeys(value for value in values if type(value) in (int, str))
    return [{'id': video_id} for video_id in video_ids]


def drop_parent_categories(categories: list[Entry], annotations: list[Entry]) -> list[Entry]:
    """Return ``categories`` without the unused supercategory that Roboflow lists as one of them."""
    used_ids = {annotation['category_id'] for annotation in annotations}

    supercategories = {str(category.get('supercategory')) for category in categories}

    def is_parent(category: Entry) -> bool:
        name = category['name']  # some tools make each class its own supercategory
        return name in supercategories and category.get('supercategory') != name

    return [entry for entry in categories if entry['id'] in used_ids or not is_parent(entry)]


def is_detections_file(coco: Entry) -> bool:
    """Return whether a COCO file is a model's output. Some tools give labels a score of 1."""
    annotations = coco['annotations']
    # `detect` writes a threshold, which may remain after a person has corrected the file.
    if 'threshold' in coco:
        return not annotations or any('score' in annotation for annotation in annotations)
    return bool(annotations) and all(annotation.get('score', 1) < 1 for annotation in annotations)


def standardise_annotations(annotations: list[Entry], source: object) -> dict[str, list[Entry]]:
    """Standardise lesion ids, rotated boxes and brush masks in place.

    Returns:
        The annotations that were changed notably, by the message that describes the change.
    """
    changed: dict[str, list[Entry]] = {ROTATED_BOX_MESSAGE: [], BRUSH_MASK_MESSAGE: []}
    has_only_crowds = all(annotation.get('iscrowd') for annotation in annotations)
    for index, annotation in enumerate(annotations):
        if (instance_id := get_instance_id_field(annotation)) != annotation.get('instance_id'):
            annotation['instance_id'] = instance_id
        attributes, mask = annotation.get('attributes'), annotation.get('segmentation')
        is_cvat = isinstance(attributes, dict)
        if annotation.get('iscrowd') and isinstance(mask, dict) and (is_cvat or has_only_crowds):
            annotation['iscrowd'] = 0
            changed[BRUSH_MASK_MESSAGE].append(annotation)
        fields = attributes if isinstance(attributes, dict) else annotation
        if fields.get('rotation') and not mask:  # the box of a mask is already axis-aligned
            _apply_rotation(annotation, fields.pop('rotation'), f'{source}: annotations[{index}]')
            changed[ROTATED_BOX_MESSAGE].append(annotation)
    return changed


def _apply_rotation(annotation: Entry, rotation: Any, location: str) -> None:
    """Replace ``bbox`` with the axis-aligned bounding box of the rotated box."""
    try:
        degrees = float(rotation)
    except (TypeError, ValueError):
        degrees = np.nan
    if not np.isfinite(degrees):
        raise MMPolypError(f'{location}: rotation is {rotation!r:.40}, not a number of degrees')
    x, y, width, height = annotation['bbox']
    corners = shapes.rotate_points(shapes.make_rectangle(x, y, x + width, y + height), degrees)
    x1, y1, x2, y2 = shapes.compute_points_bbox(corners.round(4))
    annotation['bbox'] = [x1, y1, x2 - x1, y2 - y1]


def check_coco_box_format(images: list[Entry], annotations: list[Entry], source: object) -> None:
    """Raise an error if the boxes appear to be normalised, xyxy or cxcywh."""
    size_by_id = {
        image['id']: (image.get('width') or np.inf, image.get('height') or np.inf)
        for image in images
    }
    boxes = np.array([entry['bbox'] for entry in annotations], float).reshape(-1, 4)
    sizes = np.array([size_by_id[entry['image_id']] for entry in annotations], float).reshape(-1, 2)
    if is_normalised(boxes):
        raise MMPolypError(
            f'{source}: its boxes are in fractions of the image size; a COCO bbox is in pixels'
        )
    _check_not_xyxy(annotations, boxes, sizes, source)
    xyxy = convert_boxes(boxes, BoxFormat.XYWH, BoxFormat.XYXY)
    check_box_format(np.hstack([xyxy, sizes]), source)


def _check_not_xyxy(
    annotations: list[Entry], boxes: np.ndarray, image_sizes: np.ndarray, source: object
) -> None:
    """Raise an error if most boxes are valid as xyxy, and enough have evidence of that format."""
    is_valid_xyxy = ((boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= image_sizes + 1)).all(1)
    if is_valid_xyxy.sum() < _MIN_VALID_XYXY_FRACTION * len(annotations):
        return
    read_as_xywh = convert_boxes(boxes, BoxFormat.XYWH, BoxFormat.XYXY)
    evidence = [
        annotations[index]
        for index in np.flatnonzero(is_valid_xyxy)
        if _has_xyxy_evidence(annotations[index], read_as_xywh[index], image_sizes[index])
    ]
    if len(evidence) > _MIN_XYXY_EVIDENCE_FRACTION * len(annotations):
        raise MMPolypError(
            f'{source}: its boxes, such as {evidence[0]["bbox"]}, are corners '
            f'{BoxFormat.XYXY.value}; a COCO bbox is {BoxFormat.XYWH.value}'
        )


def _has_xyxy_evidence(annotation: Entry, read_as_xywh: np.ndarray, image_size: np.ndarray) -> bool:
    """Return whether the polygon, the area or the image size contradicts an xywh ``bbox``.

    ``read_as_xywh`` holds the corners that ``bbox`` has if it is xywh.
    """
    x1, y1, x2, y2 = bbox = annotation['bbox']
    with suppress(TypeError, ValueError, KeyError):  # it may have no polygon
        polygon_box = shapes.compute_points_bbox(
            np.concatenate(annotation['segmentation']).reshape(-1, 2)
        )
        return (
            compute_box_iou(polygon_box, bbox) > compute_box_iou(polygon_box, read_as_xywh) + 0.05
        )
    area = annotation.get('area')
    if isinstance(area, int | float) and not annotation.get('segmentation'):
        xyxy_area, xywh_area = (x2 - x1) * (y2 - y1), bbox[2] * bbox[3]
        if isclose(area, xyxy_area, rel_tol=0.01) and not isclose(area, xywh_area, rel_tol=0.02):
            return True
    return bool((read_as_xywh[2:] > 1.05 * image_size).any())
