"""Ground truth padded to fixed shapes, and a collate function that returns whole tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import pseudo_collate
from mmengine.structures import InstanceData
from torch import Tensor

BOX_COUNT_MULTIPLE = 8  # so that batches have few distinct shapes


class PaddedTargets(NamedTuple):
    """The ground truth of N images, with G boxes for each."""

    boxes: Tensor  # (N, G, 4), padded with empty boxes
    labels: Tensor  # (N, G), padded with -1

    @classmethod
    def from_instances(cls, batch_instances: Sequence[InstanceData]) -> 'PaddedTargets':
        """Pad each image's ``bboxes`` and ``labels``. G is at least ``BOX_COUNT_MULTIPLE``."""
        max_count = max(1, *map(len, batch_instances))
        padded_count = BOX_COUNT_MULTIPLE * math.ceil(max_count / BOX_COUNT_MULTIPLE)
        labels = batch_instances[0].labels.new_full((len(batch_instances), padded_count), -1)
        boxes = torch.zeros(*labels.shape, 4, device=labels.device)
        for index, instances in enumerate(batch_instances):
            boxes[index, : len(instances)] = get_box_tensor(instances.bboxes)
            labels[index, : len(instances)] = instances.labels
        return cls(boxes, labels)


def collate_padded(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Collate into ``inputs``, one (N, C, H, W) tensor, and ``targets``, a ``PaddedTargets``.

    A worker then sends three tensors, instead of several for each image. Images that differ in
    size are collated into mmengine's lists.
    """
    images = [sample['inputs'] for sample in samples]
    if len({image.shape for image in images}) > 1:
        return pseudo_collate(samples)
    batch_instances = [sample['data_samples'].gt_instances for sample in samples]
    return {'inputs': torch.stack(images), 'targets': PaddedTargets.from_instances(batch_instances)}
