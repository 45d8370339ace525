"""Measure the time and memory of a Python subprocess, including its start-up."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class ProcessResult(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_rss_mb: float  # never below the parent's, which the child inherits
    output: str  # stdout and stderr

    def __str__(self) -> str:
        return f'{self.seconds:6.1f} s {self.peak_rss_mb:6.0f} MB'


def time_process(*arguments: object) -> ProcessResult:
    """Run the interpreter with ``arguments``. If it fails, exit with its output."""
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdout is not None
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(output)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return ProcessResult(time.perf_counter() - start, cpu_seconds, usage.ru_maxrss / 1024, output)
