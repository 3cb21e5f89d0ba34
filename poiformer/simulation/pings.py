"""Synthetic pings for a sequence of known stays and the trips between them."""

import numpy as np
import polars as pl
from scipy.signal import lfilter

from poiformer.geo.coordinates import compute_offsets_m, to_lat_lon, to_xyz_m, translate_points

_WALK_M_PER_S = 1.3
_DRIFT_TIME_CONSTANT_S = 180
_OUTLIER_PROBABILITY = 0.005
_CELL_TOWER_PROBABILITY = 0.005


def simulate_pings(stays: pl.DataFrame, interval_s: float, noise_m: float = 6.0, seed: int = 0) -> pl.DataFrame:
    """Return pings about every `interval_s` for `stays`, which are sorted by user and time.

    A stay's position is taken to include the phone's bias at that location. The pings add autocorrelated drift and
    independent scatter of about `noise_m` per axis, scaled by a factor for each phone. A few are outliers by hundreds
    of metres, and a few are cell tower positions with a large `accuracy_m`.
    """
    rng = np.random.default_rng([seed, 3])
    return pl.concat(
        _simulate_user_pings(user_stays, interval_s, noise_m, rng) for user_stays in stays.partition_by("user_id")
    )


def _simulate_user_pings(
    stays: pl.DataFrame, interval_s: float, noise_m: float, rng: np.random.Generator
) -> pl.DataFrame:
    arrival_s = stays["arrival"].dt.epoch("s").to_numpy()
    departure_s = stays["departure"].dt.epoch("s").to_numpy()
    stay_xyz_m = to_xyz_m(stays["lat"].to_numpy(), stays["lon"].to_numpy())
    scheduled_s = np.arange(arrival_s[0], departure_s[-1], interval_s)
    time_s = scheduled_s + np.floor(rng.uniform(0, 0.3 * interval_s, len(scheduled_s)))
    ping_count = len(time_s)
    stay_index = np.searchsorted(arrival_s, time_s, side="right") - 1
    next_index = np.minimum(stay_index + 1, stays.height - 1)

    # The true path is a straight line to the next stay, plus a circular detour that fills any spare time.
    trip_s = np.maximum(arrival_s[next_index] - departure_s[stay_index], 1)
    progress = ((time_s - departure_s[stay_index]) / trip_s).clip(0, 1)
    trip_m = compute_offsets_m(stay_xyz_m[stay_index], stay_xyz_m[next_index])
    detour_length_m = (_WALK_M_PER_S * trip_s - np.hypot(*trip_m.T) / 2).clip(0)
    detour_radius_m = detour_length_m / (2 * np.pi) * (next_index > stay_index)
    heading = rng.uniform(0, 2 * np.pi, stays.height)[stay_index]
    unit_detour = np.exp(1j * (heading + 2 * np.pi * progress)) - np.exp(1j * heading)
    detour_m = detour_radius_m[:, None] * np.column_stack([unit_detour.real, unit_detour.imag])
    path_m = progress[:, None] * trip_m + detour_m

    # The error is an AR(1) drift plus Student's t scatter.
    sigma_m = noise_m * rng.lognormal(0, 0.3)
    correlation = np.exp(-interval_s / _DRIFT_TIME_CONSTANT_S)
    drift = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=(ping_count, 2)), axis=0)
    scatter = rng.normal(size=(ping_count, 2)) / np.sqrt(rng.gamma(2.5, 0.4, (ping_count, 1)))
    error_m = sigma_m * (0.7 * drift + 0.6 * scatter)
    accuracy_m = 1.7 * sigma_m * rng.lognormal(0, 0.25, ping_count)
    is_outlier = rng.random(ping_count) < _OUTLIER_PROBABILITY
    is_cell_tower = rng.random(ping_count) < _CELL_TOWER_PROBABILITY
    error_m[is_outlier] = rng.normal(0, 250, (is_outlier.sum(), 2))
    error_m[is_cell_tower] = rng.normal(0, 900, (is_cell_tower.sum(), 2))
    accuracy_m[is_cell_tower] = 1500

    lat, lon = to_lat_lon(translate_points(stay_xyz_m[stay_index], path_m + error_m))
    time = pl.Series((1000 * time_s).astype(np.int64)).cast(pl.Datetime("ms", "UTC"))
    pings = pl.DataFrame({"lat": lat.round(6), "lon": lon.round(6), "time": time, "accuracy_m": accuracy_m.round(1)})
    return pings.select(pl.lit(stays["user_id"][0]).alias("user_id"), pl.all())
