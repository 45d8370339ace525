"""Grad-CAM (Selvaraju et al., 2017) heat maps on a detector's backbone, as in the FPSiam paper."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mmpolyp.plugin  # noqa: F401  before mmdet, which needs its patches

# isort: split
import cv2
import numpy as np
import torch
from mmengine import DefaultScope
from mmengine.dataset import Compose, pseudo_collate
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmpolyp.checkpoints.contents import extract_state_dict, parse_checkpoint_config
from mmpolyp.checkpoints.reader import read_checkpoint
from mmpolyp.data.fov.redaction import Redactor
from mmpolyp.data.io.images import read_image, write_image
from mmpolyp.data.labels.coco_loading import load_coco_labels
from mmpolyp.inference.backends.pytorch import TorchNetwork
from mmpolyp.plugin.datasets.polygons import warp_image
from mmpolyp.plugin.ppg.batch_inference import get_input_transform
from mmpolyp.plugin.ppg.pipelines import get_inference_pipeline, get_type_name
from mmpolyp.structures.coco import get_coco_image_path
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, check_overwrite
from mmpolyp.utils.progress import track_progress
from mmpolyp.visualization.drawing import (
    DETECTION_COLOUR,
    GT_COLOUR,
    draw_boxes,
    make_contact_sheet,
)

# A checkpoint's config is untrusted, so its test pipeline may build only these transforms.
TRUSTED_TRANSFORMS = ('Resize', 'ResizePicture', 'Pad', 'RandomCenterCropPad', 'PackDetInputs')


class KeepGradientsMode(TorchFunctionMode):
    """A mode in which ``detach`` does nothing, so that mmdet's predicted scores have gradients."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is Tensor.detach:
            return args[0]
        if function is Tensor.__deepcopy__:  # which rejects a tensor that has a gradient function
            return args[0].clone()
        if function is Tensor.numpy:
            args = (args[0].detach(),)
        return function(*args, **(kwargs or {}))


class GradCAM:
    """Grad-CAM for the highest-scoring detection of the detector in a checkpoint.

    Raises:
        MMPolypError: If the checkpoint has no detector, or an unsupported test pipeline.
    """

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        config = parse_checkpoint_config(checkpoint)
        if not isinstance(config.get('model'), dict):
            raise MMPolypError('contains no literal model config; use a checkpoint from training')
        network = TorchNetwork(config['model'], extract_state_dict(checkpoint))
        network.head.test_cfg.update(score_thr=0, conf_thr=0, max_per_img=1)
        self.model = network.model
        self.classes = checkpoint['meta'].get('dataset_meta', {}).get('classes') or ()
        load_transform, *transforms = get_inference_pipeline(config)
        self.image_dtype = np.float32 if load_transform.get('to_float32') else np.uint8
        names = [get_type_name(transform) for transform in transforms]
        if untrusted_names := [name for name in names if name not in TRUSTED_TRANSFORMS]:
            raise MMPolypError(
                f'the test pipeline has {untrusted_names}; gradcam supports {TRUSTED_TRANSFORMS}'
            )
        transforms = [item | {'type': name} for item, name in zip(transforms, names, strict=True)]
        with DefaultScope.overwrite_default_scope('mmdet'):
            self.pipeline = Compose([dict(type='LoadFrame'), *transforms])

    def predict_with_gradients(self, image: np.ndarray) -> tuple[Any, list[Tensor]]:
        """Return the ``DetDataSample``, and the backbone's feature maps, which have gradients."""
        feature_maps: list[Tensor] = []

        def record_feature_maps(_module: Any, _inputs: Any, outputs: Sequence[Tensor]) -> tuple:
            feature_maps.extend(output.requires_grad_() for output in outputs)
            return tuple(output.clone() for output in outputs)  # a neck may modify its inputs

        item = self.pipeline({'img': image.astype(self.image_dtype)})
        with self.model.backbone.register_forward_hook(record_feature_maps), KeepGradientsMode():
            [sample] = self.model.test_step(pseudo_collate([item]))
        return sample, feature_maps

    def compute_heatmap(self, image: np.ndarray) -> tuple[np.ndarray, Any]:
        """Compute the heat map of an (H, W, 3) uint8 image.

        It uses the backbone's feature map that contributes most to the score. A feature pyramid
        detects a small lesion on a high-resolution map, so the last map would say little about it.

        Returns:
            An (H, W) array of values from 0 to 1, and the detection as ``InstanceData`` of arrays.
            Without a detection, both are empty: the array is 0.
        """
        sample, feature_maps = self.predict_with_gradients(image)
        instances = sample.pred_instances
        instances = instances[instances.scores.argsort(descending=True)[:1]]
        if not len(instances):
            return np.zeros(image.shape[:2], np.float32), instances.numpy()
        gradients = torch.autograd.grad(instances.scores[0], feature_maps, allow_unused=True)
        feature_map, gradient = max(
            (pair for pair in zip(feature_maps, gradients, strict=True) if pair[1] is not None),
            key=lambda pair: (pair[0] * pair[1]).sum(1).relu().sum().item(),
        )
        channel_weights = gradient.mean((2, 3), keepdim=True)
        heatmap = (channel_weights * feature_map).sum(1)[0].relu().detach().numpy()
        heatmap = cv2.resize(heatmap / (heatmap.max() or 1), sample.batch_input_shape[::-1])
        scale, offset = (value[:2].numpy() for value in get_input_transform(sample, torch.ones(1)))
        to_image = np.column_stack([np.diag(1 / scale), -offset / scale])
        return warp_image(heatmap, to_image, image.shape[1::-1]), instances.numpy()

    def render_heatmap(self, image: np.ndarray) -> np.ndarray:
        """Scale the image's brightness by the heat map, and draw the detection."""
        heatmap, instances = self.compute_heatmap(image)
        overlay = (image * (0.25 + 0.75 * heatmap[..., None])).astype(np.uint8)
        names = dict(enumerate(self.classes))
        captions = [
            f'{names.get(label, label)} {score:.2f}'
            for label, score in zip(instances.labels, instances.scores, strict=True)
        ]
        return draw_boxes(overlay, instances.bboxes, DETECTION_COLOUR, captions)


def load_gt_boxes(gt_path: PathLike, image_paths: Sequence[PathLike]) -> list[np.ndarray]:
    """Return each image's ground-truth boxes as an (N, 4) array of x1, y1, x2, y2.

    Raises:
        MMPolypError: If the COCO file ``gt_path`` does not list one of the images.
    """
    coco, _ = load_coco_labels(gt_path)
    image_ids = {
        get_coco_image_path(gt_path, image).resolve(): image['id'] for image in coco['images']
    }
    gt_boxes = []
    for path in image_paths:
        if (image_id := image_ids.get(Path(path).resolve())) is None:
            raise MMPolypError(f'{path} is not listed in {gt_path}')
        xywh = [box['bbox'] for box in coco['annotations'] if box['image_id'] == image_id]
        gt_boxes.append(np.array([[x, y, x + w, y + h] for x, y, w, h in xywh]).reshape(-1, 4))
    return gt_boxes


def write_gradcam_sheet(
    image_paths: Sequence[PathLike],
    checkpoint_paths: Sequence[PathLike],
    output_path: PathLike,
    gt_path: PathLike | None = None,
    overwrite: bool = False,
) -> None:
    """Write a contact sheet with a row for each image and a heat map for each checkpoint.

    The first column shows the image, with its boxes from the COCO file ``gt_path`` if that is set.
    """
    if Path(output_path).resolve() in {Path(path).resolve() for path in image_paths}:
        raise MMPolypError(f'{output_path} is one of the input images; choose another --out')
    check_overwrite(output_path, overwrite)
    if gt_path:
        gt_boxes = load_gt_boxes(gt_path, image_paths)
    else:
        gt_boxes = [np.zeros((0, 4))] * len(image_paths)
    detectors = []
    for path in checkpoint_paths:
        checkpoint = read_checkpoint(path)
        try:
            detectors.append(GradCAM(checkpoint))
        except MMPolypError as error:
            raise MMPolypError(f'{path}: {error}') from None
    tiles, captions = [], []
    for path, boxes in zip(track_progress(image_paths, 'Images'), gt_boxes, strict=True):
        redacted = Redactor()(read_image(path), lesion_boxes=boxes)
        tiles += [draw_boxes(redacted.image, redacted.map_to_image(boxes), GT_COLOUR)]
        tiles += [detector.render_heatmap(redacted.image) for detector in detectors]
        captions += ['ground truth' if gt_path else 'image', *map(str, checkpoint_paths)]
    write_image(output_path, make_contact_sheet(tiles, captions, len(detectors) + 1, tile_size=320))
