"""Synthetic activity schedules that follow the time-use table: the purpose and times of stays, without positions."""

import numpy as np
import polars as pl

from poiformer.priors.default_priors import DUTY_PURPOSES, RIDE, WAIT, load_time_use
from poiformer.priors.time_prior import DWELL_EDGES_MS, PERIOD_COUNT, PERIOD_MS
from poiformer.utils.arrays import Floats, Ints
from poiformer.utils.time_units import HOUR_MS

# Only a wait can be shorter than the first edge, since no shop serves a customer in under two minutes.
_DWELL_EDGES_H = np.array([0.04, *np.array(DWELL_EDGES_MS[1:]) / HOUR_MS, 11])
_MIN_WAIT_H = 0.015
_USER_SHARE_BY_PURPOSE = {"work": 0.6, "school": 0.2, RIDE: 0.3}  # the other users never have that purpose
_DAY_AT_HOME_PROBABILITY = 0.12
_SHORT_TRIP_SHARE = 0.15  # of trips; a short trip leads to a neighbouring place


def generate_schedules(day_counts: Ints, rng: np.random.Generator) -> pl.DataFrame:
    """Return the stays of each user over `day_counts[user]` days, sorted by user and time.

    The columns are `user`, `purpose` (an index into `TimeUse.purposes`), `arrival_h` and `departure_h` (hours since a
    Monday's midnight), and `is_short_trip`.
    """
    time_use = load_time_use()
    user_count = len(day_counts)
    home = time_use.purposes.index("home")
    wait = time_use.purposes.index(WAIT)
    is_duty = np.isin(time_use.purposes, DUTY_PURPOSES)
    arrival_counts = time_use.stay_counts[:, None] * time_use.bin_shares.sum(axis=1)  # (purposes, PERIOD_COUNT)
    preferences = _sample_preferences(user_count, rng)
    wait_probability = rng.uniform(-0.1, 0.35, user_count)  # negative for a stay detector that drops all short stops

    clock_h = 24 * rng.integers(7, size=user_count) + rng.uniform(6, 23, user_count)
    end_h = clock_h + 24 * day_counts
    previous_purpose = np.full(user_count, time_use.purposes.index("other"))
    steps = []
    # Each iteration adds one stay for every user whose schedule is incomplete.
    while len(users := np.flatnonzero(clock_h < end_h)):
        is_short_trip = rng.random(len(users)) < _SHORT_TRIP_SHARE
        trip_h = np.where(is_short_trip, 0.03, 0.2) * rng.lognormal(0, 0.6, len(users))
        arrival_h = clock_h[users] + trip_h
        period = (arrival_h * HOUR_MS // PERIOD_MS % PERIOD_COUNT).astype(int)

        weights = arrival_counts[:, period].T * preferences[users] * time_use.transition_ratios[previous_purpose[users]]
        is_weekday = arrival_h // 24 % 7 < 5
        is_night = (arrival_h + 2) % 24 < 7  # 22:00 to 05:00
        weights[:, is_duty] *= np.where(is_weekday, 1, 0.15)[:, None]
        weights[:, home] *= (previous_purpose[users] != home) * np.where(is_night, 3, 1)
        is_wait = ~is_short_trip & (rng.random(len(users)) < wait_probability[users])
        purpose = np.where(is_wait, wait, sample_categorical(weights, rng))

        departure_h = _sample_departures_h(purpose, arrival_h, period, rng)
        steps.append((users, purpose, arrival_h, departure_h, is_short_trip))
        clock_h[users] = departure_h
        previous_purpose[users] = np.where(purpose == wait, previous_purpose[users], purpose)
    columns = map(np.concatenate, zip(*steps, strict=True))
    names = ("user", "purpose", "arrival_h", "departure_h", "is_short_trip")
    return pl.DataFrame(dict(zip(names, columns, strict=True))).sort("user", "arrival_h")


def _sample_preferences(user_count: int, rng: np.random.Generator) -> Floats:
    """Return (users, purposes) factors on how often each user has each purpose."""
    purposes = load_time_use().purposes
    preferences = rng.gamma(2, 0.5, (user_count, len(purposes)))
    preferences[:, purposes.index("home")] = rng.uniform(0.5, 1.5, user_count)
    preferences[:, purposes.index(WAIT)] = 0  # waits are sampled separately
    preferences[:, purposes.index("night")] = 0  # a night is a long stay at home
    for name, share in _USER_SHARE_BY_PURPOSE.items():
        has_purpose = rng.random(user_count) < share
        preferences[:, purposes.index(name)] = has_purpose / share * (2 if name in DUTY_PURPOSES else 1)
    return preferences


def _sample_departures_h(purpose: Ints, arrival_h: Floats, period: Ints, rng: np.random.Generator) -> Floats:
    """Sample a dwell class for each stay's `purpose` and arrival `period`, and a log-uniform dwell within it."""
    time_use = load_time_use()
    stay_count = len(purpose)
    dwell_class = sample_categorical(time_use.bin_shares[purpose, :, period], rng)
    is_shortest_wait = (purpose == time_use.purposes.index(WAIT)) & (dwell_class == 0)
    min_dwell_h = np.where(is_shortest_wait, _MIN_WAIT_H, _DWELL_EDGES_H[dwell_class])
    max_dwell_h = _DWELL_EDGES_H[dwell_class + 1]
    departure_h: Floats = arrival_h + min_dwell_h * (max_dwell_h / min_dwell_h) ** rng.random(stay_count)

    # A stay at home that would end between 23:00 and 05:30, or is in the longest class, lasts until a morning.
    is_late_or_long = ((departure_h + 1) % 24 < 6.5) | (max_dwell_h == _DWELL_EDGES_H[-1])
    is_overnight = (purpose == time_use.purposes.index("home")) & is_late_or_long
    departure_day = (arrival_h + 20) // 24 + rng.geometric(1 - _DAY_AT_HOME_PROBABILITY, stay_count) - 1
    morning_h = 24 * departure_day + 5.5 + rng.gamma(2.5, np.where(departure_day % 7 < 5, 1.2, 2.2))
    departure_h[is_overnight] = np.maximum(morning_h, arrival_h + 1)[is_overnight]
    return departure_h


def sample_categorical(weights: Floats, rng: np.random.Generator) -> Ints:
    """Return, for each row of `weights`, a column index with probability proportional to its weight."""
    cumulative = weights.cumsum(axis=1)
    columns: Ints = (cumulative < rng.random((len(weights), 1)) * cumulative[:, -1:]).sum(axis=1)
    return columns
