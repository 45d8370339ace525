"""Hooks for a wall-clock time limit, and for progress lines with an ETA."""

import math
import sys
import time
from collections import deque
from statistics import median_low
from typing import Any

from mmengine.dist import broadcast_object_list
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmpolyp.utils.progress import LOG_INTERVAL_SECONDS

UNTIMED_STEPS = 5  # they start the workers, and select and capture kernels


@HOOKS.register_module()
class TimeLimitHook(Hook):
    """A hook that shortens an epoch-based run, and its learning-rate schedule, to a time limit.

    The epoch count is estimated again after each epoch, so epochs should be short. It never exceeds
    the configured ``max_epochs``. The scheduler must be a ``FractionLR``.

    Args:
        seconds: The time limit, counted from the construction of the hook.
    """

    priority = 'HIGH'  # before CheckpointHook checks whether this epoch is the last

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.epoch_durations: deque[float] = deque(maxlen=7)

    def before_train(self, runner: Runner) -> None:
        self.max_epochs = runner.max_epochs

    def before_train_epoch(self, runner: Runner) -> None:
        self.epoch_start_time = time.monotonic()

    def after_train_epoch(self, runner: Runner) -> None:
        now = time.monotonic()
        self.epoch_durations.append(now - self.epoch_start_time)
        # Use the median, because an epoch in which PPG labels the pool is an outlier.
        remaining_epochs = round((self.deadline - now) / median_low(self.epoch_durations))
        broadcast_buffer = [min(self.max_epochs, runner.epoch + 1 + max(remaining_epochs, 0))]
        broadcast_object_list(broadcast_buffer)  # every rank uses the estimate of rank 0
        [epoch_count] = broadcast_buffer
        loop = runner.train_loop
        loop._max_epochs = epoch_count
        loop._max_iters = epoch_count * len(loop.dataloader)
        runner.message_hub.update_info_dict(
            {'max_epochs': epoch_count, 'max_iters': loop.max_iters}
        )
        for scheduler in runner.param_schedulers:
            scheduler.end = loop.max_iters


@HOOKS.register_module()
class ProgressHook(Hook):
    """A hook that periodically prints the step, the loss and the remaining time to standard error.

    It is for runs whose log is written only to a file.

    Args:
        name: The prefix of each line.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def before_train(self, runner: Runner) -> None:
        self.first_timed_step = runner.iter + UNTIMED_STEPS
        self.start_time = self.last_print_time = time.monotonic()
        limits = [hook.deadline for hook in runner.hooks if isinstance(hook, TimeLimitHook)]
        self.deadline = min(limits, default=math.inf)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        now, step = time.monotonic(), runner.iter + 1
        if step <= self.first_timed_step:
            self.start_time = self.last_print_time = now
        elif runner.rank == 0 and now - self.last_print_time > 2 * LOG_INTERVAL_SECONDS:
            # The mean over the whole run is steady, even if the machine's speed varies.
            step_seconds = (now - self.start_time) / (step - self.first_timed_step)
            seconds = min((runner.max_iters - step) * step_seconds, max(self.deadline - now, 0))
            print(
                f'{self.name}: step {step} of {runner.max_iters}, loss {outputs["loss"]:.3f}, '
                f'{seconds // 60:.0f}:{int(seconds % 60):02d} left',
                file=sys.stderr,
                flush=True,
            )
            self.last_print_time = now
