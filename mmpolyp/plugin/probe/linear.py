"""The linear probe: cross-validated ridge regression on feature map cells, scored by AP."""

import torch
from torch import Tensor

# The L2 penalty per sample, for standardised features. A few images cannot fit a thousand weights
# without strong regularisation.
RIDGE_PENALTY = 1.0


def compute_average_precision(scores: Tensor, is_lesion: Tensor) -> float:
    """Compute the mean precision at the lesion cells' scores. Tied scores share one threshold."""
    thresholds = scores[is_lesion].sort().values
    true_positive_counts = len(thresholds) - torch.searchsorted(thresholds, thresholds)
    predicted_counts = len(scores) - torch.searchsorted(scores.sort().values, thresholds)
    return (true_positive_counts / predicted_counts).mean().item()


def predict_out_of_fold(features: Tensor, is_lesion: Tensor, fold_ids: Tensor) -> Tensor:
    """Score each cell with a ridge regression that is fitted on the other folds.

    Args:
        features: Shape (cells, C).
        is_lesion, fold_ids: Shape (cells,).
    """
    x = (features - features.mean(0)) / features.std(0).clamp(min=1e-12)
    y = is_lesion.to(x.dtype) - is_lesion.to(x.dtype).mean()
    xtx, xty = x.T @ x, x.T @ y
    scores = torch.zeros_like(y)
    for fold_id in fold_ids.unique():
        is_held_out = fold_ids == fold_id
        x_held_out, y_held_out = x[is_held_out], y[is_held_out]
        train_xtx = xtx - x_held_out.T @ x_held_out
        train_xtx.diagonal().add_(RIDGE_PENALTY * (len(x) - len(x_held_out)))
        coefficients = torch.linalg.solve(train_xtx, xty - x_held_out.T @ y_held_out)
        scores[is_held_out] = x_held_out @ coefficients
    return scores


def compute_probe_ap(features: Tensor, is_lesion: Tensor, fold_ids: Tensor) -> float:
    """Compute the out-of-fold AP, from 0 to 1. Chance level is the fraction of lesion cells."""
    return compute_average_precision(predict_out_of_fold(features, is_lesion, fold_ids), is_lesion)
