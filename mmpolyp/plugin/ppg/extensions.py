"""The pseudo-labelling settings that PPG's paper does not have."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from mmpolyp.plugin.ppg.label_selection import PseudoLabelSelector
from mmpolyp.utils.errors import MMPolypError

T = TypeVar('T', bound='Extensions')


@dataclass(frozen=True)
class Extensions:
    """The ``extensions`` of every pseudo-labelling hook.

    Attributes:
        images_per_round: Maximum number of images labelled in a round. From a larger pool, each
            round takes a new random sample.
        doubt_thr: A frame is excluded as ambiguous if a rejected detection has a higher score.
        clean_thr: A frame with no higher score may be used as a negative frame.
        clean_ratio: Maximum number of negative frames per frame with a pseudo-label.
        strict_thr: The value to which ``score_thr`` rises in a mostly negative pool. ``doubt_thr``
            and ``clean_thr`` rise by the same amount. None keeps them fixed.
        most_clean_thr: Upper bound on ``clean_thr``. Use a score that nearly all lesions reach.
        class_balance: Exponent of repeat factor sampling. At 0 all frames are sampled equally
            often, and at 1 all classes.
        top_up: Whether to pad a small set of pseudo-labelled frames with labelled images, so that
            a pseudo-labelled frame is sampled no more often than a labelled one.
        strong_augmentation: Whether the default ``train_pipeline`` has strong augmentation.
        train_pipeline: Pipeline for training on pseudo-labels. Defaults to the training pipeline.
    """

    images_per_round: int = 20000
    doubt_thr: float = 0.3
    clean_thr: float = 0.1
    clean_ratio: float = 0.25
    strict_thr: float | None = None
    most_clean_thr: float = 1.0
    class_balance: float = 0.0
    top_up: bool = False
    strong_augmentation: bool = True
    train_pipeline: list | None = None

    @classmethod
    def get_names(cls) -> list[str]:
        """Return the keys that ``from_config`` accepts."""
        return [field.name for field in fields(cls)]

    @classmethod
    def from_config(cls: type[T], config: Mapping[str, Any]) -> T:
        """Build from a hook's ``extensions``. An unknown key raises ``MMPolypError``."""
        if unknown_names := sorted(config.keys() - cls.get_names()):
            raise MMPolypError(f'unknown extensions {unknown_names}; expected {cls.get_names()}')
        return cls(**config)

    def build_selector(self, score_thr: float, similarity_thr: float | None) -> PseudoLabelSelector:
        """Build the selector that has the paper's two thresholds, and these."""
        return PseudoLabelSelector(
            score_thr=score_thr,
            similarity_thr=similarity_thr,
            ambiguous_thr=self.doubt_thr,
            negative_thr=self.clean_thr,
            strict_thr=self.strict_thr,
            max_negative_thr=self.most_clean_thr,
        )


@dataclass(frozen=True)
class PPGExtensions(Extensions):
    """The ``extensions`` of ``PPGHook``.

    Attributes:
        flips: Whether to fuse the detections of four flip TTA views.
        refill: Whether to reinitialise the memory bank in every round, not only in the first.
        label_pipeline: Pipeline for inference on the pool. Defaults to the test pipeline.
    """

    flips: bool = True
    refill: bool = True
    label_pipeline: list | None = None
