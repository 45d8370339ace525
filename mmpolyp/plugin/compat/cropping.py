"""Mapping of predicted boxes from a field-of-view crop back to the full frame.

mmdet inverts a resize of the test image, but not a crop. Our transforms record the top left corner
of their crop as ``crop_origin``, and these patches add it to the predicted boxes. Pipelines that do
not set that key are unaffected.
"""

from typing import Any

from mmdet.datasets.transforms import PackDetInputs
from mmdet.models.detectors import BaseDetector

original_pack_det_inputs = PackDetInputs.transform
original_add_pred_to_datasample = BaseDetector.add_pred_to_datasample


def pack_det_inputs(self: PackDetInputs, results: dict[str, Any]) -> dict[str, Any]:
    """Call ``PackDetInputs.transform``, and keep ``crop_origin``, which it would drop."""
    packed = original_pack_det_inputs(self, results)
    if 'crop_origin' in results:
        packed['data_samples'].set_metainfo({'crop_origin': results['crop_origin']})
    return packed


def add_pred_to_datasample(self: BaseDetector, data_samples: list, results_list: list) -> list:
    """Translate each sample's boxes by its ``crop_origin``, then attach them as mmdet does."""
    for sample, instances in zip(data_samples, results_list, strict=False):
        if 'crop_origin' in sample:
            x, y = sample.crop_origin
            instances.bboxes = instances.bboxes + instances.bboxes.new_tensor([x, y, x, y])
    return original_add_pred_to_datasample(self, data_samples, results_list)


PackDetInputs.transform = pack_det_inputs
BaseDetector.add_pred_to_datasample = add_pred_to_datasample
