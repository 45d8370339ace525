"""A learning-rate scheduler with linear warm-up and cosine or step decay."""

import math
from collections.abc import Sequence
from typing import Any

from mmengine.optim import _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS


@PARAM_SCHEDULERS.register_module()
class FractionLR(_ParamScheduler):
    """A scheduler whose warm-up and decay are fractions of the run. Set ``by_epoch=False``.

    A parameter group with ``fix_lr``, such as SimSiam's predictor, keeps its base learning rate,
    which is still scaled to the batch size.

    Args:
        warmup: The fraction of the run for linear warm-up, limited to ``max_warmup_steps``.
        milestones: The fractions of the run at which the rate is divided by 10. If there are none,
            the rate decays to 0 along a cosine.
        epoch_length: Ignored. The Runner passes it to every scheduler.
    """

    def __init__(
        self,
        optimizer: Any,
        warmup: float = 0.0,
        max_warmup_steps: float = math.inf,
        milestones: Sequence[float] = (),
        epoch_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.warmup, self.max_warmup_steps, self.milestones = warmup, max_warmup_steps, milestones
        super().__init__(optimizer, 'lr', **kwargs)

    def _compute_lr_factor(self) -> float:
        """Compute the multiplier of the base learning rate at the current step."""
        step_count = self.end - self.begin
        progress = self.last_step / step_count
        warmup_steps = max(1, min(self.warmup * step_count, self.max_warmup_steps))
        warmup_factor = min(1, (self.last_step + 1) / warmup_steps)
        if self.milestones:
            decay_count = sum(progress >= milestone for milestone in self.milestones)
            return warmup_factor * 0.1**decay_count
        return warmup_factor * (1 + math.cos(math.pi * progress)) / 2

    def _get_value(self) -> list[float]:
        groups = zip(self.optimizer.param_groups, self.base_values, strict=True)
        factor = self._compute_lr_factor()
        return [base_lr if group.get('fix_lr') else base_lr * factor for group, base_lr in groups]

    def set_global_step(self, step: int) -> None:
        """Set the learning rates to those of ``step``, counted from the start of the run."""
        self._global_step = step
        self.last_step = step - self.begin
        for group, value in zip(self.optimizer.param_groups, self._get_value(), strict=True):
            group['lr'] = value

    def load_state_dict(self, state_dict: dict) -> None:
        """Restore only the step, because a resumed run may have another length or batch size."""
        self.set_global_step(state_dict['_global_step'])
