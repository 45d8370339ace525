"""A stub ONNX detector with known outputs: one box, scored 0.9, around all pure green pixels."""

import numpy as np
import onnx.parser

from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.inference.model_directory import ModelMetadata, save_model

MARKER_GRAPH = """
<ir_version: 8, opset_import: ["" : 13]>
marker (uint8[1, 128, 128, 3] image) => (float[1, 4] boxes, float[1, 1] scores)
<float[3, 1] channel_weights = {-1, 1, -1}, float min_green = {90}, float size = {128},
 float score = {0.9}, float zero = {0}, float one = {1}, int64[2] box_shape = {1, -1},
 int64[2] mask_shape = {128, 128}>
{
    pixels = Cast<to = 1>(image)
    green = MatMul(pixels, channel_weights)
    green_map = Reshape(green, mask_shape)
    is_green = Greater(green_map, min_green)
    mask = Cast<to = 1>(is_green)
    column_mask = ReduceMax<axes = [0], keepdims = 0>(mask)
    row_mask = ReduceMax<axes = [1], keepdims = 0>(mask)
    indices = Range(zero, size, one)
    ascending = Add(indices, one)
    descending = Sub(size, indices)
    columns_descending = Mul(column_mask, descending)
    rows_descending = Mul(row_mask, descending)
    columns_ascending = Mul(column_mask, ascending)
    rows_ascending = Mul(row_mask, ascending)
    x1_from_right = ReduceMax(columns_descending)
    y1_from_bottom = ReduceMax(rows_descending)
    x1 = Sub(size, x1_from_right)
    y1 = Sub(size, y1_from_bottom)
    x2 = ReduceMax(columns_ascending)
    y2 = ReduceMax(rows_ascending)
    corners = Concat<axis = 0>(x1, y1, x2, y2)
    boxes = Reshape(corners, box_shape)
    has_marker = ReduceMax(mask)
    scores = Mul(has_marker, score)
}
"""


def write_marker_model(directory, class_name='polyp'):
    """Write the stub detector as a model directory with a threshold of 0.5."""
    graph = onnx.parser.parse_model(MARKER_GRAPH).SerializeToString()
    metadata = ModelMetadata([class_name], size=[128, 128], keep_ratio=False, threshold=0.5)
    save_model(directory, metadata, graph)
    return directory


def draw_marker(image, box):
    """Return a copy of ``image`` with ``box`` filled in pure green."""
    image = image.copy()
    x1, y1, x2, y2 = box
    image[y1:y2, x1:x2] = (0, 255, 0)
    return image


def generate_negative_frames(frame_count=1, size=(256, 224), panel=False):
    """Return synthetic negative frames, and the box of their field of view."""
    clip = SyntheticClip(frame_count, size, class_count=0, panel=panel)
    return [np.array(frame[0]) for frame in clip], clip.fov_box
