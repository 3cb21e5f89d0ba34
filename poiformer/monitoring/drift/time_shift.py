"""Estimate the offset in hours between a feed's daily pattern of arrivals and the expected pattern."""

from typing import NamedTuple

import numpy as np

from poiformer.inference.labelled_stays import LabelledStays
from poiformer.model.feed_profile import FeedProfile
from poiformer.priors.default_priors import load_time_use
from poiformer.priors.kde import HOURS_PER_DAY
from poiformer.priors.local_time import get_local_hour, is_weekend
from poiformer.utils.arrays import Bools, Floats
from poiformer.utils.time_units import DAY_MS

_BINS_PER_HOUR = 4
_BIN_COUNT = HOURS_PER_DAY * _BINS_PER_HOUR
_MAX_JACKKNIFE_GROUPS = 10
_MIN_USERS = 5
_MIN_STAYS = 200


class TimeShift(NamedTuple):
    lag_h: float  # positive if the feed is later than expected
    standard_error_h: float
    span_days: float  # the time range of the feed's arrivals


def estimate_time_shift(
    stays: LabelledStays, measured_mask: Bools, training_profile: FeedProfile | None
) -> TimeShift | None:
    """Compare the stays in `measured_mask` with `training_profile` or, without one, with the time-use diaries.

    Return None if there are too few stays or users, or if the stays cover less than about a day.
    """
    rows = stays.rows[measured_mask]
    users, user_index = np.unique(stays.user_index[measured_mask], return_inverse=True)
    if len(rows) < _MIN_STAYS or len(users) < _MIN_USERS:
        return None
    span_days = float(np.ptp(np.quantile(rows["arrival_ms"], (0.01, 0.99)))) / DAY_MS
    if span_days < 0.6 or np.ptp(rows["arrival_ms"]) < 0.9 * DAY_MS:  # part of a day never matches a daily pattern
        return None
    if training_profile and training_profile.hourly_shares:
        # Clipped, because the training stays may lack either weekdays or weekends.
        weekend_share = np.mean(is_weekend(rows)).clip(0.01, 0.99)
        expected = (1 - weekend_share, weekend_share) @ np.array(training_profile.hourly_shares)
    else:
        time_use = load_time_use()
        expected = time_use.stay_counts @ time_use.bin_shares.sum(axis=1)
    expected = np.repeat(expected, _BIN_COUNT // len(expected))

    group_count = min(len(users), _MAX_JACKKNIFE_GROUPS)
    flat_bins = user_index % group_count * _BIN_COUNT + (get_local_hour(rows) * _BINS_PER_HOUR).astype(np.int64)
    # A user's total weight is the square root of their stay count, so that a few active users do not dominate.
    weights = np.bincount(user_index)[user_index] ** -0.5
    histograms = np.bincount(flat_bins, weights, group_count * _BIN_COUNT).reshape(group_count, _BIN_COUNT)
    total = histograms.sum(axis=0)
    lag_h = _estimate_lag_h(total, expected)
    jackknife_lags_h = np.array([_estimate_lag_h(total - histogram, expected) for histogram in histograms])
    standard_error_h = float(_wrap_hours(jackknife_lags_h - lag_h).std() * np.sqrt(group_count - 1))
    return TimeShift(lag_h, standard_error_h, span_days)


def _estimate_lag_h(arrivals: Floats, expected: Floats) -> float:
    """Return the circular shift of `expected` that maximizes the likelihood of the histogram `arrivals`.

    The result depends mostly on the night hours, which have few arrivals.
    """
    log_shares = np.log(expected / expected.sum() + 0.1 / len(expected))
    harmonics = np.fft.rfft(arrivals)[:4] * np.fft.rfft(log_shares)[:4].conj()
    return float(_wrap_hours(np.fft.irfft(harmonics, 10 * HOURS_PER_DAY).argmax() / 10))


def _wrap_hours(hours: Floats | float) -> Floats:
    """Wrap `hours` to the range [-12, 12)."""
    return np.asarray((hours + HOURS_PER_DAY / 2) % HOURS_PER_DAY - HOURS_PER_DAY / 2)
