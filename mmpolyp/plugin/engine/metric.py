"""An mmengine metric with the results of ``mmpolyp evaluate``: COCO mAP and clinical metrics."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mmengine.evaluator import BaseMetric
from mmengine.logging import MMLogger
from mmengine.registry import METRICS

from mmpolyp.data.labels.coco_loading import load_coco_labels
from mmpolyp.evaluation.clinical_metrics import DEFAULT_MATCH_IOU
from mmpolyp.evaluation.metrics import DEFAULT_ALARM_SECONDS, measure
from mmpolyp.structures.coco import Coco, get_coco_image_path, save_coco
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import get_relative_path


@METRICS.register_module()
class LesionMetric(BaseMetric):
    """COCO AP and the clinical metrics, as ``lesion/AP`` and so on, without confidence intervals.

    The values are those of metrics.json, with AP from 0 to 1; a log line shows AP from 0 to 100.
    Metrics that are undefined for the data are omitted. Only the dataset's classes are evaluated.

    Args:
        ann_file: The ground truth COCO file. Defaults to the dataset's ``ann_file``.
        outfile: The path of a ``detections.json`` to write at each evaluation.
        threshold, iou, alarm_seconds, fps: As in ``mmpolyp.measure``.
    """

    default_prefix = 'lesion'

    def __init__(
        self,
        ann_file: str | None = None,
        outfile: str | None = None,
        threshold: float | None = None,
        iou: float = DEFAULT_MATCH_IOU,
        alarm_seconds: float = DEFAULT_ALARM_SECONDS,
        fps: float | None = None,
        collect_device: str = 'cpu',
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device=collect_device, prefix=prefix)
        self.ann_file, self.outfile = ann_file, outfile
        self.measure_kwargs: dict[str, Any] = dict(
            threshold=threshold, iou=iou, alarm_seconds=alarm_seconds, fps=fps
        )

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            instances = sample['pred_instances']
            boxes = instances['bboxes'].cpu().double().clone()
            # Convert xyxy to xywh. CenterNet can predict a negative size.
            boxes[:, 2:] = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0)
            predictions = zip(
                boxes.tolist(),
                instances['scores'].tolist(),
                instances['labels'].tolist(),
                strict=True,
            )
            self.results.append((sample['img_id'], list(predictions)))

    def compute_metrics(self, results: list) -> dict[str, float]:
        metainfo = self.dataset_meta or {}
        if isinstance(metainfo, list):
            raise MMPolypError(
                'LesionMetric evaluates one COCO file, but the dataset is a ConcatDataset; merge '
                "the files with mmpolyp import, or use mmdet's MultiDatasetsEvaluator"
            )
        ann_file = self.ann_file or metainfo.get('ann_file')
        if not ann_file:
            raise MMPolypError("LesionMetric needs ann_file, as the dataset's metainfo has none")
        predictions_by_image = dict(results)  # a sampler may repeat images to pad every rank
        image_directory = (
            metainfo.get('image_directory') if ann_file == metainfo.get('ann_file') else None
        )
        ground_truth, _ = load_coco_labels(ann_file, image_directory)
        ground_truth = _select_images(ground_truth, predictions_by_image, ann_file)
        category_ids = _get_category_ids(ground_truth, metainfo)
        ground_truth = _select_categories(ground_truth, category_ids)
        category_id_by_label = dict(enumerate(category_ids))
        try:
            detections = [
                {
                    'image_id': image_id,
                    'category_id': category_id_by_label[label],
                    'bbox': box,
                    'score': score,
                }
                for image_id, predictions in predictions_by_image.items()
                for box, score, label in predictions
            ]
        except KeyError as error:
            raise MMPolypError(
                f'{ann_file} has {len(category_ids)} classes, but the model predicted label {error}'
            ) from None
        metrics = measure(
            ground_truth, detections, resamples=0, truth_file=ann_file, **self.measure_kwargs
        ).metrics
        if metrics['AP'] is not None:
            MMLogger.get_current_instance().info(
                f'AP {100 * metrics["AP"]:.1f}, AP50 {100 * metrics["AP50"]:.1f}'
            )
        if self.outfile:
            self._save_detections(ground_truth, detections, ann_file, self.outfile)
        return {name: metrics[name] for name in metrics['intervals'] if metrics[name] is not None}

    def _save_detections(
        self, ground_truth: Coco, detections: list[dict], ann_file: str, outfile: str
    ) -> None:
        if Path(outfile).resolve() == Path(ann_file).resolve():
            raise MMPolypError(f'outfile={outfile} would overwrite the ground truth (ann_file)')
        # Only the directory is resolved: images are relative to ann_file even if it is a symlink.
        gt_path = Path(ann_file).parent.resolve() / Path(ann_file).name
        output_directory = Path(outfile).parent.resolve()
        coco = {
            'videos': ground_truth['videos'],
            'categories': ground_truth['categories'],
            'images': [
                {
                    **image,
                    'file_name': get_relative_path(
                        get_coco_image_path(gt_path, image), output_directory
                    ),
                }
                for image in ground_truth['images']
            ],
            'annotations': [
                {'id': index + 1, **detection} for index, detection in enumerate(detections)
            ],
            'threshold': self.measure_kwargs['threshold'],
        }
        save_coco(outfile, coco)


def _get_category_ids(ground_truth: Coco, metainfo: dict) -> list[int]:
    """Return the category id of each label, as the dataset with this ``metainfo`` assigns them."""
    categories, classes = ground_truth['categories'], metainfo.get('classes') or ()
    named_ids = [category['id'] for category in categories if category['name'] in classes]
    # mmdet's CocoDataset records no cat_ids, and keeps the order of the file.
    return metainfo.get('cat_ids') or named_ids or sorted(entry['id'] for entry in categories)


def _select_categories(ground_truth: Coco, category_ids: Collection[int]) -> Coco:
    return ground_truth | {
        key: [entry for entry in ground_truth[key] if entry[id_key] in category_ids]
        for key, id_key in (('categories', 'id'), ('annotations', 'category_id'))
    }


def _select_images(ground_truth: Coco, image_ids: Collection[int], ann_file: str) -> Coco:
    """Restrict the ground truth to ``image_ids``, a subset if the dataset has ``indices``."""
    images = [image for image in ground_truth['images'] if image['id'] in image_ids]
    if len(images) < len(image_ids):
        raise MMPolypError(f'{ann_file}: the dataset has images that this file does not list')
    total_count = len(ground_truth['images'])
    if len(images) < total_count:
        MMLogger.get_current_instance().warning(
            f'Only {len(images)} of the {total_count} images of {ann_file} are evaluated'
        )
    annotations = [box for box in ground_truth['annotations'] if box['image_id'] in image_ids]
    return {**ground_truth, 'images': images, 'annotations': annotations}
