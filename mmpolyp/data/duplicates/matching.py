"""Exhaustive matching of two blocks of fingerprints (perceptual hashes) by cosine similarity.

The blocks are ``(n, 8, 8)`` and ``(m, 8, 8)`` float32. ``is_candidate`` and the results are
``(n, m)`` bool.
"""

from functools import cache
from itertools import product

import numpy as np

from mmpolyp.data.duplicates.fingerprints import (
    FINGERPRINT_SIZE,
    FREQUENCIES,
    FREQUENCY_WEIGHTS,
    build_sine_basis,
)

_MIN_SIMILARITY = 0.98  # between duplicates
_MIN_CROPPED_SIMILARITY = 0.99  # higher, since many crops are tried on fewer coefficients
_MIN_COARSE_SIMILARITY = 0.88  # under a coarse crop, for the fine crops to be tried
_SIMILARITY_TOLERANCE = 1e-4  # for float32 rounding

# Fractions of the width or height that are cropped at one edge. The negative ones allow for a field
# of view that was detected slightly too small.
_FINE_CROP_FRACTIONS = tuple(np.linspace(-0.02, 0.1, 9))
_COARSE_CROP_FRACTIONS = (0.025, 0.075)
_CROP_SEARCH_ITERATION_COUNT = 2
# The higher frequencies of a crop cannot be predicted from the uncropped image's fingerprint.
_CROP_FREQUENCY_COUNT = 6
_CROP_FREQUENCY_WEIGHTS = FREQUENCY_WEIGHTS[:_CROP_FREQUENCY_COUNT, :_CROP_FREQUENCY_COUNT]

# The image prior behind the crop matrices: an unknown mean, plus exponentially correlated texture.
_PRIOR_PIXEL_COUNT = 200
_PRIOR_MEAN_VARIANCE = 100  # relative to the variance of the texture
_PRIOR_CORRELATION_LENGTH = 0.2  # fraction of the axis

# A flip negates the even frequencies of its axis.
_ALTERNATING_SIGNS = np.resize(np.array([1, -1], np.float32), FINGERPRINT_SIZE)
_FLIP_SIGNS = [
    np.outer(row_signs, column_signs)
    for row_signs, column_signs in product((_ALTERNATING_SIGNS**2, _ALTERNATING_SIGNS), repeat=2)
]


def match_uncropped(first: np.ndarray, second: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Return which candidate pairs are the same image, up to a flip or a right-angle rotation."""
    # The similarity of the invariants is an upper bound, so this filter loses no pair.
    upper_bounds = _compute_invariants(first) @ _compute_invariants(second).T
    is_match = (upper_bounds >= _MIN_SIMILARITY) & is_candidate
    rows = np.flatnonzero(is_match.any(1))
    if len(rows):
        second_vectors = second.reshape(len(second), -1)
        similarities = [
            oriented.reshape(len(rows), -1) @ second_vectors.T
            for oriented in _enumerate_orientations(first[rows])
        ]
        is_match[rows] &= np.max(similarities, axis=0) >= _MIN_SIMILARITY
    return is_match


def match_cropped(originals: np.ndarray, crops: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Return which candidate pairs are an image and its crop, by up to 10% at each edge.

    All pairs are compared under a few coarse crops. The best pair of each row and of each column
    is then verified under the fine ones.
    """
    if not is_candidate.any():
        return is_candidate
    targets = _to_unit_vectors(crops)
    orientations = _enumerate_orientations(originals)
    matrices = _build_crop_matrices(_COARSE_CROP_FRACTIONS)
    unweighted = originals / FREQUENCY_WEIGHTS
    coarse_crops = [
        vertical @ unweighted @ horizontal.T * _CROP_FREQUENCY_WEIGHTS
        for vertical, horizontal in product(matrices, matrices)
    ]
    similarities = np.zeros(is_candidate.shape, np.float32)
    for variant in (*orientations, *coarse_crops):
        np.maximum(similarities, _to_unit_vectors(variant) @ targets.T, out=similarities)
    similarities *= is_candidate
    rows, columns = np.nonzero(similarities >= _MIN_COARSE_SIMILARITY)
    scores = similarities[rows, columns]
    is_best = (scores == similarities.max(1)[rows]) | (scores == similarities.max(0)[columns])
    is_match = np.zeros_like(is_candidate)
    for row, column in zip(rows[is_best], columns[is_best], strict=True):
        # Use the orientation that gave the best score; if a coarse crop gave it, the identity.
        orientation_scores = _to_unit_vectors(orientations[:, row]) @ targets[column]
        min_score = similarities[row, column] - _SIMILARITY_TOLERANCE
        index = orientation_scores.argmax() if orientation_scores.max() > min_score else 0
        similarity = _compute_best_crop_similarity(orientations[index, row], targets[column])
        is_match[row, column] = similarity >= _MIN_CROPPED_SIMILARITY
    return is_match


def _compute_best_crop_similarity(original: np.ndarray, target: np.ndarray) -> float:
    """Maximise the similarity to ``target`` over the fine crops, by coordinate ascent.

    Args:
        original: One ``(8, 8)`` fingerprint.
        target: One ``(35,)`` vector from ``_to_unit_vectors``.
    """
    matrices = _build_crop_matrices(_FINE_CROP_FRACTIONS)
    unweighted = original / FREQUENCY_WEIGHTS
    horizontal = matrices[len(matrices) // 2]
    for _ in range(_CROP_SEARCH_ITERATION_COUNT):
        crops = matrices @ (unweighted @ horizontal.T) * _CROP_FREQUENCY_WEIGHTS
        vertical = matrices[(_to_unit_vectors(crops) @ target).argmax()]
        crops = vertical @ unweighted @ matrices.swapaxes(1, 2) * _CROP_FREQUENCY_WEIGHTS
        similarities = _to_unit_vectors(crops) @ target
        horizontal = matrices[similarities.argmax()]
    return similarities.max()


@cache
def _build_crop_matrices(fractions: tuple[float, ...]) -> np.ndarray:
    """Return the linear maps from an axis's coefficients to those of its crops.

    Each map is the least-squares estimate for images whose neighbouring pixels are correlated.

    Returns:
        ``(len(fractions) ** 2, 6, 8)`` float32, one map for each crop at the start and at the end.
    """
    positions = np.linspace(0, 1, _PRIOR_PIXEL_COUNT)
    distances = np.abs(positions[:, None] - positions)
    covariance = _PRIOR_MEAN_VARIANCE + np.exp(-distances / _PRIOR_CORRELATION_LENGTH)
    basis = build_sine_basis(_PRIOR_PIXEL_COUNT).astype(float)
    reconstruction = covariance @ basis.T @ np.linalg.inv(basis @ covariance @ basis.T)
    crop_bases = [
        build_sine_basis(_PRIOR_PIXEL_COUNT, start, 1 - end)
        for start, end in product(fractions, repeat=2)
    ]
    return (np.array(crop_bases)[:, :_CROP_FREQUENCY_COUNT] @ reconstruction).astype(np.float32)


def _to_unit_vectors(fingerprints: np.ndarray) -> np.ndarray:
    """Return ``(n, 35)`` unit vectors of the low frequencies, without the brightness term."""
    low_frequencies = fingerprints[:, :_CROP_FREQUENCY_COUNT, :_CROP_FREQUENCY_COUNT]
    vectors = low_frequencies.reshape(len(fingerprints), -1)[:, 1:]
    norms = np.sqrt(np.einsum('nd,nd->n', vectors, vectors))
    return vectors / (norms[:, None] + 1e-12)


def _enumerate_orientations(fingerprints: np.ndarray) -> np.ndarray:
    """Return ``(8, n, 8, 8)``: every flip and right-angle rotation, with the identity first."""
    variants = (fingerprints, fingerprints.swapaxes(1, 2))
    return np.array([variant * signs for variant in variants for signs in _FLIP_SIGNS])


def _compute_invariants(fingerprints: np.ndarray) -> np.ndarray:
    """Return ``(n, 64)`` features that are invariant to flips and right-angle rotations."""
    magnitudes = np.abs(fingerprints)
    transposed = magnitudes.swapaxes(1, 2)
    is_upper_triangle = FREQUENCIES[:, None] < FREQUENCIES
    invariants = np.where(
        is_upper_triangle, np.maximum(magnitudes, transposed), np.minimum(magnitudes, transposed)
    )
    return invariants.reshape(len(fingerprints), -1)
