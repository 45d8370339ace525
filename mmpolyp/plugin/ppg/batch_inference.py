"""Batched inference on image files, with flip test-time augmentation (TTA) and box features."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.structures.bbox import bbox_flip
from mmdet.structures.mask import mask2bbox
from mmengine.dataset import Compose, pseudo_collate
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.ops import nms

from mmpolyp.plugin.engine.precision import (
    convert_to_channels_last,
    run_in_dtype,
    select_inference_dtype,
)
from mmpolyp.plugin.ppg.features import FeatureExtractor
from mmpolyp.plugin.ppg.fusion import FUSION_IOU_THRESHOLD, FrameDetections, fuse_detections
from mmpolyp.plugin.ppg.outlines import trace_outlines
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.progress import track_progress

BATCH_SIZE = 8
MAX_DETECTIONS_PER_IMAGE = 10
FLIP_DIRECTIONS = {1: 'vertical', 2: 'horizontal'}  # by the flipped axis of a (C, H, W) tensor
FLIP_AXES = (), (1, 2), (1,), (2,)  # for each TTA view


def get_input_transform(sample: Any, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``(scale, offset)`` from original image coordinates to network input coordinates.

    Both have shape (4,), and the dtype and device of ``boxes``.
    """
    top, _, left, _ = sample.get('border', (0, 0, 0, 0))
    scale = boxes.new_tensor(sample.get('scale_factor', (1, 1))).repeat(2)
    origin = boxes.new_tensor(sample.get('crop_origin', (0, 0))).repeat(2)
    return scale, boxes.new_tensor([left, top, left, top]) - origin * scale


def map_boxes_to_input(boxes: Tensor, sample: Any) -> Tensor:
    """Map ``boxes`` from original image coordinates to network input coordinates."""
    scale, offset = get_input_transform(sample, boxes)
    return boxes * scale + offset


def flip_boxes_back(
    boxes: Tensor, sample: Any, input_shape: Sequence[int], axes: Sequence[int]
) -> Tensor:
    """Undo a flip along ``axes``, for ``boxes`` in original image coordinates.

    The flip was applied to the network input, which may be cropped and padded, so it is undone in
    input coordinates.
    """
    scale, offset = get_input_transform(sample, boxes)
    boxes = boxes * scale + offset
    for axis in axes:
        boxes = bbox_flip(boxes, input_shape, FLIP_DIRECTIONS[axis])
    return (boxes - offset) / scale


class InferenceDataset(Dataset):
    """Image files passed through a test pipeline. An unreadable file is logged, and yields None."""

    def __init__(self, paths: Sequence[str], pipeline: Sequence[dict]) -> None:
        self.paths, self.pipeline = paths, Compose(pipeline)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict | None:
        try:
            item = self.pipeline({'img_path': self.paths[index]})
        except MMPolypError as error:
            print_log(f'Skipped {error}', 'current', logging.WARNING)
            return None
        item['data_samples'].set_metainfo({'img_path': self.paths[index]})
        return item


def make_outputs_contiguous(
    module: nn.Module, inputs: Any, feature_maps: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Undo channels-last, as a forward hook: some mmdet heads decode only contiguous tensors."""
    return tuple(feature_map.contiguous() for feature_map in feature_maps)


@contextmanager
def enable_fast_inference(detector: nn.Module) -> Iterator[None]:
    """Enter evaluation mode without gradients, with the backbone in bf16 where supported."""
    device, was_training = next(detector.parameters()).device, detector.training
    backbone = detector.backbone
    with torch.no_grad(), ExitStack() as stack:
        stack.callback(detector.train, was_training)
        stack.enter_context(backbone.register_forward_pre_hook(convert_to_channels_last))
        stack.enter_context(
            run_in_dtype(backbone, device, select_inference_dtype(device), torch.float32)
        )
        stack.enter_context(backbone.register_forward_hook(make_outputs_contiguous))
        detector.eval()
        yield


@dataclass(kw_only=True)
class BatchPredictor:
    """A detector with its test pipeline. Unreadable images are omitted from all results.

    Attributes:
        feature_extractor: Computes the feature vector of each box, for comparison with prototypes.
        flip_count: Number of TTA views whose detections are fused: 1, 2 or 4.
        worker_count: Number of data loader workers.
    """

    detector: nn.Module
    pipeline: Sequence[dict]
    feature_extractor: FeatureExtractor | None = None
    flip_count: int = 1
    worker_count: int = 0

    def detect(self, paths: Sequence[str]) -> Iterator[FrameDetections]:
        """Yield the detections of each image."""
        for batch in self.iter_batches(paths):
            views = [self.detect_flipped(batch, axes) for axes in FLIP_AXES[: self.flip_count]]
            yield from map(fuse_detections, zip(*views, strict=True))

    def extract_features(self, boxes_by_path: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield each path with the features of its boxes, given in original image coordinates."""
        for batch in self.iter_batches(list(boxes_by_path)):
            samples = self.predict_batch(batch)
            paths = [sample.img_path for sample in samples]
            features = self.get_batch_features([boxes_by_path[path] for path in paths], samples)
            yield from zip(paths, features, strict=True)

    def iter_batches(self, paths: Sequence[str]) -> Iterator[dict]:
        """Yield collated batches of the readable images."""
        dataset = InferenceDataset(paths, self.pipeline)
        worker_count = self.worker_count if len(paths) > BATCH_SIZE else 0
        loader = DataLoader(dataset, BATCH_SIZE, num_workers=worker_count, collate_fn=list)
        for items in track_progress(loader, 'Running inference on batches'):
            if readable := [item for item in items if item is not None]:
                yield pseudo_collate(readable)

    def predict_batch(self, batch: dict) -> list:
        """Run the detector, and return a ``DetDataSample`` per image."""
        with enable_fast_inference(self.detector):
            return self.detector.test_step(batch)

    @torch.no_grad()
    def get_batch_features(self, batch_boxes: list[Tensor], samples: list) -> Sequence[Tensor]:
        """Return the (boxes, D) features of each image, from the most recent forward pass."""
        if self.feature_extractor is None:
            return [torch.zeros(len(boxes), 0) for boxes in batch_boxes]
        rois = [
            map_boxes_to_input(boxes.to(samples[0].pred_instances.scores), sample)
            for boxes, sample in zip(batch_boxes, samples, strict=True)
        ]
        return self.feature_extractor(rois).cpu().split([len(boxes) for boxes in batch_boxes])

    def detect_flipped(self, batch: dict, axes: tuple[int, ...]) -> list[FrameDetections]:
        """Detect in the images flipped along ``axes``, and flip the boxes back."""
        images = [image.flip(axes) for image in batch['inputs']]
        samples = self.predict_batch({**batch, 'inputs': images})
        predictions = []
        for sample in samples:
            instances = sample.pred_instances
            if 'masks' in instances and not instances.bboxes.any():  # SOLO predicts no boxes
                instances.bboxes = mask2bbox(instances.masks)
            instances.bboxes, instances.scores = instances.bboxes.float(), instances.scores.float()
            keep = nms(instances.bboxes, instances.scores, FUSION_IOU_THRESHOLD)
            predictions.append(instances[keep[:MAX_DETECTIONS_PER_IMAGE]].cpu())
        batch_boxes = [instances.bboxes for instances in predictions]
        batch_features = self.get_batch_features(batch_boxes, samples)
        return [
            FrameDetections(
                path=sample.img_path,
                shape=tuple(sample.ori_shape),
                boxes=flip_boxes_back(instances.bboxes, sample, image.shape[1:], axes),
                scores=instances.scores,
                labels=instances.labels.long(),
                features=features,
                outlines=trace_outlines(instances.masks, axes) if 'masks' in instances else None,
            )
            for image, sample, instances, features in zip(
                images, samples, predictions, batch_features, strict=True
            )
        ]
