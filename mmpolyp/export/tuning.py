"""Choosing field-of-view cropping and int8 quantisation by their effect on validation AP."""

from dataclasses import replace

from mmpolyp.evaluation.metrics import compare_ap
from mmpolyp.export.quantization import quantise_graph
from mmpolyp.export.validation import CocoResults, ValidationSet
from mmpolyp.inference.backends.openvino import is_int8_faster
from mmpolyp.inference.detector import build_network
from mmpolyp.inference.frame_detector import FrameDetector
from mmpolyp.inference.model_directory import ModelMetadata

MAX_AP_DROP = 0.005  # from cropping, and from int8
MIN_GT_BOXES_FOR_INT8 = 30  # fewer are too few to measure the drop
CALIBRATION_IMAGE_COUNT = 64


def select_crop_and_precision(
    detector: FrameDetector,
    weights: bytes,
    validation_set: ValidationSet,
    *,
    try_int8: bool,
    try_full_frame: bool,
) -> tuple[ModelMetadata, bytes, dict[str, CocoResults]]:
    """Keep cropping and switch to int8, unless either lowers AP by ``MAX_AP_DROP`` or more.

    Args:
        detector: The fp32 detector. The measured APs are added to its ``metadata.checks``.
        weights: The detector's serialised weights.
        try_full_frame: Also evaluate without cropping, for a model that was trained without it.

    Returns:
        The metadata and the weights of the selected model, and the validation results of each of
        its graphs, by precision.
    """
    metadata, ground_truth = detector.metadata, validation_set.ground_truth
    results, ap = validation_set.evaluate_detector(detector)
    metadata.checks.update(images=len(ground_truth['images']), AP_fp32=ap)
    if ap is None:
        return metadata, weights, {'fp32': results}

    if try_full_frame and validation_set.has_croppable_images():
        full_frame_metadata = replace(metadata, crop=False)  # shares the checks dict
        full_frame_results, full_frame_ap = validation_set.evaluate_detector(
            FrameDetector(full_frame_metadata, detector.network)
        )
        metadata.checks.update(AP_cropped=ap, AP_whole=full_frame_ap)
        if full_frame_ap and full_frame_ap - ap >= MAX_AP_DROP:
            metadata, results, ap = full_frame_metadata, full_frame_results, full_frame_ap
            metadata.checks.update(AP_fp32=ap)

    can_measure_drop = (
        ap > 10 * MAX_AP_DROP and len(ground_truth['annotations']) >= MIN_GT_BOXES_FOR_INT8
    )
    if try_int8 and can_measure_drop and metadata.runtime == 'onnx' and is_int8_faster():
        images = validation_set.sample_inputs(metadata.network_input, CALIBRATION_IMAGE_COUNT)
        int8_weights = quantise_graph(weights, images)
        int8_results, int8_ap = validation_set.evaluate_detector(
            FrameDetector(metadata, build_network(metadata, int8_weights))
        )
        metadata.checks.update(AP_int8=int8_ap)
        # On 100 images, sampling noise alone can show a drop of 0.005.
        change = compare_ap(ground_truth, results, int8_results)
        if -change.gain < MAX_AP_DROP + min(change.standard_error, MAX_AP_DROP):
            metadata = replace(metadata, precision='int8')
            return metadata, int8_weights, {'fp32': results, 'int8': int8_results}
    return metadata, weights, {'fp32': results}
