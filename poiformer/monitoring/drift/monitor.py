"""Periodic drift detection in the worker, on the most recent days of a sample of its users."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import get_args

import numpy as np

from poiformer.inference.labelled_stays import UNLABELLED, LabelledStays
from poiformer.inference.predictor import Predictor
from poiformer.monitoring.drift.rules import DriftReport, WarningCode, detect_drift
from poiformer.monitoring.metrics import Metrics
from poiformer.schema.row_layout import ROW_DTYPE, strip_labels
from poiformer.utils.arrays import Bools, Ints, Structs
from poiformer.utils.time_units import DAY_MS

log = logging.getLogger(__name__)

CHECK_INTERVAL_S = 300.0
_SAMPLE_RETENTION_S = 3600  # a sample that stays below _MIN_USERS is discarded after this time
_MIN_USERS = 30
_MAX_USERS = 500
_MAX_ROWS_PER_USER = 64
_MIN_EVAL_STAYS_PER_USER = 6


class DriftMonitor:
    """Collects a sample of users in memory, and publishes its drift report as log lines and metrics."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._rows_by_user: dict[str, bytes] = {}
        self._active_codes: set[str] = set()

    def sample_users(self, user_ids: Sequence[str], rows: Structs, starts: Ints, stops: Ints) -> None:
        """Add users to the sample unless it is full. User `user_ids[i]` has the stays `rows[starts[i]:stops[i]]`."""
        if len(self._rows_by_user) < _MAX_USERS:
            for user_id, start, stop in zip(user_ids[:_MAX_USERS], starts.tolist(), stops.tolist(), strict=False):
                self._rows_by_user[user_id] = rows[max(start, stop - _MAX_ROWS_PER_USER) : stop].tobytes()

    async def run(self, get_predictor: Callable[[], Predictor]) -> None:
        """Check the sample every CHECK_INTERVAL_S until cancelled. `get_predictor` returns the current model's."""
        last_reset_s = time.monotonic()
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            sample = list(self._rows_by_user.values())
            if len(sample) >= _MIN_USERS or time.monotonic() - last_reset_s > _SAMPLE_RETENTION_S:
                self._rows_by_user = {}
                last_reset_s = time.monotonic()
            if len(sample) >= _MIN_USERS:
                try:
                    predictor = get_predictor()
                    report = await asyncio.to_thread(_check_sample, predictor, sample)
                    self._publish(report, predictor)
                except Exception:  # a failure of monitoring must not stop the worker
                    log.exception("Drift detection failed on a sample of %d users", len(sample))

    def _publish(self, report: DriftReport, predictor: Predictor) -> None:
        """Log the warnings that were not in the previous report, and set the metrics."""
        for warning in report.warnings:
            if warning.code not in self._active_codes:
                log.warning("%s", warning.message)
        self._active_codes = {warning.code for warning in report.warnings}

        metrics = self._metrics
        for code in get_args(WarningCode):
            metrics.feed_warning.labels(code).set(code in self._active_codes)
        metrics.feed_signal.clear()
        for feed, profile in (("live", report.profile), ("training", predictor.artifact.settings.feed_profile)):
            for name, estimate in profile.signals.items() if profile else ():
                metrics.feed_signal.labels(name, feed).set(estimate.mean)
        if report.time_shift:
            metrics.feed_signal.labels("clock_lag_h", "live").set(report.time_shift.lag_h)


def _check_sample(predictor: Predictor, sample: list[bytes]) -> DriftReport:
    """Run drift detection on `sample`, which holds the packed rows of each user."""
    user_rows = [np.frombuffer(packed_rows, ROW_DTYPE) for packed_rows in sample]
    user_index = np.repeat(np.arange(len(user_rows)), list(map(len, user_rows)))
    stays = LabelledStays(strip_labels(np.concatenate(user_rows)), user_index, np.full(len(user_index), UNLABELLED))
    eval_mask = np.concatenate([_select_latest_days(rows["arrival_ms"]) for rows in user_rows])
    return detect_drift(predictor, stays, eval_mask)


def _select_latest_days(arrival_ms: Ints) -> Bools:
    """Return a mask of one user's stays in the fewest whole days that hold _MIN_EVAL_STAYS_PER_USER, if available.

    The newest stay is excluded: it is from the current hour for every user, so it would bias the hourly shares.
    """
    age_ms = arrival_ms[-1] - arrival_ms
    if age_ms[0] < DAY_MS:
        return np.zeros(len(age_ms), bool)
    required_days = age_ms[-min(_MIN_EVAL_STAYS_PER_USER + 1, len(age_ms))] // DAY_MS + 1
    day_count = min(required_days, age_ms[0] // DAY_MS)
    eval_mask: Bools = (age_ms > 0) & (age_ms <= day_count * DAY_MS)
    return eval_mask
