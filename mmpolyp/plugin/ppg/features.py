"""Extraction of a feature vector for each box, for comparison with class prototypes."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.structures.bbox import bbox2roi
from torch import Tensor, nn
from torchvision.ops import roi_align

from mmpolyp.utils.errors import MMPolypError


class FeatureExtractor:
    """An extractor for any detector: samples each input map of the head at a box's centre.

    Forward hooks record the detector's most recent forward pass, until ``close`` is called.
    """

    def __init__(self, detector: nn.Module) -> None:
        head_input = detector.neck if detector.with_neck else detector.backbone
        self.hook_handles = [
            detector.backbone.register_forward_pre_hook(self.record_input_size),
            head_input.register_forward_hook(self.record_feature_maps),
        ]

    def record_input_size(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        self.input_size = inputs[0].shape[:1:-1]  # (width, height)

    def record_feature_maps(self, module: nn.Module, inputs: Any, output: Sequence[Tensor]) -> None:
        self.feature_maps = output

    def close(self) -> None:
        """Remove the forward hooks."""
        for handle in self.hook_handles:
            handle.remove()

    def __call__(self, boxes: list[Tensor]) -> Tensor:
        """Return the concatenated (boxes, D) features, for per-image boxes in input coordinates."""
        rois, (input_width, input_height) = bbox2roi(boxes), self.input_size
        features = []
        for level in self.feature_maps:
            scale = [level.shape[3] / input_width, level.shape[2] / input_height]
            level_rois = rois * rois.new_tensor([1, *scale, *scale])
            features.append(roi_align(level.float(), level_rois, 1, sampling_ratio=1, aligned=True))
        return torch.cat(features, 1).flatten(1)


class ClassifierFeatureExtractor(FeatureExtractor):
    """An extractor of the paper's features: the input of the classification layer.

    Args:
        classifier: Name of a dense head's convolution, of a list of one per level, or of the linear
            layer of a ``StandardRoIHead``.

    Raises:
        MMPolypError: If the detector has no such layer.
    """

    def __init__(self, detector: nn.Module, classifier: str) -> None:
        module = dict(detector.named_modules()).get(classifier)
        if module is None:
            raise MMPolypError(f'classifier={classifier!r} is not in {type(detector).__name__}')
        super().__init__(detector)
        layers = list(module) if isinstance(module, nn.ModuleList) else [module]
        self.dim = layers[0].weight.shape[1]
        self.roi_head = detector.roi_head if isinstance(layers[0], nn.Linear) else None
        self.hook_handles += [layer.register_forward_hook(self.record_call) for layer in layers]

    def record_feature_maps(self, module: nn.Module, inputs: Any, output: Sequence[Tensor]) -> None:
        super().record_feature_maps(module, inputs, output)
        self.calls: list[tuple[Tensor, Tensor]] = []  # the classifier's inputs and logits

    def record_call(self, module: nn.Module, inputs: Sequence[Tensor], logits: Tensor) -> None:
        self.calls.append((inputs[0], logits))

    def __call__(self, boxes: list[Tensor]) -> Tensor:
        rois = bbox2roi(boxes)
        if not len(rois):
            return rois.new_zeros(0, self.dim)
        if self.roi_head is not None:
            self.roi_head._bbox_forward([level.float() for level in self.feature_maps], rois)
            return self.calls.pop()[0].float()
        # A dense head: take the cell at the box centre, on the level where its logit is highest.
        image_indices = rois[:, 0].long()
        centres = (rois[:, 1:3] + rois[:, 3:]) / 2
        centres = (centres / rois.new_tensor(self.input_size)).clamp(0, 0.9999)
        features, scores = [], []
        for level, logits in self.calls:
            x, y = (centres * centres.new_tensor(level.shape[2:][::-1])).long().T
            features.append(level[image_indices, :, y, x])
            scores.append(logits[image_indices, :, y, x].amax(1))
        best_levels = torch.stack(scores).argmax(0)
        return torch.stack(features)[best_levels, torch.arange(len(rois))].float()


def build_feature_extractor(detector: nn.Module, classifier: str | None) -> FeatureExtractor:
    """Build the extractor for ``PPGHook(classifier=...)``."""
    if classifier:
        return ClassifierFeatureExtractor(detector, classifier)
    return FeatureExtractor(detector)
