"""Measures how well detected stays or visits match the true stays."""

from typing import NamedTuple

import polars as pl

_MAX_MATCH_DISTANCE_M = 25
_METRES_PER_DEGREE = 111_195


class DetectionScores(NamedTuple):
    minute_recall: float  # the fraction of the true stays' duration that correct detections cover
    stay_recall: float  # the fraction of true stays with a correct detection at an IoU of at least 0.5


def score_detections(true_stays: pl.DataFrame, detected: pl.DataFrame) -> DetectionScores:
    """Score `detected`, which is a frame of visits (with poi_id) or of stays.

    A visit is correct if it has the true POI, and a stay if it is within 25 m of the true position.
    """
    times_ms = pl.col("arrival", "departure").dt.epoch("ms")
    true_stays = true_stays.with_row_index().with_columns(times_ms)
    detected = detected.with_columns(times_ms)
    # These expressions apply to pairs of a true stay and a detection, whose columns have the suffix _right.
    overlap_ms = pl.min_horizontal("^departure.*$") - pl.max_horizontal("^arrival.*$")
    union_ms = pl.max_horizontal("^departure.*$") - pl.min_horizontal("^arrival.*$")
    if "poi_id" in detected.columns:
        is_correct = pl.col("poi_id") == pl.col("confirmed_poi_id")
    else:
        north_degrees = pl.col("lat") - pl.col("lat_right")
        east_degrees = (pl.col("lon") - pl.col("lon_right")) * pl.col("lat").radians().cos()
        is_correct = _METRES_PER_DEGREE * (north_degrees**2 + east_degrees**2).sqrt() < _MAX_MATCH_DISTANCE_M

    detected_by_user = detected.partition_by("user_id", as_dict=True)
    matches = pl.concat(
        user_stays.join(detected_by_user.get(user_key, detected.clear()), how="cross")
        .filter(is_correct, overlap_ms > 0)
        .select("index", overlap_ms=overlap_ms, union_ms=union_ms)
        for user_key, user_stays in true_stays.partition_by("user_id", as_dict=True).items()
    )
    true_duration_ms = (true_stays["departure"] - true_stays["arrival"]).sum()
    recalled_stay_count = matches.filter(2 * pl.col("overlap_ms") >= pl.col("union_ms"))["index"].n_unique()
    return DetectionScores(matches["overlap_ms"].sum() / true_duration_ms, recalled_stay_count / true_stays.height)
