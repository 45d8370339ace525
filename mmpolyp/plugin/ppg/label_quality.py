"""Precision and recall of pseudo-labels, against ground truth that is withheld from training."""

import os
from collections import Counter
from collections.abc import Sequence

import torch
from mmengine.runner import Runner
from torchvision.ops import box_iou

from mmpolyp.plugin.datasets.frames import FrameDataset
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths
from mmpolyp.utils.errors import MMPolypError

MATCH_IOU = 0.5


def count_true_positives(instances: Sequence[dict], gt_instances: Sequence[dict]) -> int:
    """Match one image's mmdet instances as COCO does: greedily by score, within each class."""
    unmatched = list(gt_instances)
    for instance in sorted(instances, key=lambda instance: -instance['score']):
        candidates = [item for item in unmatched if item['bbox_label'] == instance['bbox_label']]
        if candidates:
            gt_boxes = torch.tensor([item['bbox'] for item in candidates])
            iou, index = box_iou(torch.tensor([instance['bbox']]), gt_boxes)[0].max(0)
            if iou >= MATCH_IOU:
                unmatched.remove(candidates[index])
    return len(gt_instances) - len(unmatched)


class WithheldBoxes:
    """The ground truth of some or all images of a pool. Boxes of other ``classes`` are omitted.

    Raises:
        MMPolypError: If the COCO file ``path`` has no image of ``pool``, or none of ``classes``.
    """

    def __init__(self, path: str, classes: Sequence[str], pool: FrameDataset) -> None:
        coco = load_coco_with_absolute_paths(path)
        labels = {
            category['id']: classes.index(category['name'])
            for category in coco['categories']
            if category['name'] in classes
        }
        if not labels:
            raise MMPolypError(f'withheld={path} has none of the classes {list(classes)}')
        paths = {image['id']: os.path.realpath(image['file_name']) for image in coco['images']}
        self.instances: dict[str, list[dict]] = {image_path: [] for image_path in paths.values()}
        for annotation in coco['annotations']:
            if annotation['category_id'] in labels and not annotation.get('iscrowd'):
                x, y, width, height = map(float, annotation['bbox'])
                box, label = [x, y, x + width, y + height], labels[annotation['category_id']]
                instance = {'bbox': box, 'bbox_label': label}
                self.instances[paths[annotation['image_id']]].append(instance)
        pool_paths = (pool.get_data_info(index)['img_path'] for index in range(len(pool)))
        if not any(os.path.realpath(image_path) in self.instances for image_path in pool_paths):
            raise MMPolypError(f'withheld={path} lists no image of the pool {pool.source}')

    def count_outcomes(self, paths: Sequence[str], records: Sequence[dict]) -> Counter[str]:
        """Count boxes and frames in a round that labelled ``paths``, and selected ``records``."""
        selected = {record['img_path']: record['instances'] for record in records}
        counts: Counter[str] = Counter()
        for path in set(paths):
            if (gt_instances := self.instances.get(os.path.realpath(path))) is not None:
                instances = selected.get(path, [])
                is_negative = path in selected and not instances
                counts.update(
                    gt_boxes=len(gt_instances),
                    pseudo_labels=len(instances),
                    true_positives=count_true_positives(instances, gt_instances),
                    negative_frames=int(is_negative),
                    false_negative_frames=int(is_negative and bool(gt_instances)),
                )
        return counts

    def log_quality(self, runner: Runner, paths: Sequence[str], records: Sequence[dict]) -> None:
        """Write a round's precision and recall to the log and to the visualiser's backends."""
        counts = self.count_outcomes(paths, records)
        scalars, parts = {}, []
        for name, total in ('precision', counts['pseudo_labels']), ('recall', counts['gt_boxes']):
            if total:
                scalars[f'pseudo_labels/{name}'] = value = counts['true_positives'] / total
                parts.append(f'{name} {value:.3f} ({counts["true_positives"]} of {total})')
            else:
                parts.append(f'{name} undefined')
        runner.logger.info(
            f'Against the withheld boxes at IoU {MATCH_IOU}: {", ".join(parts)}. '
            f'{counts["false_negative_frames"]} of {counts["negative_frames"]} negative frames '
            'have a lesion.'
        )
        runner.visualizer.add_scalars(scalars, step=runner.iter)
