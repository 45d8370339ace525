"""Hard-negative mining on frames that are known to contain no lesion."""

import math
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmpolyp.plugin.datasets.batch_mixing import extend_batch, iter_extra_batches
from mmpolyp.plugin.datasets.frames import FrameDataset
from mmpolyp.plugin.datasets.in_memory import build_in_memory_dataset, copy_skipped_transforms
from mmpolyp.plugin.engine.precision import unwrap_model
from mmpolyp.plugin.engine.sharding import gather_lists, get_rank_shard
from mmpolyp.plugin.ppg import pipelines
from mmpolyp.plugin.ppg.batch_inference import BatchPredictor

# Added to each frame's score, so that easy negatives are still sampled and are not forgotten.
MIN_SAMPLING_WEIGHT = 0.05


def collect_paste_sources(dataset: Any) -> dict[int, list]:
    """Return the ``paste_sources`` of a dataset, or of all datasets inside a wrapper."""
    if hasattr(dataset, 'paste_sources'):
        return dataset.paste_sources
    sources: dict[int, list] = {}
    parts = [dataset.dataset] if hasattr(dataset, 'dataset') else getattr(dataset, 'datasets', ())
    for part in parts:
        for label, class_sources in collect_paste_sources(part).items():
            sources.setdefault(label, []).extend(class_sources)
    return sources


@HOOKS.register_module()
class HardNegativeHook(Hook):
    """A hook that adds negative frames to each batch, sampled by their top false positive's score.

    The frames pass through the training pipeline, where ``PasteLesions`` pastes lesions from the
    labelled images into them. Without that, a detector can recognise negative frames from another
    endoscope by their appearance alone.

    Args:
        clean: The negative frames: a pool, a directory of images or a COCO file.
        ratio: Number of negative frames per labelled image in a batch.
        rounds: Number of mining rounds, evenly spaced over training.
        images_per_round: Maximum number of frames scored in a round. Each round continues where the
            previous one ended.
    """

    def __init__(
        self, clean: str, ratio: float = 0.25, rounds: int = 4, images_per_round: int = 2000
    ) -> None:
        self.negatives_path, self.ratio = clean, ratio
        self.round_count, self.images_per_round = rounds, images_per_round
        self.current_round = 0
        self.max_scores: dict[int, float] = {}  # by frame index, over all rounds

    def before_train(self, runner: Runner) -> None:
        frames = FrameDataset(self.negatives_path)
        order = np.random.default_rng(runner.seed).permutation(len(frames)).tolist()
        self.paths = [frames.get_data_info(index)['img_path'] for index in order]
        records = [{'img_path': path, 'instances': []} for path in self.paths]
        paste_sources = collect_paste_sources(runner.train_dataloader.dataset)
        train_pipeline = pipelines.get_train_pipeline(runner.cfg)
        self.dataset = build_in_memory_dataset(records, train_pipeline, paste_sources)
        self.predictor = BatchPredictor(
            detector=unwrap_model(runner.model),
            pipeline=pipelines.get_inference_pipeline(runner.cfg),
            worker_count=runner.train_dataloader.num_workers,
        )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint['hard_negatives'] = {'round': self.current_round, 'scores': self.max_scores}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if runner._resume and (state := checkpoint.get('hard_negatives')):
            self.current_round, self.max_scores = state['round'], state['scores']

    def before_train_epoch(self, runner: Runner) -> None:
        copy_skipped_transforms(runner.train_dataloader.dataset, self.dataset)
        weights = self.compute_sampling_weights()
        self.batches = iter_extra_batches(runner, self.dataset, weights, self.ratio)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        scheduled_round = math.floor(runner.iter / runner.max_iters * (self.round_count + 1))
        if scheduled_round > self.current_round:
            self.score_next_frames()
            self.current_round = scheduled_round
            self.before_train_epoch(runner)
        extend_batch(data_batch, next(self.batches))

    def compute_sampling_weights(self) -> list[float]:
        """Return a weight per frame: uniform before the first round, then 0 for unscored frames."""
        unscored_weight = 0 if self.max_scores else 1
        weights = {index: MIN_SAMPLING_WEIGHT + score for index, score in self.max_scores.items()}
        return [weights.get(index, unscored_weight) for index in range(len(self.paths))]

    def score_next_frames(self) -> None:
        """Update ``max_scores`` for this round's frames. All ranks must call this."""
        frame_count = min(self.images_per_round, len(self.paths))
        indices = (self.current_round * frame_count + np.arange(frame_count)) % len(self.paths)
        index_by_path = {self.paths[index]: index for index in indices.tolist()}
        scores = [
            (index_by_path[detections.path], max(detections.scores.tolist(), default=0))
            for detections in self.predictor.detect(get_rank_shard(list(index_by_path)))
        ]
        for index, score in gather_lists(scores):
            self.max_scores[index] = max(score, self.max_scores.get(index, 0))
