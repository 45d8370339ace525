from itertools import product

import numpy as np
import pytest

from mmpolyp.structures.box_formats import (
    BoxFormat,
    convert_boxes,
    denormalise_boxes,
    is_normalised,
    normalise_boxes,
)

BOX_IN_EACH_FORMAT = {
    BoxFormat.XYWH: [10, 20, 30, 50],
    BoxFormat.XYXY: [10, 20, 40, 70],
    BoxFormat.CXCYWH: [25, 45, 30, 50],
}


@pytest.mark.parametrize(('source', 'target'), list(product(BoxFormat, repeat=2)))
def test_convert_boxes(source, target):
    converted = convert_boxes(np.array([BOX_IN_EACH_FORMAT[source]]), source, target)
    assert converted.tolist() == [BOX_IN_EACH_FORMAT[target]]


def test_normalisation_round_trip():
    boxes, image_sizes = np.array([[10, 25, 50, 150]]), np.array([[100, 200]])
    normalised = normalise_boxes(boxes, image_sizes)
    assert normalised.tolist() == [[0.1, 0.125, 0.5, 0.75]]
    assert is_normalised(normalised) and not is_normalised(boxes) and not is_normalised(boxes[:0])
    assert denormalise_boxes(normalised, image_sizes) == pytest.approx(boxes)
