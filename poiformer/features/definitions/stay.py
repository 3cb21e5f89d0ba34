"""Features of the target that do not depend on the outcome. Each returns the shape (stays,).

`m` is the batch's Measurements, and SUMMARY_DTYPE describes the fields of `m.summaries`.
"""

import numpy as np

from poiformer.catalogue.land_cover import CoverType
from poiformer.features.definitions.feature import Feature
from poiformer.features.definitions.token import compute_log_gap
from poiformer.features.measurements import Measurements
from poiformer.priors.local_time import get_local_arrival_ms, get_local_weekday
from poiformer.utils.arrays import Floats
from poiformer.utils.time_units import DAY_MS, MINUTE_MS

_MISSING_NEIGHBOUR_LOG_GAP = 6.0  # about the largest result of `compute_log_gap`


def _make_log_feature(field: str, offset: float = 0) -> Feature[Measurements]:
    return Feature(lambda m: np.log(offset + m.summaries[field]))


def _make_cluster_share_feature(field: str, offset: float = 0) -> Feature[Measurements]:
    return Feature(lambda m: (offset + m.summaries[field]) / m.summaries["cluster_size"])


def _make_cover_feature(cover_type: CoverType) -> Feature[Measurements]:
    return Feature(lambda m: np.sqrt(m.cover_shares[:, cover_type]))


def _make_gap_feature(step: int) -> Feature[Measurements]:
    """Return a feature for the log time between the arrivals of the target and `m.get_token(step)`."""

    def compute(m: Measurements) -> Floats:
        neighbour = m.get_token(step)
        return np.where(neighbour["present"], compute_log_gap(neighbour), _MISSING_NEIGHBOUR_LOG_GAP)

    return Feature(compute)


def _make_pause_feature(step: int) -> Feature[Measurements]:
    """Return a feature for the log pause after `m.get_token(step)`, capped at one hour, and 0 if unknown."""

    def compute(m: Measurements) -> Floats:
        before = m.get_token(step)
        after = m.get_token(step + 1)
        has_pause = before["has_departure"] & after["present"]
        log_pause: Floats = np.log(0.03 + np.minimum(np.maximum(before["pause_h"], 0), 1)) * has_pause
        return log_pause

    return Feature(compute)


def _compute_log_nearest(m: Measurements) -> Floats:
    """Return the log distance to the nearest candidate, in 68% radii of the stay's noise."""
    radius_m = m.noise.typical_radius_m * m.summaries["noise_scale"]
    log_distance: Floats = np.log(0.1 + m.summaries["nearest_m"] / radius_m)
    return log_distance


STAY_FEATURES: dict[str, Feature[Measurements]] = {
    # The lookups read the first four. Hour and weekday are periodic, so they reach the scorer through Time2Vec.
    "hour": Feature(lambda m: get_local_arrival_ms(m.rows) % DAY_MS // MINUTE_MS / 60, scored=False),
    "weekday": Feature(lambda m: get_local_weekday(m.rows), scored=False),
    "has_departure": Feature(lambda m: m.get_token(0)["has_departure"]),
    "log_dwell": Feature(lambda m: m.get_token(0)["log_dwell"]),
    "overnight": Feature(lambda m: m.summaries["overnight"]),
    "log_noise_scale": _make_log_feature("noise_scale"),
    "log_user_noise": _make_log_feature("user_noise"),
    "log_history": _make_log_feature("window_stay_count"),
    "log_returns": _make_log_feature("stays_per_poi"),
    "log_nearby_stays": _make_log_feature("nearby_stay_count", 1),
    "log_cluster_size": _make_log_feature("cluster_size"),
    "cluster_tightness": _make_cluster_share_feature("cluster_squared_membership", 0.5),
    "cluster_overnight": _make_cluster_share_feature("cluster_nights"),
    "log_cluster_nights": Feature(lambda m: np.log(1 + m.summaries["cluster_nights"] + m.summaries["overnight"])),
    "cluster_confirmed": _make_cluster_share_feature("cluster_confirmed"),
    "log_outcomes": _make_log_feature("outcome_count"),
    "log_popularity_around": _make_log_feature("nearby_popularity", 1),
    "log_nearest": Feature(_compute_log_nearest),
    "best_base": Feature(lambda m: m.summaries["best_base"]),
    "best_cluster_fit": Feature(lambda m: m.summaries["best_cluster_fit"]),
    "log_gap_before": _make_gap_feature(-1),
    "log_gap_after": _make_gap_feature(1),
    "log_run_stays": _make_log_feature("run_stay_count"),
    "log_pause_before": _make_pause_feature(-1),
    "log_pause_after": _make_pause_feature(0),
    "log_night_hours": _make_log_feature("night_h", 1),
    "cluster_night_share": Feature(lambda m: m.summaries["cluster_night_h"] / (m.summaries["night_h"] + 1)),
    "log_cluster_daily_hours": Feature(
        lambda m: np.log(0.05 + m.summaries["cluster_dwell_h"] / m.summaries["cluster_days"])
    ),
    "house_cover": _make_cover_feature(CoverType.HOUSE),
    "building_cover": _make_cover_feature(CoverType.BUILDING),
    "street_cover": _make_cover_feature(CoverType.STREET),
    "venue_cover": _make_cover_feature(CoverType.VENUE),
}
