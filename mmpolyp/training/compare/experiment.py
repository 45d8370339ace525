"""One training run of a comparison, cached in a directory that is named by its content hash."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmpolyp.evaluation.comparison.runs import ModelCost, RunMetrics, sample_curves
from mmpolyp.evaluation.metrics import measure
from mmpolyp.structures.coco import load_coco
from mmpolyp.training import configs, jobs
from mmpolyp.training.compare.folds import Fold
from mmpolyp.training.compare.model_cost import measure_model_cost
from mmpolyp.training.content_hash import hash_file_content
from mmpolyp.utils.files import read_json
from mmpolyp.utils.hashing import hash_values


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One row of the grid, with one seed on one fold."""

    row_name: str
    seed: int
    fold: Fold
    detector_config: dict
    pretraining_config: dict | None
    output_directory: Path  # of the whole comparison
    process_count: int
    threshold: float  # of the metrics other than AP

    @property
    def pretraining_directory(self) -> Path:
        """The work directory that all experiments with this pre-training config use."""
        return self.output_directory / 'pretraining' / _hash_config(self.pretraining_config)

    def pretrain_backbone(self) -> Path:
        """Pre-train the backbone, unless that is cached, and return the path of its weights."""
        cfg = Config(self.pretraining_config)
        return jobs.ensure_backbone_file(self._train_model(self.pretraining_directory, cfg))

    def train_and_evaluate(self) -> list[RunMetrics]:
        """Train and run the detector, unless that is cached; return each test set's metrics."""
        cfg, checkpoint = self._train_detector()
        runs = []
        for test_name, gt_path in self.fold.test_paths.items():
            _, detections_path = jobs.evaluate_checkpoint(cfg, checkpoint, gt_path)
            # The cached metrics lack the curves, and are at the default threshold.
            detections = read_json(detections_path)['annotations']
            metrics = measure(
                load_coco(gt_path),
                detections,
                threshold=self.threshold,
                resamples=0,
                truth_file=gt_path,
            ).metrics
            run = RunMetrics(
                row=self.row_name,
                fold=self.fold.index,
                seed=self.seed,
                metrics={
                    key: metrics[key] for key in metrics['intervals'] if metrics[key] is not None
                },
                test=test_name,
                fraction=self.fold.label_fraction,
                curves=sample_curves(metrics),
            )
            runs.append(run)
        return runs

    def measure_cost(self) -> ModelCost:
        """Return the size and the speed of the detector. No other job may run meanwhile."""
        return measure_model_cost(*self._train_detector())

    def _train_detector(self) -> tuple[Config, Path]:
        cfg = Config(self.detector_config)
        if self.pretraining_config:
            configs.set_backbone_weights(cfg, self.pretrain_backbone())
        # The name includes the settings' hash, so that other settings never replace a finished run.
        config_hashes = map(_hash_config, (self.detector_config, self.pretraining_config))
        settings_hash = hash_values(*config_hashes, self.fold.content_hash, length=8)
        name = f'fold{self.fold.index}_seed{self.seed}_{settings_hash}'
        checkpoint = self._train_model(self.output_directory / 'runs' / self.row_name / name, cfg)
        return cfg, checkpoint

    def _train_model(self, work_directory: Path, cfg: Config) -> Path:
        if cfg.get('steps_per_epoch'):  # the step count does not depend on the process count
            epochs = cfg.train_cfg.max_epochs
            configs.set_training_length(cfg, epochs, cfg.steps_per_epoch, self.process_count)
        return jobs.train_or_resume(work_directory, cfg, self.process_count)


def _hash_config(value: Any) -> str:
    """Hash a config value. A file that it names is hashed by content, not by path."""
    if isinstance(value, dict):
        return hash_values({key: _hash_config(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return hash_values([_hash_config(item) for item in value])
    if isinstance(value, str) and os.path.isfile(value):
        # A fold's COCO file contains paths, but its name is its content hash.
        is_fold_file = re.fullmatch(r'[0-9a-f]{16}\.json', Path(value).name)
        return Path(value).name if is_fold_file else str(hash_file_content(value))
    return hash_values(value)
