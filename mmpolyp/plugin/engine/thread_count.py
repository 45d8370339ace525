"""Adaptation of torch's thread count to the CPU load of other processes."""

import time
from typing import Any

import psutil
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

SAMPLING_INTERVAL_SECONDS = 1


@HOOKS.register_module()
class FreeCoresHook(Hook):
    """A hook that limits torch's threads to the cores that other processes are not using.

    Each operation waits for all its threads, so one thread on a busy core stalls the others. The
    thread count affects rounding, so it is not changed if ``randomness.deterministic`` is set.
    """

    def before_train(self, runner: Runner) -> None:
        self.max_thread_count = torch.get_num_threads()
        self._start_interval()

    def _start_interval(self) -> None:
        psutil.cpu_percent()  # each call returns the load since the previous call
        self.start_time, self.start_cpu_time = time.monotonic(), time.process_time()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        elapsed_seconds = time.monotonic() - self.start_time
        if elapsed_seconds < SAMPLING_INTERVAL_SECONDS or runner.deterministic:
            return
        process_cores = (time.process_time() - self.start_cpu_time) / elapsed_seconds
        idle_cores = psutil.cpu_count() * (1 - psutil.cpu_percent() / 100)
        available_core_count = round(process_cores + idle_cores)
        torch.set_num_threads(min(max(available_core_count, 1), self.max_thread_count))
        self._start_interval()

    def after_train(self, runner: Runner) -> None:
        torch.set_num_threads(self.max_thread_count)
