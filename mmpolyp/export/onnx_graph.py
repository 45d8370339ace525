"""Tracing a one-stage detector to ONNX, and checking the graph's parity with mmdet."""

import copy
import io
import warnings
from collections.abc import Iterable
from typing import Any

from mmpolyp.inference.backends.pytorch import TorchNetwork

# isort: split
import numpy as np
import onnx
import torch
from mmcv.ops import DeformConv2d, ModulatedDeformConv2d
from mmdet.models import CenterNetHead, SingleStageDetector, TOODHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from mmpolyp.inference.backends.onnx_network import OnnxNetwork
from mmpolyp.utils.errors import MMPolypError

BOX_TOLERANCE = 0.5  # in pixels of the network's input
SCORE_TOLERANCE = 0.002
MAX_COMPARED_BOXES = 20  # per image
DEFORMABLE_MODULES = DeformConv2d, ModulatedDeformConv2d, TOODHead  # which have no ONNX operator


def supports_onnx(model: Any) -> bool:
    """Return whether ``model`` is a one-stage detector that ``TraceableDetector`` can decode."""
    is_deformable = any(isinstance(module, DEFORMABLE_MODULES) for module in model.modules())
    if is_deformable or not isinstance(model, SingleStageDetector):
        return False
    head_class = type(model.bbox_head)
    return issubclass(head_class, CenterNetHead) or (
        head_class.predict_by_feat is BaseDenseHead.predict_by_feat
        and head_class._predict_by_feat_single is BaseDenseHead._predict_by_feat_single
        and model.bbox_head.use_sigmoid_cls
    )


class TraceableDetector(nn.Module):
    """An mmdet detector with its normalisation and box decoding, but without NMS.

    Maps ``(N, H, W, 3)`` uint8 BGR images to ``(N, n, 4)`` boxes and ``(N, n, classes)`` scores.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        inputs, head = self._preprocess_images(images), self.model.bbox_head
        outputs = head(self.model.extract_feat(inputs))
        if isinstance(head, CenterNetHead):
            return self._decode_heatmap(inputs, *(levels[0] for levels in outputs))
        logits, deltas, *score_factors = (
            torch.cat(list(map(flatten_feature_map, levels)), 1) for levels in outputs
        )
        batch_size, map_sizes = logits.shape[0], [level.shape[-2:] for level in outputs[0]]
        priors = torch.cat(head.prior_generator.grid_priors(map_sizes, device='cpu'))
        boxes = head.bbox_coder.decode(priors.repeat(batch_size, 1), deltas.reshape(-1, 4))
        scores = logits.reshape(batch_size, -1, head.cls_out_channels).sigmoid()
        if score_factors:  # centredness, as in FCOS
            scores = scores * score_factors[0].reshape(batch_size, -1, 1).sigmoid()
        return boxes.reshape(batch_size, -1, 4), scores

    def fix_input_size(self, images: Tensor) -> None:
        """Resample each ViT's position embedding for ``images``, in a copy of the model.

        ONNX lacks the antialiased interpolation with which timm does that in each forward pass.
        """
        if not any(isinstance(module, VisionTransformer) for module in self.modules()):
            return
        self.model = copy.deepcopy(self.model)
        for module in self.modules():
            if isinstance(module, VisionTransformer):
                module.set_input_size(tuple(self._preprocess_images(images).shape[2:]))
                module.dynamic_img_size, module.patch_embed.flatten = False, True

    def _preprocess_images(self, images: Tensor) -> Tensor:
        """Reorder the channels, normalise and pad, as the model's data preprocessor does."""
        preprocessor = self.model.data_preprocessor
        inputs = images.float().permute(0, 3, 1, 2)  # TensorRT supports only Cast on uint8
        if preprocessor._channel_conversion:
            inputs = inputs[:, [2, 1, 0]]
        if preprocessor._enable_normalize:
            inputs = (inputs - preprocessor.mean) * (1 / preprocessor.std)
        divisor = preprocessor.pad_size_divisor
        bottom, right = (
            (length + divisor - 1) // divisor * divisor - length for length in inputs.shape[2:]
        )
        return functional.pad(inputs, (0, right, 0, bottom), value=preprocessor.pad_value)

    def _decode_heatmap(
        self, inputs: Tensor, heatmap: Tensor, sizes: Tensor, offsets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return CenterNet's box and scores at each position, with 0 except at local maxima."""
        kernel_size = self.model.bbox_head.test_cfg.local_maximum_kernel
        # With a tolerance, because the runtimes round ties between neighbours differently.
        is_peak = heatmap >= functional.max_pool2d(heatmap, kernel_size, 1, kernel_size // 2) - 1e-6
        ys, xs = torch.meshgrid(*map(torch.arange, heatmap.shape[2:]), indexing='ij')
        centres = torch.stack([xs, ys])[None] + offsets
        boxes = flatten_feature_map(torch.cat([centres - sizes / 2, centres + sizes / 2], 1))
        stride = inputs.shape[3] / heatmap.shape[3]
        return boxes * stride, flatten_feature_map(heatmap * is_peak)


def flatten_feature_map(feature_map: Tensor) -> Tensor:
    """Reshape ``(N, C, H, W)`` to ``(N, H * W, C)``."""
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def trace_to_onnx(model: Any, example_image: np.ndarray, dynamic_size: bool) -> bytes:
    """Return the serialised ONNX graph of ``TraceableDetector(model)``.

    The batch axis is dynamic. Without ``dynamic_size``, the height and the width are fixed to those
    of ``example_image``.
    """
    buffer, images = io.BytesIO(), torch.from_numpy(example_image[None])
    detector = TraceableDetector(model).eval()
    if not dynamic_size:
        detector.fix_input_size(images)
    input_axes, output_axes = ({1: 'height', 2: 'width'}, {1: 'n'}) if dynamic_size else ({}, {})
    dynamic_axes = {'image': input_axes, 'boxes': output_axes, 'scores': output_axes}
    # The TorchScript exporter takes a second, and the dynamo exporter half a minute.
    options = {'dynamo': False} if torch.__version__ >= '2.5' else {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')  # tracer warnings; check_parity detects real errors
            torch.onnx.export(
                detector,
                (images,),
                buffer,
                input_names=['image'],
                output_names=['boxes', 'scores'],
                dynamic_axes={name: {0: 'batch'} | axes for name, axes in dynamic_axes.items()},
                opset_version=17,
                **options,
            )
    except RuntimeError as error:
        raise MMPolypError(f'ONNX export failed ({error!s:.150}); try --runtime torch') from None
    return buffer.getvalue()


def remove_batch_axis(graph: bytes) -> bytes:
    """Fix the batch size of a traced graph to 1, and squeeze the batch axis from its outputs."""
    model = onnx.load_from_string(graph)
    nodes, outputs = model.graph.node, model.graph.output
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    batched_names = {output.name: f'{output.name}/batch' for output in outputs}
    for node in nodes:
        node.input[:] = [batched_names.get(name, name) for name in node.input]
        node.output[:] = [batched_names.get(name, name) for name in node.output]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, np.int64), 'axis 0'))
    for output in outputs:
        nodes.append(
            onnx.helper.make_node('Squeeze', [batched_names[output.name], 'axis 0'], [output.name])
        )
        del output.type.tensor_type.shape.dim[0]
    return model.SerializeToString()


def check_parity(
    onnx_network: OnnxNetwork, torch_network: TorchNetwork, images: Iterable[np.ndarray]
) -> dict[str, Any]:
    """Compare the predictions of the two networks on preprocessed ``images``.

    mmdet's top boxes are matched to the graph's candidates before NMS, because NMS breaks ties
    arbitrarily.

    Returns:
        The number of compared boxes, and the maximum errors of the coordinates and the scores.

    Raises:
        MMPolypError: If the graph lacks one of mmdet's top boxes, or has a box that outscores them.
    """
    box_count, box_error, score_error = 0, 0.0, 0.0
    for image in images:
        limits = image.shape[1::-1] * 2
        boxes, scores = onnx_network.predict_candidates(image)
        boxes = boxes.clip(0, limits)
        expected = torch_network(image, 0.0)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        score_excess = scores[has_area].max(initial=0) - expected[1].max(initial=0)
        score_error = max(score_error, float(score_excess))
        top_expected = (array[:MAX_COMPARED_BOXES] for array in expected)
        for box, score, label in zip(*top_expected, strict=True):
            box_errors = np.abs(boxes - box.clip(0, limits)).max(1)
            score_errors = np.abs(scores[:, label] - score)
            costs = box_errors / BOX_TOLERANCE + score_errors / SCORE_TOLERANCE
            closest = np.argmin(np.nan_to_num(costs, nan=1e9))
            box_error = max(box_error, float(np.nan_to_num(box_errors[closest], nan=np.inf)))
            score_error = max(score_error, float(np.nan_to_num(score_errors[closest], nan=np.inf)))
            box_count += 1
    if box_error > BOX_TOLERANCE or score_error > SCORE_TOLERANCE:
        raise MMPolypError(
            f"the ONNX boxes differ from PyTorch's by up to {box_error:.2f} pixels, and the "
            f'scores by up to {score_error:.3f}; try --runtime torch'
        )
    return {'boxes_compared': box_count, 'box_error': box_error, 'score_error': score_error}
