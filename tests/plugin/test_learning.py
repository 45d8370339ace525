"""End-to-end training: a detector trained from scratch must reach a minimum held-out AP."""

import json
import uuid

import pytest
from mmengine.runner import Runner
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmpolyp.training import runner


def test_trained_detector_generalises_to_held_out_clips(learned, tmp_path):
    cfg = learned.cfg.copy()
    cfg.update(work_dir=str(tmp_path), experiment_name=uuid.uuid4().hex)
    cfg.test_evaluator = dict(type='LesionMetric', outfile=str(tmp_path / 'detections.json'))
    val_settings = dict(val_dataloader=cfg.test_dataloader, val_evaluator=cfg.test_evaluator)
    untrained = Runner.from_cfg({**cfg, **val_settings, 'val_cfg': {}})
    untrained.model.init_weights()
    assert untrained.val()['lesion/AP50'] < 0.1

    cfg.load_from = str(learned.checkpoint)
    metrics = runner.run_testing(cfg)
    # The bounds are loose, because floating-point results differ between CPUs.
    assert metrics['lesion/AP50'] > 0.5 and metrics['lesion/AP'] > 0.2

    gt_coco = COCO(learned.held_out)
    gt_coco.dataset.setdefault('info', {})
    detections = json.loads((tmp_path / 'detections.json').read_text())['annotations']
    reference = COCOeval(gt_coco, gt_coco.loadRes(detections), 'bbox')
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert metrics['lesion/AP'] == pytest.approx(reference.stats[0], abs=1e-4)
