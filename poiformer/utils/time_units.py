"""Durations in milliseconds, and the wall clock."""

import time

MINUTE_MS = 60_000
HOUR_MS = 3_600_000
DAY_MS = 86_400_000


def get_current_time_ms() -> int:
    """Return the wall-clock time in epoch ms."""
    return time.time_ns() // 1_000_000
