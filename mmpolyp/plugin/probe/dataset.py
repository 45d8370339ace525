"""The labelled images of the linear probe, and a lesion label for each feature map cell."""

import math
from collections import defaultdict
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmpolyp.data.fov.network_input import NetworkInput
from mmpolyp.data.labels.coco_loading import load_coco_labels
from mmpolyp.data.sources.coco_images import iter_coco_images
from mmpolyp.data.splits.groups import find_groups
from mmpolyp.plugin.datasets.data_checks import require_labels
from mmpolyp.plugin.probe.linear import compute_probe_ap
from mmpolyp.structures.coco_sets import sample_evenly
from mmpolyp.utils.errors import MMPolypError

FOLD_COUNT = 4
MAX_BATCH_SIZE = 16


def label_lesion_cells(gt_boxes: Tensor, row_count: int, column_count: int) -> Tensor:
    """Return a (row_count, column_count) mask of the feature map cells that cover a lesion.

    Along each axis, the cell's centre must be inside the box, or the box's centre inside the cell.

    Args:
        gt_boxes: Shape (N, 4), in xyxy format, normalised by the image's width and height.
    """
    axis_masks = []
    for axis, cell_count in ((1, row_count), (0, column_count)):
        start, end = cell_count * gt_boxes[:, axis, None], cell_count * gt_boxes[:, axis + 2, None]
        cell_centres = torch.arange(cell_count) + 0.5
        is_inside_box = (start <= cell_centres) & (cell_centres <= end)
        contains_box_centre = (cell_centres - (start + end) / 2).abs() <= 0.5
        axis_masks.append(is_inside_box | contains_box_centre)
    row_mask, column_mask = axis_masks
    return (row_mask[:, :, None] & column_mask[:, None, :]).any(0)


def use_batch_statistics(backbone: nn.Module) -> ExitStack:
    """Return a context in which BatchNorm layers ignore their running statistics.

    Those track the augmented views, so they would change the AP even if nothing were learnt.
    """
    stack = ExitStack()
    for layer in backbone.modules():
        if isinstance(layer, _BatchNorm):
            overrides = {'running_mean': None, 'running_var': None}
            stack.enter_context(mock.patch.dict(layer._buffers, overrides))
    return stack


class ProbeDataset:
    """Images with a lesion, preprocessed as for a detector, and split into cross-validation folds.

    Args:
        ann_file: A COCO file.
        max_image_count: The maximum number of images, which are sampled at even intervals.
        size: The edge length of the images, in pixels.

    Raises:
        MMPolypError: If the images come from fewer than two patients or videos.
    """

    def __init__(self, ann_file: str, max_image_count: int, size: int) -> None:
        require_labels(ann_file)
        coco, _ = load_coco_labels(ann_file)
        boxes_by_image = defaultdict(list)
        for annotation in coco['annotations']:
            x, y, width, height = annotation['bbox']
            boxes_by_image[annotation['image_id']].append((x, y, x + width, y + height))
        positive_records = [record for record in coco['images'] if record['id'] in boxes_by_image]
        image_ids = [record['id'] for record in coco['images']]
        group_by_image = dict(zip(image_ids, find_groups(coco), strict=True))
        network_input = NetworkInput(size=(size, size))
        images, groups, self.gt_boxes = [], [], []
        for record, frame in iter_coco_images(
            ann_file, sample_evenly(positive_records, max_image_count)
        ):
            image, (x1, y1, x2, y2) = network_input(frame)
            cropped_boxes = np.array(boxes_by_image[record['id']]) - (x1, y1) * 2
            self.gt_boxes.append(torch.from_numpy(cropped_boxes / ((x2 - x1, y2 - y1) * 2)))
            images.append(image)
            groups.append(group_by_image[record['id']])
        if len(set(groups)) < 2:
            raise MMPolypError(
                f'{ann_file}: the probe needs lesions from at least two patients or videos'
            )
        self.images = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        # Each patient or video is in one fold, so that neighbouring frames cannot leak.
        self.fold_ids = torch.from_numpy(np.unique(groups, return_inverse=True)[1] % FOLD_COUNT)

    @torch.no_grad()
    def evaluate_backbone(self, backbone: nn.Module, normalisation: dict[str, Any]) -> float:
        """Return the linear probe's AP, from 0 to 1, on the last feature map of ``backbone``.

        Args:
            backbone: A backbone in eval mode.
            normalisation: The ``mean``, ``std`` and ``rgb`` flag of its input.
        """
        device = next(backbone.parameters()).device
        mean, std = (
            torch.tensor(normalisation[key], device=device).view(3, 1, 1) for key in ('mean', 'std')
        )
        images = self.images.flip(1) if normalisation['rgb'] else self.images
        batches = images.tensor_split(math.ceil(len(images) / MAX_BATCH_SIZE))  # of similar size
        with use_batch_statistics(backbone):
            outputs = [backbone((batch.to(device) - mean) / std)[-1] for batch in batches]
        feature_maps = torch.cat(outputs).float()
        if feature_maps.ndim != 4:
            raise MMPolypError(
                'the probe needs a feature map of shape (N, C, H, W), but the backbone returns '
                f'{tuple(feature_maps.shape)}'
            )
        row_count, column_count = feature_maps.shape[2:]
        is_lesion = torch.stack(
            [label_lesion_cells(boxes, row_count, column_count) for boxes in self.gt_boxes]
        )
        fold_ids = self.fold_ids.repeat_interleave(row_count * column_count)
        features = feature_maps.permute(0, 2, 3, 1).flatten(0, 2)
        return compute_probe_ap(features, is_lesion.flatten().to(device), fold_ids.to(device))
