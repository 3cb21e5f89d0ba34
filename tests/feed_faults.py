"""Faults to inject into a frame of stays, each with the warning code that drift detection is expected to report."""

from datetime import timedelta

import numpy as np
import polars as pl

from poiformer.schema.earth import METRES_PER_DEGREE

TIME_COLUMNS = pl.col("^(arrival|departure)$")


def shift_positions(stays, east_m, north_m):
    metres_per_lon_degree = pl.col("lat").radians().cos() * METRES_PER_DEGREE
    return stays.with_columns(
        lat=pl.col("lat") + pl.lit(north_m) / METRES_PER_DEGREE,
        lon=pl.col("lon") + pl.lit(east_m) / metres_per_lon_degree,
    )


def add_position_noise(stays, sigma_m):
    east_m, north_m = np.random.default_rng(0).normal(0, sigma_m, (2, stays.height))
    return shift_positions(stays, pl.Series(east_m), pl.Series(north_m))


def merge_user_ids(stays, user_share):
    """Give the same id to `user_share` of the users, and to at least four."""
    user_ids = stays["user_id"].unique().sort()
    is_merged = pl.col("user_id").is_in(user_ids[: max(round(user_share * len(user_ids)), 4)].implode())
    return stays.with_columns(
        user_id=pl.when(is_merged).then(pl.lit("0000-0000")).otherwise("user_id"), stay_id=pl.int_range(pl.len())
    )


def relocate_half_of_users(stays):
    """Move about half of the users 300 km north."""
    return shift_positions(stays, 0, pl.Series(300e3 * (stays["user_id"].hash(0) % 2).to_numpy()))


# description -> (function that injects the fault, expected warning code)
FAULTS = {
    "shifted by 500 m": (lambda stays: shift_positions(stays, 400, 300), "shifted"),
    "shifted by 40 m": (lambda stays: shift_positions(stays, 0, -40), "shifted"),
    "40 m more noise": (lambda stays: add_position_noise(stays, 40), "noisy"),
    "three decimals": (lambda stays: stays.with_columns(pl.col("lat", "lon").round(3)), "rounded"),
    "five hours early": (lambda stays: stays.with_columns(TIME_COLUMNS - timedelta(hours=5)), "wrong_clock"),
    "two hours late": (lambda stays: stays.with_columns(TIME_COLUMNS + timedelta(hours=2)), "wrong_clock"),
    "a tenth of the users share an id": (lambda stays: merge_user_ids(stays, 0.1), "shared_id"),
    "half of the users in another city": (relocate_half_of_users, "outside_catalogue"),
}
