"""Loading a large detections file, so that its boxes are never all Python objects at once."""

import mmap
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from mmpolyp.evaluation.results import ResultTable
from mmpolyp.structures.coco import Coco, check_coco
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, read_json

# A ``Raw`` is a view of one undecoded value in the memory-mapped file.
_DOCUMENT_DECODER = msgspec.json.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw])
_ARRAY_DECODER = msgspec.json.Decoder(list[msgspec.Raw])
_VALUE_DECODER = msgspec.json.Decoder()


def load_detections(path: PathLike) -> Coco | ResultTable:
    """Load a COCO results list, or a ``detections.json``.

    Returns:
        A table for a results list, else a COCO dictionary whose ``annotations`` are a table.
    """
    try:
        content = _decode_item_by_item(path)
    except (OSError, ValueError, RecursionError):
        # msgspec reads only strict UTF-8 JSON. This also reads a byte order mark, NaN and the
        # surrogates of undecodable file names, and names the line and column of a syntax error.
        content = read_json(path)
    if isinstance(content, list | ResultTable):
        return ResultTable.from_results(content, path)
    annotations = content.pop('annotations', None) if isinstance(content, dict) else None
    coco = check_coco(content, path)
    if not isinstance(annotations, list | ResultTable):
        raise MMPolypError(f'{path}: it has no list "annotations" with the detections')
    return coco | {'annotations': ResultTable.from_results(annotations, path)}


def _decode_item_by_item(path: PathLike) -> Coco | ResultTable:
    with open(path, 'rb') as file:
        document = _DOCUMENT_DECODER.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if isinstance(document, list):
        return ResultTable(_pop_decoded(document), path)
    coco: Coco = {}
    for key, raw in document.items():
        if key == 'annotations':
            coco[key] = ResultTable(_pop_decoded(_ARRAY_DECODER.decode(raw)), path)
        elif key == 'images':
            coco[key] = list(map(_intern_strings, _pop_decoded(_ARRAY_DECODER.decode(raw))))
        else:
            coco[key] = _VALUE_DECODER.decode(raw)
    return coco


def _pop_decoded(items: list[msgspec.Raw]) -> Iterator[Any]:
    """Decode ``items`` in order, and remove each from the list to free its memory."""
    items.reverse()
    while items:
        yield _VALUE_DECODER.decode(items.pop())


def _intern_strings(image: Any) -> Any:
    """Intern an image's keys and file name, which all frames of a recording repeat."""
    if not isinstance(image, dict):
        return image
    return {
        sys.intern(key): sys.intern(value) if isinstance(value, str) else value
        for key, value in image.items()
    }
