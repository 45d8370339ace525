"""Labelling the pool with the teacher, once, into a COCO file."""

import random
from pathlib import Path

import numpy as np
from mmengine.registry import DefaultScope

from mmpolyp.evaluation.metrics import measure
from mmpolyp.plugin.engine.workers import get_loader_worker_count
from mmpolyp.plugin.ppg.label_file import save_pseudo_labels
from mmpolyp.plugin.ppg.label_selection import PseudoLabelSelector, compute_repeat_factors
from mmpolyp.plugin.ppg.labeller import PseudoLabeller
from mmpolyp.plugin.ppg.teacher import DetectorTeacher
from mmpolyp.structures.coco import load_coco, save_coco
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths
from mmpolyp.training import jobs
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.recipe import PoolLabelSettings
from mmpolyp.training.run_directory import PSEUDO_LABELS_FILE
from mmpolyp.utils.files import read_json, write_atomically


def label_pool(
    context: RunContext, settings: PoolLabelSettings, checkpoint: Path, val_detections_path: Path
) -> Path:
    """Return the path of the teacher's labels for the pool, writing them if they are missing.

    Args:
        checkpoint: The teacher's, in its stage directory.
        val_detections_path: The teacher's detections on the validation split. They decide which
            frames without a detection may be trusted as negatives.
    """
    output_path = context.run_directory / PSEUDO_LABELS_FILE
    if output_path.exists():
        return output_path
    ground_truth = load_coco(context.data_directory / 'val.json')
    detections = read_json(val_detections_path)
    result = measure(ground_truth, detections, threshold=settings.score_thr, resamples=0)
    lesion_scores = result.matches.frame_tp_scores[result.matches.has_lesion].clip(0)
    is_sensitive = result.metrics['frame_sensitivity'] >= settings.min_sensitivity
    selector = PseudoLabelSelector(
        score_thr=settings.score_thr,
        similarity_thr=None,
        ambiguous_thr=settings.ambiguous_thr,
        negative_thr=settings.negative_thr,
        strict_thr=settings.strict_thr,
        max_negative_thr=float(
            np.quantile(lesion_scores, settings.max_missed_fraction, method='lower')
        ),
    )
    pool = load_coco_with_absolute_paths(context.data_directory / 'unlabelled.json')['images']
    # In random order, since the first negatives are selected.
    images = random.Random(0).sample(pool, min(len(pool), settings.max_frames))
    with jobs.suppress_console_log(), DefaultScope.overwrite_default_scope('mmdet'):
        teacher = DetectorTeacher(
            str(checkpoint.with_name(jobs.CONFIG_FILE)),
            str(checkpoint),
            context.classes,
            flips=settings.flips,
            workers=get_loader_worker_count(),
        )
        labeller = PseudoLabeller(
            classes=context.classes,
            predictors=[teacher],
            selector=selector,
            negative_ratio=settings.max_negatives_per_positive if is_sensitive else 0,
        )
        records = labeller([image['file_name'] for image in images])
    with write_atomically(output_path) as temporary_path:  # in the same directory
        save_pseudo_labels(temporary_path, records, context.classes)
        labels = load_coco(temporary_path)
        weights = compute_repeat_factors(records, settings.class_balance)
        for image, weight in zip(labels['images'], weights, strict=True):
            image['sample_weight'] = weight
        save_coco(temporary_path, labels)
    return output_path
