"""Progress bars and progress log lines, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar('T')
LOG_INTERVAL_SECONDS = 10


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield ``items`` with a progress bar in a terminal, or with periodic lines in a log."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if sys.stderr.isatty():
        from rich import console, progress  # slow to import

        terminal = console.Console(stderr=True)
        yield from progress.track(items, description, total, console=terminal, transient=True)
        return
    last_log_time = time.monotonic()
    for done_count, item in enumerate(items):
        if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            suffix = f' of {total}' if total else ''
            print(f'{description}: {done_count}{suffix}', file=sys.stderr)
            last_log_time = time.monotonic()
        yield item
