"""Hard-negative mining with HardNegativeHook."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine.runner import Runner

from helpers.batch_recorder import BatchRecorder
from helpers.training import build_tiny_config, load_weights_only
from mmpolyp.plugin.ppg.batch_inference import BatchPredictor


def test_hook_scores_every_negative_and_oversamples_hardest(labelled, tmp_path, monkeypatch):
    directory = tmp_path / 'negatives'
    directory.mkdir()
    for index in range(6):
        cv2.imwrite(str(directory / f'{index}.png'), np.full((64, 64, 3), 99, np.uint8))
    original_detect = BatchPredictor.detect

    def detect_in_one_frame(self, paths):
        for detections in original_detect(self, paths):
            detections.scores = torch.tensor([0.9] if detections.path.endswith('4.png') else [])
            yield detections

    monkeypatch.setattr(BatchPredictor, 'detect', detect_in_one_frame)
    hook = dict(
        type='HardNegativeHook', clean=str(directory), ratio=2, rounds=2, images_per_round=3
    )
    options = {'default_hooks.negatives': hook, 'train_cfg.max_epochs': 3}
    runner = Runner.from_cfg(build_tiny_config('realtime_n', labelled, tmp_path, options))
    recorder = BatchRecorder()
    runner.register_hook(recorder)
    runner.train()

    negative_batches = [batch[4:] for batch in recorder.batches]  # after the 4 labelled images
    assert {len(batch) for batch in negative_batches} == {8}
    assert not any(len(sample.gt_instances) for batch in negative_batches for sample in batch)
    last_epoch = [Path(sample.img_path).name for batch in negative_batches[-3:] for sample in batch]
    assert last_epoch.count('4.png') > 12  # of 24; uniform sampling would give 4
    scores = load_weights_only(tmp_path / 'epoch_3.pth')['hard_negatives']['scores']
    assert sorted(scores.values()) == pytest.approx([0] * 5 + [0.9])
