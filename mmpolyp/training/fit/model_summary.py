"""Running an exported model of ``fit`` on a split, and summarising its accuracy and speed."""

from functools import partial
from pathlib import Path

import torch

from mmpolyp.data.sources.coco_images import iter_coco_images
from mmpolyp.data.sources.media_files import DETECTIONS_FILE_NAME
from mmpolyp.evaluation.metrics import Evaluation
from mmpolyp.evaluation.report.training_summary import ModelSummary
from mmpolyp.inference.detection_job.job import detect
from mmpolyp.inference.detector import Detector
from mmpolyp.structures.coco import Coco, load_coco
from mmpolyp.training.speed import SAMPLE_FRAME_COUNT, describe_processor, measure_frame_rate
from mmpolyp.utils.files import read_json


class ExportedModel:
    """A model directory's detector, and a description of the device on which it runs."""

    def __init__(self, directory: Path) -> None:
        self.name, self.detector = directory.name, Detector(directory)
        metadata = self.detector.metadata
        is_torch = metadata.runtime == 'torch'
        processor = describe_processor(is_gpu=is_torch and torch.cuda.is_available())
        self.device = f'{processor}, {"PyTorch" if is_torch else "OpenVINO"}, {metadata.precision}'

    def detect_split(self, gt_path: Path, output_directory: Path) -> Coco:
        """Run ``detect`` on the images of ``gt_path``, and return its detections.json."""
        detect(self.detector, gt_path, output_directory, draw=False, overwrite=True)
        return read_json(output_directory / DETECTIONS_FILE_NAME)

    def summarise(self, evaluation: Evaluation, gt_path: Path) -> ModelSummary:
        """Return ``evaluation``'s metrics, with the frame rate on images of ``gt_path``."""
        detector, metrics = self.detector, evaluation.metrics
        images = load_coco(gt_path)['images'][:SAMPLE_FRAME_COUNT]
        frames = [pixels for _, pixels in iter_coco_images(gt_path, images)]
        predict = partial(detector.predict_frame, min_score=detector.threshold)
        keys = [key for key in metrics['intervals'] if metrics[key] is not None]
        return ModelSummary(
            name=self.name,
            size=detector.metadata.size,
            threshold=metrics['threshold'],
            frames_per_second=measure_frame_rate(predict, frames),
            device=self.device,
            measures={key: metrics[key] for key in keys},
            intervals={key: metrics['intervals'][key] for key in keys},
        )
