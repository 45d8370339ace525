"""Cluster bootstrap confidence intervals, with each resample as a vector of weights.

A resampled metric is an array of ``1 + resample_count`` values: the point estimate on the original
data, then the value on each resample. It is NaN where the metric is undefined.
"""

import numpy as np

from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.utils.errors import MMPolypError

DEFAULT_RESAMPLE_COUNT = 1000
MAX_RESAMPLE_COUNT = 10_000
MAX_CLUSTER_COUNT = 2000


class Bootstrap:
    """Resamples whole videos, and single still images, with replacement and a fixed seed.

    The ``compute_`` methods take the image index of each item, and return a resampled metric.

    Attributes:
        unit_name: What is resampled: 'videos', 'images' or 'videos and images'.
        unit_count: The number of videos and still images.
        cluster_indices: For each image, its row of ``weights``.
        weights: ``(clusters, 1 + resample_count)``: how often each cluster is drawn.
    """

    def __init__(self, ground_truth: GroundTruth, resample_count: int) -> None:
        if not 0 <= resample_count <= MAX_RESAMPLE_COUNT:
            raise MMPolypError(
                f'resamples is {resample_count}; it must be from 0 to {MAX_RESAMPLE_COUNT}'
            )
        units = [
            ('images', image['id'])
            if image.get('video_id') is None
            else ('videos', image['video_id'])
            for image in ground_truth.images
        ]
        index_by_unit = {unit: index for index, unit in enumerate(dict.fromkeys(units))}
        self.unit_name = ' and '.join(sorted({name for name, _ in index_by_unit}, reverse=True))
        self.unit_count = len(index_by_unit)
        rng = np.random.default_rng(0)
        # Resampling random groups of units has the same variance, and bounds the memory.
        cluster_count = min(self.unit_count, MAX_CLUSTER_COUNT)
        unit_clusters = rng.permutation(self.unit_count) % cluster_count
        self.cluster_indices = unit_clusters[[index_by_unit[unit] for unit in units]]
        if cluster_count == 1:  # every resample would be the same
            resample_count = 0
        probabilities = np.full(cluster_count, 1 / cluster_count)
        draws = rng.multinomial(cluster_count, probabilities, resample_count)
        self.weights = np.column_stack([np.ones(cluster_count), draws.T]).astype(np.int32)

    def compute_sum(
        self, image_indices: np.ndarray, values: np.ndarray | None = None
    ) -> np.ndarray:
        """Sum ``values``, or count the items if there are none."""
        clusters = self.cluster_indices[image_indices]
        return np.bincount(clusters, values, len(self.weights)) @ self.weights

    def compute_mean(self, image_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Compute the mean of ``values``."""
        totals, counts = self.compute_sum(image_indices, values), self.compute_sum(image_indices)
        return divide_or_nan(totals, counts)

    def compute_median(self, image_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Compute the median of ``values``."""
        order = np.argsort(values)  # sorting once is far faster than np.median on each resample
        sorted_values, clusters = values[order], self.cluster_indices[image_indices[order]]
        samples = (sorted_values.repeat(counts[clusters]) for counts in self.weights.T)
        return np.array(
            [(x[(len(x) - 1) // 2] + x[len(x) // 2]) / 2 if len(x) else np.nan for x in samples]
        )


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide elementwise, giving NaN where ``denominator`` is 0."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_nanmean(values: np.ndarray) -> np.ndarray:
    """Average over the first axis, ignoring NaN. Unlike ``np.nanmean``, it never warns."""
    return divide_or_nan(np.nansum(values, 0), np.isfinite(values).sum(0))


def get_point_estimate(resampled: np.ndarray) -> float | None:
    """Return a resampled metric's value on the original data, or None if it is undefined."""
    return None if np.isnan(resampled[0]) else float(resampled[0])


def compute_confidence_interval(resampled: np.ndarray) -> list[float] | None:
    """Compute a resampled metric's 95% percentile interval.

    Returns None if the resamples do not vary, because a width of 0 would suggest certainty.
    """
    values = resampled[1:][np.isfinite(resampled[1:])]
    if not len(values):
        return None
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    return [low, high] if high - low > 1e-9 else None
