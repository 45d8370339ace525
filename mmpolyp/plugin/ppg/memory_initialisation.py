"""Initialisation of PPG's memory bank from the labelled images."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmpolyp.plugin.engine.sharding import gather_lists, get_rank_shard
from mmpolyp.plugin.ppg.batch_inference import BatchPredictor
from mmpolyp.plugin.ppg.memory import PPGMemoryBank


def gather_features(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate all ranks' tensors on the CPU, in rank order, to keep memory banks identical."""
    all_features, all_labels = zip(
        *gather_lists([(features.detach().cpu(), labels.cpu())]), strict=True
    )
    return torch.cat(all_features), torch.cat(all_labels)


def sample_instances(
    dataset: Any, count_per_class: int, rng: np.random.Generator
) -> dict[str, list[dict]]:
    """Sample images until each class has ``count_per_class`` instances, or none remain.

    Returns the instances of the sampled images, by path.
    """
    instances_by_path: dict[str, list[dict]] = {}
    counts: Counter[int] = Counter()
    for index in rng.permutation(len(dataset)).tolist():
        record = dataset.get_data_info(index)
        if record.get('is_extra'):  # may have pseudo-labels
            continue
        instances = [item for item in record['instances'] if not item.get('ignore_flag')]
        labels = [instance['bbox_label'] for instance in instances]
        is_needed = any(counts[label] < count_per_class for label in labels)
        if is_needed and record['img_path'] not in instances_by_path:
            instances_by_path[record['img_path']] = instances
            counts.update(labels)
    return instances_by_path


def fill_memory(
    memory: PPGMemoryBank, predictor: BatchPredictor, dataset: Any, rng: np.random.Generator
) -> None:
    """Replace the contents of ``memory`` with the features of random ground-truth boxes."""
    instances = sample_instances(dataset, memory.size, rng)
    gt_boxes = {
        path: torch.tensor([instance['bbox'] for instance in instances[path]], dtype=torch.float32)
        for path in get_rank_shard(list(instances))
    }
    features, labels = [memory.vectors[0, :0]], []  # an empty (0, dim), for a rank with no images
    for path, image_features in predictor.extract_features(gt_boxes):
        features.append(image_features)
        labels += [instance['bbox_label'] for instance in instances[path]]
    memory.fill(*gather_features(torch.cat(features), torch.tensor(labels, dtype=torch.long)))
