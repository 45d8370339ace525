"""One round of pseudo-labelling: inference, box fusion and filtering."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmengine.logging import print_log

from mmpolyp.plugin.engine.sharding import gather_lists, get_rank_shard
from mmpolyp.plugin.ppg.batch_inference import BatchPredictor
from mmpolyp.plugin.ppg.fusion import FrameDetections, fuse_detections
from mmpolyp.plugin.ppg.label_selection import (
    PseudoLabelSelector,
    format_outcome_counts,
    select_training_records,
)
from mmpolyp.plugin.ppg.memory import PPGMemoryBank
from mmpolyp.utils.errors import MMPolypError


@dataclass(kw_only=True)
class PseudoLabeller:
    """A callable from image paths to the mmdet records to train on.

    ``negative_ratio`` is the maximum number of negative frames per frame with a pseudo-label.
    """

    classes: Sequence[str]
    predictors: Sequence[BatchPredictor]
    selector: PseudoLabelSelector
    memory: PPGMemoryBank | None = None
    negative_ratio: float = 0.0

    def detect(self, paths: Sequence[str]) -> list[FrameDetections]:
        """Return the predictors' fused detections for each readable image, equal on all ranks.

        Raises:
            MMPolypError: If more than half of the images are unreadable.
        """
        paths = list(dict.fromkeys(paths))
        shard = get_rank_shard(paths)
        views = [
            {detections.path: detections for detections in predictor.detect(shard)}
            for predictor in self.predictors
        ]
        readable_paths = [path for path in shard if all(path in view for view in views)]
        pool = gather_lists(
            [fuse_detections([view[path] for view in views]) for path in readable_paths]
        )
        if 2 * len(pool) < len(paths):
            unreadable_paths = set(paths) - {detections.path for detections in pool}
            raise MMPolypError(
                f'{len(unreadable_paths)} of {len(paths)} images of the pool are unreadable, '
                f'such as {min(unreadable_paths)}'
            )
        return pool

    def __call__(self, paths: Sequence[str]) -> list[dict]:
        pool = self.detect(paths)
        selector = self.selector.adapt_thresholds(pool)
        frames = [selector(detections, self.memory) for detections in pool]
        records = select_training_records(frames, self.negative_ratio)
        negative_count = sum(not record['instances'] for record in records)
        print_log(
            f'Labelled {len(pool)} images with score_thr={selector.score_thr:.2f}. '
            f'{format_outcome_counts(frames, self.classes)}. '
            f'Training on {len(records) - negative_count} frames with pseudo-labels '
            f'and {negative_count} negative frames.',
            'current',
        )
        return records
