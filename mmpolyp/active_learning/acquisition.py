"""The acquisition function: greedy uncertainty and diversity sampling, balanced over patients.

Each step selects the frame with the highest product of uncertainty, novelty and patient weight.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mmpolyp.active_learning.scoring import ImageFeatures

POSITIVE_THRESHOLD = 0.5  # the score from which a frame counts towards the lesion prevalence
MIN_PREVALENCE, MAX_PREVALENCE = 0.2, 0.5
ODDS_EXPONENT = 2  # the odds of a lesion grow roughly with the square of the score's odds
MIN_UNCERTAINTY = 0.05  # the model may be confident and wrong
# Every n-th selection ignores uncertainty, which is low for the lesions that the model misses.
DIVERSITY_INTERVAL = 10
FINGERPRINT_WEIGHT = 0.6  # in the similarity; the colour histogram has the rest
TEMPORAL_DECAY_SECONDS = 3  # time constant of the similarity between frames of one recording
MIN_NOVELTY = 0.05  # a frame with less is a near-duplicate
_BLOCK_SIZE = 512


class FrameMetadata(NamedTuple):
    """The patient, recording and time of N frames, as arrays of shape (N,)."""

    patient_indices: np.ndarray
    video_ids: np.ndarray  # -1 for a still
    seconds: np.ndarray


class Proposal(NamedTuple):
    """A frame that the sampler proposes, and the terms of its acquisition score."""

    row: int  # in the candidates' features
    uncertainty: float  # 0 if it is proposed for diversity alone
    novelty: float
    patient_selection_count: int  # frames of the same patient that are already selected


def compute_uncertainty(scores: np.ndarray) -> np.ndarray:
    """Map each frame's best score to [0, 1], where 1 means that a lesion has probability 0.5.

    If lesions are rare, a medium score is usually a false positive, so the peak is at a higher one.
    """
    prevalence = np.clip(np.mean(scores >= POSITIVE_THRESHOLD), MIN_PREVALENCE, MAX_PREVALENCE)
    positive = prevalence * scores**ODDS_EXPONENT
    negative = (1 - prevalence) * (1 - scores) ** ODDS_EXPONENT
    return 4 * positive * negative / (positive + negative) ** 2


def compute_similarity(
    first: ImageFeatures, rows: slice, second: ImageFeatures, columns: slice
) -> np.ndarray:
    """Return the similarity matrix of ``rows`` of ``first`` and ``columns`` of ``second``.

    It is 1 for identical images, and rarely above 0.5 for unrelated ones.
    """
    cosines = np.tensordot(first.fingerprints[rows], second.fingerprints[columns], ((1, 2), (1, 2)))
    colour_similarity = first.histograms[rows] @ second.histograms[columns].T
    # Unrelated views of mucosa reach 0.9, so the 8th power keeps only the top of the range.
    colour_similarity = np.square(np.square(np.square(colour_similarity)))
    return (
        FINGERPRINT_WEIGHT * np.square(cosines.clip(0))
        + (1 - FINGERPRINT_WEIGHT) * colour_similarity
    )


class GreedySampler:
    """Iterates over proposals, the best first. Only those passed to ``accept`` affect later ones.

    Args:
        labelled_counts: The number of labelled images of each patient, by patient index.
    """

    def __init__(
        self,
        candidates: ImageFeatures,
        metadata: FrameMetadata,
        labelled: ImageFeatures,
        labelled_counts: np.ndarray,
    ) -> None:
        self.candidates, self.metadata = candidates, metadata
        self.uncertainty = compute_uncertainty(candidates.scores)
        self.novelty = 1 - _compute_max_similarity(candidates, labelled)
        self.log_labelled_counts = np.log2(1 + labelled_counts)
        self.selection_counts = np.zeros(len(labelled_counts), int)  # by patient index
        self.is_available = self.novelty >= MIN_NOVELTY

    def __iter__(self) -> Iterator[Proposal]:
        patient_indices = self.metadata.patient_indices
        while self.is_available.any():
            is_diversity_step = (self.selection_counts.sum() + 1) % DIVERSITY_INTERVAL == 0
            patient_weights = (1 + self.log_labelled_counts + self.selection_counts) ** -0.5
            gains = self.novelty * patient_weights[patient_indices]
            if not is_diversity_step:
                gains *= self.uncertainty.clip(MIN_UNCERTAINTY)
            index = int(np.where(self.is_available, gains, -1).argmax())
            self.is_available[index] = False
            is_uncertain = not is_diversity_step and self.uncertainty[index] >= MIN_UNCERTAINTY
            yield Proposal(
                index,
                float(self.uncertainty[index]) if is_uncertain else 0.0,
                float(self.novelty[index]),
                int(self.selection_counts[patient_indices[index]]),
            )

    def accept(self, index: int) -> None:
        """Treat frame ``index`` as labelled, which lowers the novelty of similar frames."""
        patient_indices, video_ids, seconds = self.metadata
        column = slice(index, index + 1)
        similarity = compute_similarity(self.candidates, slice(None), self.candidates, column)[:, 0]
        if video_ids[index] >= 0:
            in_video = video_ids == video_ids[index]
            proximity = np.exp(-np.abs(seconds[in_video] - seconds[index]) / TEMPORAL_DECAY_SECONDS)
            similarity[in_video] = np.maximum(similarity[in_video], proximity)
        self.novelty = np.minimum(self.novelty, 1 - similarity)
        self.is_available &= self.novelty >= MIN_NOVELTY
        self.selection_counts[patient_indices[index]] += 1


def _compute_max_similarity(candidates: ImageFeatures, labelled: ImageFeatures) -> np.ndarray:
    """Return each candidate's similarity to its nearest labelled image."""
    max_similarity = np.zeros(len(candidates.scores), np.float32)
    for rows in _iter_blocks(candidates):
        for columns in _iter_blocks(labelled):
            block = compute_similarity(candidates, rows, labelled, columns)
            max_similarity[rows] = np.maximum(max_similarity[rows], block.max(1))
    return max_similarity


def _iter_blocks(features: ImageFeatures) -> Iterator[slice]:
    starts = range(0, len(features.scores), _BLOCK_SIZE)
    return (slice(start, start + _BLOCK_SIZE) for start in starts)
