"""The base of the pseudo-labelling hooks: schedules rounds, and adds their frames to batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.utils.data import ConcatDataset

from mmpolyp.plugin.datasets.batch_mixing import (
    compute_top_up_weights,
    extend_batch,
    iter_extra_batches,
)
from mmpolyp.plugin.datasets.frames import FrameDataset
from mmpolyp.plugin.datasets.in_memory import build_in_memory_dataset, copy_skipped_transforms
from mmpolyp.plugin.ppg import dry_run, pipelines
from mmpolyp.plugin.ppg.extensions import Extensions
from mmpolyp.plugin.ppg.label_file import get_pseudo_label_path, save_pseudo_labels
from mmpolyp.plugin.ppg.label_quality import WithheldBoxes
from mmpolyp.plugin.ppg.label_selection import compute_repeat_factors
from mmpolyp.plugin.ppg.labeller import PseudoLabeller
from mmpolyp.utils.errors import MMPolypError

CHECKPOINT_KEY = 'ppg'


class PseudoLabelHook(Hook, ABC):
    """A hook that labels a pool in rounds, and appends pseudo-labelled images to each batch.

    Round K writes ``pseudo_labels/round_K.json`` in the work directory. Checkpoints store the
    current pseudo-labels under ``CHECKPOINT_KEY``. A dry run precedes the first step.

    Args:
        unlabelled: A directory of images, a pool or a COCO file.
        warmup: Fraction of training before the first round.
        rounds: Number of rounds, evenly spaced after the warm-up.
        ratio: Number of pseudo-labelled images per labelled image in a batch.
        withheld: A COCO file with ground truth for images of the pool. It is used only to log each
            round's precision and recall.
    """

    def __init__(
        self,
        unlabelled: str,
        warmup: float,
        rounds: int,
        ratio: float,
        withheld: str | None,
        extensions: Extensions,
    ) -> None:
        if not (0 <= warmup < 1 and rounds >= 1 and ratio > 0):
            raise MMPolypError(
                f'{type(self).__name__} requires 0 <= warmup < 1, rounds >= 1 and ratio > 0; '
                f'got {warmup=}, {rounds=}, {ratio=}'
            )
        self.pool_path, self.withheld_path, self.extensions = unlabelled, withheld, extensions
        self.warmup, self.round_count, self.ratio = warmup, rounds, ratio
        self.current_round = 0
        self.records: list[dict] = []
        self.resumed_state: dict | None = None

    @abstractmethod
    def build_labeller(self, runner: Runner) -> PseudoLabeller:
        """Build the labeller of all rounds."""

    def prepare_round(self, runner: Runner, rng: np.random.Generator) -> None:
        """Update the labeller before a round. ``rng`` is identical on all ranks."""

    def get_state(self) -> dict[str, Any]:
        """Return what a checkpoint stores."""
        return {'round': self.current_round, 'records': self.records}

    def load_state(self, runner: Runner, state: dict[str, Any]) -> None:
        """Restore the result of ``get_state``."""
        self.current_round, self.records = state['round'], state['records']

    def before_train(self, runner: Runner) -> None:
        if sum(isinstance(hook, PseudoLabelHook) for hook in runner.hooks) > 1:
            raise MMPolypError('the config has several pseudo-labelling hooks; keep one')
        self.classes = runner.train_dataloader.dataset.metainfo['classes']
        self.pool = FrameDataset(self.pool_path)
        self.example_path = dry_run.find_readable_image(self.pool_path)
        self.withheld_boxes = None
        if self.withheld_path:
            self.withheld_boxes = WithheldBoxes(self.withheld_path, self.classes, self.pool)
        self.train_pipeline = self.extensions.train_pipeline or pipelines.get_train_pipeline(
            runner.cfg, strong=self.extensions.strong_augmentation
        )
        self.run_dry_round(runner)
        self.load_state(runner, self.resumed_state or {'round': 0, 'records': []})
        self.rebuild_dataset()
        if not self.warmup and not self.current_round:
            self.run_round(runner, 1)  # here, so that it does not count towards an epoch's time
        elif not all(Path(record['img_path']).exists() for record in self.records):
            self.run_round(runner, self.current_round)  # the pool has moved since the checkpoint

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint[CHECKPOINT_KEY] = self.get_state()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.resumed_state = checkpoint.get(CHECKPOINT_KEY) if runner._resume else None

    def before_train_epoch(self, runner: Runner) -> None:
        self.batches = self.iter_pseudo_batches(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        progress = (runner.iter / runner.max_iters - self.warmup) / (1 - self.warmup)
        scheduled_round = math.floor(progress * self.round_count + 1e-9) + 1
        if scheduled_round > self.current_round:
            self.run_round(runner, scheduled_round)
            self.batches = self.iter_pseudo_batches(runner)
        if self.records or self.extensions.top_up:
            extend_batch(data_batch, next(self.batches))

    def iter_pseudo_batches(self, runner: Runner) -> Iterator[dict]:
        """Yield the pseudo-labelled part of each batch, with ``pseudo`` in each sample's metainfo.

        Each call starts new data loader workers, which receive the current round's records.
        """
        weights = compute_repeat_factors(self.records, self.extensions.class_balance)
        paths = {record['img_path'] for record in self.records}
        datasets = []
        if self.records:
            copy_skipped_transforms(runner.train_dataloader.dataset, self.dataset)
            datasets.append(self.dataset)
        if self.extensions.top_up:
            datasets.append(runner.train_dataloader.dataset)
            weights += compute_top_up_weights(runner, weights, self.ratio)
        for batch in iter_extra_batches(runner, ConcatDataset(datasets), weights, self.ratio):
            for sample in batch['data_samples']:
                is_pseudo = 'img_path' not in sample or sample.img_path in paths
                sample.set_metainfo({'pseudo': is_pseudo})
            yield batch

    def run_dry_round(self, runner: Runner) -> None:
        """Build the labeller, and run one image of the pool through inference and the loss.

        Raises:
            MMPolypError: If a stage fails, with the stage and the cause.
        """
        self.current_round = 1  # enables whatever a subclass adds after the warm-up
        with dry_run.explain_failure(self, runner, 'inference on the pool'):
            self.labeller = self.build_labeller(runner)
            records = dry_run.make_example_records(self.labeller, self.example_path)
        with dry_run.explain_failure(self, runner, 'the training pipeline on pseudo-labels'):
            dataset = build_in_memory_dataset(records, self.train_pipeline)
            items = [dataset[index] for index in range(len(records))]
        with dry_run.explain_failure(self, runner, 'the loss on pseudo-labels and negative frames'):
            dry_run.compute_example_loss(runner, items)

    def run_round(self, runner: Runner, round_number: int) -> None:
        """Label the pool, replace ``records``, and save them. Rounds are numbered from 1."""
        runner.logger.info(f'Pseudo-labelling round {round_number} of {self.round_count}')
        rng = np.random.default_rng([runner.seed, round_number])
        self.prepare_round(runner, rng)
        indices = rng.permutation(len(self.pool))[: self.extensions.images_per_round].tolist()
        paths = [self.pool.get_data_info(index)['img_path'] for index in indices]
        self.current_round, self.records = round_number, self.labeller(paths)
        self.rebuild_dataset()
        if runner.rank == 0:
            path = get_pseudo_label_path(runner.work_dir, round_number)
            save_pseudo_labels(path, self.records, self.classes)
            if self.withheld_boxes:
                self.withheld_boxes.log_quality(runner, paths, self.records)

    def rebuild_dataset(self) -> None:
        """Build the dataset of ``records``: per round, not per epoch, to keep its image cache."""
        if self.records:
            self.dataset = build_in_memory_dataset(self.records, self.train_pipeline)
