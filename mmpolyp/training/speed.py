"""Measuring a model's frame rate, and naming the device on which it was measured."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import torch

SAMPLE_FRAME_COUNT = 8  # the number of distinct frames that callers should pass
MIN_TIMED_CALLS, MAX_TIMED_CALLS = 3, 50
TIMEOUT_SECONDS = 1.0

_Frame = TypeVar('_Frame')


def measure_frame_rate(predict: Callable[[_Frame], object], frames: Sequence[_Frame]) -> float:
    """Return frames per second, from the median duration of ``predict`` after one warm-up call.

    ``predict`` must block until its result is on the host.
    """
    predict(frames[-1])
    durations: list[float] = []
    for frame in cycle(frames):
        start_time = time.perf_counter()
        predict(frame)
        durations.append(time.perf_counter() - start_time)
        has_timed_out = len(durations) >= MIN_TIMED_CALLS and sum(durations) >= TIMEOUT_SECONDS
        if has_timed_out or len(durations) == MAX_TIMED_CALLS:
            break
    return 1 / statistics.median(durations)


def describe_processor(is_gpu: bool) -> str:
    """Return the name of the current GPU, or of the CPU with its usable logical CPU count."""
    if is_gpu:
        return torch.cuda.get_device_name()
    cpu_info = Path('/proc/cpuinfo')
    match = cpu_info.exists() and re.search(r'model name\s*: (.+)', cpu_info.read_text('utf-8'))
    name = match[1].strip() if match else platform.processor() or platform.machine()
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()
    return f'{name} (logical CPUs: {cpu_count})'
