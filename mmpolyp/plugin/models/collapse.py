"""Detection of representation collapse in self-supervised training."""

import logging

import torch
import torch.nn.functional as F
from mmengine.logging import print_log
from torch import Tensor

from mmpolyp.utils.errors import MMPolypError


@torch.no_grad()
def compute_spread(*embeddings: Tensor) -> Tensor:
    """Compute SimSiam's collapse measure of (N, D) embeddings; the minimum over the arguments.

    It is the mean standard deviation of the L2-normalised embeddings' channels, scaled by
    ``sqrt(D)``: about 1 for isotropic embeddings, and 0 for identical ones.
    """
    spreads = [
        F.normalize(z.float(), dim=1).std(0, correction=0).mean() * z.shape[1] ** 0.5
        for z in embeddings
    ]
    return torch.stack(spreads).min()


class CollapseMonitor:
    """A monitor that warns, and later raises, while the spread of the embeddings stays low.

    Args:
        min_spread: A step with a lower spread counts as collapsed.
        warning_step_count: The number of consecutive collapsed steps that logs a warning.
        error_step_count: The number that raises ``MMPolypError``.
    """

    def __init__(
        self, min_spread: float = 0.1, warning_step_count: int = 10, error_step_count: int = 500
    ) -> None:
        self.min_spread = min_spread
        self.warning_step_count, self.error_step_count = warning_step_count, error_step_count
        self.collapsed_step_count = 0

    def update(self, spread: float) -> None:
        """Record one step's result of ``compute_spread``."""
        self.collapsed_step_count = self.collapsed_step_count + 1 if spread < self.min_spread else 0
        if self.collapsed_step_count in (self.warning_step_count, self.error_step_count):
            message = (
                f'Training has collapsed: the embeddings of all images have been nearly identical '
                f'for {self.collapsed_step_count} steps (spread {spread:.3f}, expected about 1). '
                'Check that the images differ, and lower the learning rate'
            )
            if self.collapsed_step_count == self.error_step_count:
                raise MMPolypError(message)
            print_log(message, 'current', logging.WARNING)
