"""The time limit of a call of ``fit``, and progress messages that show the remaining time."""

import math
import sys
import time
from dataclasses import dataclass

from mmpolyp.utils.text import escape_control_characters


@dataclass
class Deadline:
    """A time limit. ``end_time`` is a ``time.monotonic()`` value, or infinite."""

    end_time: float = math.inf

    def get_remaining_seconds(self) -> float | None:
        """Return the seconds until ``end_time``, or None if there is no limit."""
        return None if self.end_time == math.inf else max(self.end_time - time.monotonic(), 0)

    def log_progress(self, message: str) -> None:
        """Print ``message`` to standard error, with the remaining time."""
        seconds, suffix = self.get_remaining_seconds(), ''
        if seconds is not None:
            suffix = f' ({seconds // 60:.0f}:{int(seconds % 60):02d} remaining)'
        print(escape_control_characters(message) + suffix, file=sys.stderr, flush=True)
