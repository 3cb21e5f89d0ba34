"""The signals that describe a feed. Each is a mean over stays, and none needs a label.

The signal names are stored in manifests and published as metric labels.
"""

from typing import NamedTuple

import numpy as np

from poiformer.catalogue.coverage import CoverageArea
from poiformer.features.nearest import find_nearest_pois
from poiformer.geo.coordinates import to_lat_lon, to_xyz_m, translate_points
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.inference.predictor import Predictor
from poiformer.model.artifact import ModelArtifact
from poiformer.model.feed_profile import FeedProfile, SignalEstimate
from poiformer.priors.kde import HOURS_PER_DAY
from poiformer.priors.local_time import (
    compute_overlap_hours,
    get_dwell_ms,
    get_local_arrival_ms,
    get_local_hour,
    is_weekend,
)
from poiformer.schema.row_layout import LOOKAHEAD_STAYS, get_lat_lon, set_positions
from poiformer.utils.arrays import Bools, Floats, Ints, Structs
from poiformer.utils.time_units import DAY_MS, HOUR_MS

NEAR_POI_RADIUS_M = 25
REMOTE_RADIUS_M = 500

# The POI classes at which an overnight stay is implausible.
_SHOP_CLASSES = (
    *("grocery", "store", "mall", "restaurant", "cafe", "bar"),
    *("salon", "counter", "practice", "library", "gym"),
)
# A signal is omitted if it has fewer stays or users than these.
_MIN_STAYS = 50
_MIN_USERS = 5
_MAX_SAMPLE_SIZE = 4000  # stays, for the signals that need a search or scoring
_CONTROL_OFFSET_M = 250
_GRID_STEP_E7 = 1000  # four decimals of a degree, or 11 m

_RETURN_RADIUS_M = 200
_RETURN_COUNT = 3
_RETURN_LOOKBACK_STAYS = 32
_MIN_RETURN_INTERVAL_MS = 6 * HOUR_MS

# Two consecutive stays of one device are impossible if they exceed both limits of either pair.
_MAX_SPEED_M_PER_S = 70
_MAX_JUMP_M = 3000
_MAX_OVERLAP_MS = HOUR_MS // 6  # a detector's arrival and departure times are not exact
_MAX_OVERLAP_DISTANCE_M = 100


class FeedMeasurement(NamedTuple):
    profile: FeedProfile
    sample_indices: Ints  # a random subset of the measured stays
    measured_mask: Bools  # the evaluated stays, without those of shared user ids


def measure_feed(predictor: Predictor, stays: LabelledStays, eval_mask: Bools) -> FeedMeasurement:
    """Compute the signals over the stays in `eval_mask`. The other stays serve only as context."""
    rows = stays.rows
    xyz_m = to_xyz_m(*get_lat_lon(rows))
    artifact = predictor.artifact
    catalogue = artifact.catalogue
    rng = np.random.default_rng(0)
    signals: dict[str, SignalEstimate] = {}

    def add_signal(name: str, values: Floats | Bools, selector: Ints | Bools) -> None:
        """Add the mean of `values`, which has one entry for each stay that `selector` selects."""
        if estimate := _estimate_mean(np.asarray(values, float), stays.user_index[selector]):
            signals[name] = estimate

    def sample_stays(mask: Bools) -> Ints:
        return np.sort(rng.permutation(np.flatnonzero(mask))[:_MAX_SAMPLE_SIZE])

    has_shared_id = _detect_shared_ids(stays, xyz_m)
    if eval_mask.any():
        signals["shared_ids"] = SignalEstimate(float(has_shared_id[eval_mask].mean()), 0.0)
    measured_mask = eval_mask & ~has_shared_id  # a shared id would distort the other signals

    is_on_grid = (rows["lat_e7"] % _GRID_STEP_E7 == 0) & (rows["lon_e7"] % _GRID_STEP_E7 == 0)
    add_signal("on_grid", is_on_grid[measured_mask], measured_mask)

    return_distance_m, is_exact_repeat = _measure_return_distances(stays, xyz_m)
    is_return = measured_mask & np.isfinite(return_distance_m)
    add_signal("log_return_m", np.log(2 + return_distance_m[is_return]), is_return)

    is_midnight_arrival = (get_local_arrival_ms(rows) % DAY_MS == 0) | (rows["arrival_ms"] % DAY_MS == 0)
    add_signal("at_midnight", is_midnight_arrival[eval_mask], eval_mask)

    dwell_ms = get_dwell_ms(rows)
    add_signal("has_departure", dwell_ms[measured_mask] >= 0, measured_mask)
    has_dwell = eval_mask & (dwell_ms >= 0)
    add_signal("log_dwell_h", np.log(0.02 + dwell_ms[has_dwell] / HOUR_MS), has_dwell)

    has_accuracy = measured_mask & (rows["accuracy_dm"] > 0)
    add_signal("log_accuracy_m", np.log(rows["accuracy_dm"][has_accuracy] / 10), has_accuracy)

    sample = sample_stays(measured_mask)
    if len(sample):
        # The same stays, moved in a random direction, are a control for how often a position is near a POI by chance.
        angle = rng.uniform(0, 2 * np.pi, len(sample))
        offsets_m = _CONTROL_OFFSET_M * np.column_stack([np.cos(angle), np.sin(angle)])
        control_rows = rows[sample]
        set_positions(control_rows, *to_lat_lon(translate_points(xyz_m[sample], offsets_m)))
        nearest_m = _find_nearest_distances_m(artifact, rows[sample])
        control_nearest_m = _find_nearest_distances_m(artifact, control_rows)
        near_poi_excess = 1.0 * (nearest_m <= NEAR_POI_RADIUS_M) - (control_nearest_m <= NEAR_POI_RADIUS_M)
        add_signal("near_poi", near_poi_excess, sample)
        add_signal("remote", nearest_m > REMOTE_RADIUS_M, sample)
        add_signal("outside", ~CoverageArea(catalogue).contains_positions(*get_lat_lon(rows[sample])), sample)
        # Check-ins legitimately repeat the exact position of their POI, so those are excluded.
        add_signal("repeated", is_exact_repeat[sample] & (nearest_m > 1), sample)

    nights = sample_stays(measured_mask & (compute_overlap_hours(rows, 0, 6) >= 4))
    if len(nights):
        pois = _predict_pois(predictor, stays, nights)
        is_shop = catalogue.has_class(*_SHOP_CLASSES)[catalogue.arrays.detail["category_set"][pois]]
        add_signal("nights_in_shops", is_shop & (pois >= 0), nights)

    has_enough_stays = "on_grid" in signals
    hourly_shares = _compute_hourly_shares(rows[measured_mask]) if has_enough_stays else ()
    return FeedMeasurement(FeedProfile(signals, hourly_shares), sample, measured_mask)


def _estimate_mean(values: Floats, user_index: Ints) -> SignalEstimate | None:
    """Return the mean of `values` and its standard error, clustered by user, or None if the sample is too small."""
    users, dense_user_index = np.unique(user_index, return_inverse=True)
    if len(values) < _MIN_STAYS or len(users) < _MIN_USERS:
        return None
    deviations = np.bincount(dense_user_index, values - values.mean())
    standard_error = np.sqrt((deviations**2).sum() * len(users) / (len(users) - 1)) / len(values)
    return SignalEstimate(round(float(values.mean()), 4), round(float(standard_error), 4))


def _compute_hourly_shares(rows: Structs) -> tuple[tuple[float, ...], ...]:
    """Return each local hour's share of the arrivals: first on weekdays, then at weekends."""
    histograms = (
        np.bincount(get_local_hour(rows[is_weekend(rows) == weekend]).astype(int), minlength=HOURS_PER_DAY)
        for weekend in (False, True)
    )
    return tuple(tuple((counts / counts.sum().clip(1)).round(4).tolist()) for counts in histograms)


def _find_nearest_distances_m(artifact: ModelArtifact, rows: Structs) -> Floats:
    """Return each stay's distance to the nearest POI, or infinity beyond REMOTE_RADIUS_M."""
    _, distances_m = find_nearest_pois(artifact.catalogue, artifact.index, rows, REMOTE_RADIUS_M, 1)
    return distances_m[:, 0]


def _predict_pois(predictor: Predictor, stays: LabelledStays, targets: Ints) -> Ints:
    """Return the final-pass POI index of each stay in `targets`, or a negative value for no POI."""
    windows = stays.build_windows(stays.rows, LOOKAHEAD_STAYS).select(targets)
    covered = windows.get_covered_indices()
    rows = stays.rows.copy()
    rows[covered] = predictor.assign_initial_pois(rows[covered])
    return predictor.rank_candidates(windows._replace(rows=rows, earlier_rows=rows), 1).get_predictions()[0]


def _detect_shared_ids(stays: LabelledStays, xyz_m: Floats) -> Bools:
    """Return a mask of the stays of users who are often in two places at once, or who move implausibly fast."""
    rows = stays.rows
    user_index = stays.user_index
    step_m = np.linalg.norm(np.diff(xyz_m, axis=0), axis=1)
    gap_ms = rows["arrival_ms"][1:] - np.maximum(rows["arrival_ms"], rows["departure_ms"])[:-1]
    is_overlapping = (gap_ms < -_MAX_OVERLAP_MS) & (step_m > _MAX_OVERLAP_DISTANCE_M)
    is_too_fast = step_m > _MAX_JUMP_M + _MAX_SPEED_M_PER_S * gap_ms.clip(0) / 1000
    is_impossible = (user_index[1:] == user_index[:-1]) & (is_overlapping | is_too_fast)
    stay_counts = np.bincount(user_index)
    impossible_counts = np.bincount(user_index[1:], is_impossible, len(stay_counts))
    has_outlier_count = stay_counts > 8 * np.median(stay_counts[stay_counts > 0])
    thresholds = np.maximum(5, np.where(has_outlier_count, 0.08, 0.2) * stay_counts)
    has_shared_id: Bools = (impossible_counts >= thresholds)[user_index]
    return has_shared_id


def _measure_return_distances(stays: LabelledStays, xyz_m: Floats) -> tuple[Floats, Bools]:
    """Return each stay's distance to the nearest of the user's last _RETURN_COUNT stays nearby, and whether it is 0.

    The nearest one is usually at the same POI, so the distance measures the noise. It is infinite if there are fewer
    such stays. Stays within _MIN_RETURN_INTERVAL_MS are skipped, since fragments of one stay share their error.
    """
    user_index = stays.user_index
    arrival_ms = stays.rows["arrival_ms"]
    active = np.arange(len(user_index))  # the stays whose search continues
    nearest_m = np.full(len(user_index), np.inf)
    match_counts = np.zeros(len(user_index), np.int8)
    for lag in range(1, _RETURN_LOOKBACK_STAYS + 1):
        is_same_user = (active >= lag) & (user_index[active] == user_index[(active - lag).clip(0)])
        active = active[is_same_user & (match_counts[active] < _RETURN_COUNT)]
        distance_m = np.linalg.norm(xyz_m[active] - xyz_m[active - lag], axis=1)
        interval_ms = arrival_ms[active] - arrival_ms[active - lag]
        is_match = (distance_m <= _RETURN_RADIUS_M) & (interval_ms >= _MIN_RETURN_INTERVAL_MS)
        nearest_m[active[is_match]] = np.minimum(nearest_m[active], distance_m)[is_match]
        match_counts[active] += is_match
    return np.where(match_counts == _RETURN_COUNT, nearest_m, np.inf), nearest_m == 0
