"""A periodic summary of problems with input records. It logs counts by cause, and never the content of a record."""

import logging
import time
from collections import Counter

log = logging.getLogger(__name__)

_MIN_FLUSH_INTERVAL_S = 30


class RateLimitedLog:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._next_flush_time = 0.0

    def count_records(self, description: str, count: int = 1) -> None:
        """Add `count` to the total for `description`, which follows the number in the log: "3 rejected as bad_json"."""
        if count:
            self._counts[description] += count

    def flush_if_due(self) -> None:
        if time.monotonic() >= self._next_flush_time:
            self.flush()

    def flush(self) -> None:
        if self._counts:
            summary = "; ".join(f"{count:,} {description}" for description, count in self._counts.most_common())
            log.warning("Input records: %s", summary)
            self._counts = Counter()
            self._next_flush_time = time.monotonic() + _MIN_FLUSH_INTERVAL_S
