"""Pascal VOC XML."""

import math
import re
from xml.etree import ElementTree

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.formats.text import parse_number
from mmpolyp.data.labels.records import LabelledBox
from mmpolyp.structures import shapes
from mmpolyp.utils.errors import MMPolypError

# Where REAL-Colon, ImageNet VID and CVAT store an object's instance id.
_INSTANCE_ID_XPATHS = ('unique_id', 'trackid', "attributes/attribute[name='track_id']/value")


def read_xml(tree: FileTree, file: str) -> ElementTree.Element:
    """Parse an XML file, and return its root with lower-case tags and no namespaces."""
    try:
        root = ElementTree.fromstring(tree.read_bytes(file))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise MMPolypError(f'{tree.get_path(file)}: not valid XML: {error}') from None
    for element in root.iter():
        element.tag = element.tag.rpartition('}')[2].lower()
    return root


def read_voc(tree: FileTree, file: str) -> tuple[list[LabelledBox], tuple[int, int] | None]:
    """Return the boxes and the declared image size. ``<filename>``, often stale, is ignored."""
    root = read_xml(tree, file)
    if root.tag != 'annotation':
        raise MMPolypError(
            f'{tree.get_path(file)}: not Pascal VOC: the root element is <{root.tag:.40}>'
        )
    boxes: list[LabelledBox] = []
    for index, element in enumerate(root.iter('object')):
        try:
            boxes.append(_parse_object(element))
        except ValueError as error:
            line_number = _find_object_line(tree.read_bytes(file), index)
            raise MMPolypError(
                f'{tree.get_path(file)}, line {line_number}: <object>: {error}'
            ) from None
    # The box of a <part> belongs to its parent object.
    if len(root.findall('.//bndbox')) - len(root.findall('.//part/bndbox')) > len(boxes):
        raise MMPolypError(f'{tree.get_path(file)}: a <bndbox> has no <object> of its own')
    try:
        return boxes, (int(_get_number(root, 'size/width')), int(_get_number(root, 'size/height')))
    except ValueError:
        return boxes, None


def _find_object_line(data: bytes, index: int) -> int:
    """Return the line number of the ``<object>`` with ``index``, or 1 if it cannot be found."""
    offsets = [match.start() for match in re.finditer(rb'<object[\s>/]', data, re.I)]
    return len(data[: offsets[index] + 1].splitlines()) if index < len(offsets) else 1


def _get_text(element: ElementTree.Element, xpath: str) -> str:
    text = (element.findtext(xpath) or '').strip()
    if not text:
        raise ValueError(f'missing <{xpath.rpartition("/")[2]}>')
    return text


def _get_number(element: ElementTree.Element, xpath: str) -> float:
    return parse_number(_get_text(element, xpath))


def _parse_object(element: ElementTree.Element) -> LabelledBox:
    instance_ids = (element.findtext(xpath, '').strip() for xpath in _INSTANCE_ID_XPATHS)
    instance_id = next(filter(None, instance_ids), None)
    return LabelledBox(*_parse_corners(element), _get_text(element, 'name'), instance_id)


def _parse_corners(element: ElementTree.Element) -> tuple[float, float, float, float]:
    """Return xyxy corners. A rotated box of roLabelImg or CVAT gives its axis-aligned bounds."""
    if element.find('robndbox') is not None:
        tags = ('cx', 'cy', 'w', 'h', 'angle')
        x, y, width, height, radians = (_get_number(element, f'robndbox/{tag}') for tag in tags)
        x1, y1, x2, y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        degrees = math.degrees(radians)
    else:
        x1, y1, x2, y2 = (
            _get_number(element, f'bndbox/{tag}') for tag in ('xmin', 'ymin', 'xmax', 'ymax')
        )
        rotation = element.findtext("attributes/attribute[name='rotation']/value")
        degrees = parse_number(rotation.strip()) if rotation else 0
    if not degrees:
        return x1, y1, x2, y2
    return shapes.compute_points_bbox(
        shapes.rotate_points(shapes.make_rectangle(x1, y1, x2, y2), degrees)
    )
