"""The stay detector: online clustering of a user's fixes in time order, with state of a fixed size.

One cluster is the open stay, and up to two others are candidates for the next stay. A fix within the stay's core radius
clears the candidates, so outliers do not end a stay. A candidate that lasts MIN_STAY_MS replaces the stay if it is
sufficiently separated from it. docs/pings.md gives the rules in full.

Each `state` parameter is a DETECTOR_STATE record. Each `out` parameter holds DETECTED_STAY records.
"""

from typing import Any, NamedTuple

import numpy as np

from poiformer.detection.clusters import (
    compute_cluster_distance_m,
    compute_point_distance_m,
    copy_cluster,
    get_centre_m,
    merge_cluster,
)
from poiformer.detection.fixes import decode_accuracy_m, decode_time_ms
from poiformer.detection.noise import (
    MAX_DENSE_INTERVAL_MS,
    compute_cluster_radius_m,
    compute_core_radius_m,
    compute_fix_weight,
    compute_min_separation_m,
    compute_stay_accuracy_m,
    update_jitter,
)
from poiformer.detection.state import DETECTED_STAY, DETECTOR_STATE, RECENT_LOCATION_COUNT
from poiformer.geo.coordinates import Vector, compute_point_m
from poiformer.schema.pings import MAX_FIX_GAP_MS
from poiformer.utils.arrays import Ints, Structs
from poiformer.utils.jit import inlined, kernel
from poiformer.utils.time_units import HOUR_MS, MINUTE_MS

MIN_STAY_MS = 4 * MINUTE_MS  # from the first fix to the last; longer than a stop at a traffic light
_MAX_CANDIDATE_FIXES = 20  # a candidate that is not separated from the stay after this many fixes is part of it
_MAX_MARGIN_MS = 10 * MINUTE_MS  # the limit on how far a stay extends before its first fix and after its last
_TRAVEL_M_PER_S = 5.0

# The longest gap in a stay that may contain an outlier: the larger of a duration and a number of reporting intervals.
_OUTLIER_GAP_MS = 45 * MINUTE_MS
_OUTLIER_GAP_INTERVALS = 2.25

# Phones resend a cached position with new timestamps. A jump beyond both of the last two limits reveals that.
_MAX_STALE_MS = HOUR_MS
_MAX_SPEED_M_PER_S = 60.0
_MIN_JUMP_M = 1000.0

# Many phones stop reporting while they are stationary, and resume a short distance into the next trip.
_MIN_SLEEP_MS = 15 * MINUTE_MS
_MAX_WAKE_DISTANCE_M = 200.0
_NO_WAKE_TIME = 0

# A single fix can be a stay only with this gap on both sides, and within this radius of a past stay.
_MIN_SINGLE_FIX_GAP_MS = 8 * MINUTE_MS
_SAME_LOCATION_RADIUS_M = 20.0


class _DecodedFix(NamedTuple):
    time_ms: int
    lat_e7: int
    lon_e7: int
    xyz_m: Vector
    accuracy_m: float  # 0 if unknown


def detect_stays_by_user(fixes: Structs, fix_counts: Ints) -> tuple[Structs, Ints]:
    """Return the stays (DETECTED_STAY) of all users, and each user's stay count.

    `fixes` (FIX) is grouped by user and sorted by time. `fix_counts` gives the size of each group.
    """
    stays = np.zeros(len(fixes) + 2, DETECTED_STAY)
    stay_counts = np.zeros(len(fix_counts), np.int64)
    user_offsets = np.cumsum([0, *fix_counts], dtype=np.int64)
    _detect_stays(np.zeros(2, DETECTOR_STATE), fixes, user_offsets, stays, stay_counts)
    return stays[: stay_counts.sum()], stay_counts


@kernel
def advance_detector(states: Structs, fixes: Structs, out: Structs) -> int:
    """Apply `fixes` to `states[0]`, write the stays that they close to `out`, and return the number of those.

    The next row of `out` receives the open stay as if the track ended here, or a `first_ms` of 0 if there is none.
    `out` needs `len(fixes) + 2` rows.
    """
    state = states[0]
    closed_count = 0
    for fix in fixes:
        time_ms = decode_time_ms(fix["rank"])
        lat_e7 = fix["lat_e7"]
        lon_e7 = fix["lon_e7"]
        xyz_m = compute_point_m(lat_e7 / 1e7, lon_e7 / 1e7)
        if _is_single_fix_stay(state, time_ms, xyz_m):
            closed_count += _promote_candidate(state, out[closed_count])
        wake_time_ms = _infer_wake_time_ms(state, time_ms, xyz_m)
        if wake_time_ms != _NO_WAKE_TIME:
            # Insert a fix at the last known position, to cover the time in which the phone did not report.
            last_fix = state["fix"]
            inferred_fix = _DecodedFix(
                wake_time_ms, state["lat_e7"], state["lon_e7"], get_centre_m(last_fix), last_fix["accuracy_m"]
            )
            closed_count += _process_fix(state, inferred_fix, out[closed_count])
        new_fix = _DecodedFix(time_ms, lat_e7, lon_e7, xyz_m, decode_accuracy_m(fix["rank"]))
        closed_count += _process_fix(state, new_fix, out[closed_count])
    _write_stay(state, out[closed_count])
    return closed_count


@kernel
def _detect_stays(states: Structs, fixes: Structs, user_offsets: Ints, out: Structs, stay_counts: Ints) -> None:
    total_count = 0
    for user_index in range(len(stay_counts)):
        states[0] = states[1]  # resets the state, since states[1] stays zero
        user_fixes = fixes[user_offsets[user_index] : user_offsets[user_index + 1]]
        closed_count = advance_detector(states, user_fixes, out[total_count:])
        stay_counts[user_index] = closed_count + (out[total_count + closed_count]["first_ms"] > 0)
        total_count += stay_counts[user_index]


@inlined
def _infer_wake_time_ms(state: Any, time_ms: int, xyz_m: Vector) -> int:
    """Return the departure time if a new fix shows that the phone slept since its last fix, else _NO_WAKE_TIME."""
    last_fix = state["fix"]
    was_dense = last_fix["last_ms"] - state["previous_fix"]["last_ms"] <= MAX_DENSE_INTERVAL_MS
    if not (was_dense and _MIN_SLEEP_MS <= time_ms - last_fix["last_ms"] <= MAX_FIX_GAP_MS):
        return _NO_WAKE_TIME
    step_m = compute_point_distance_m(last_fix, xyz_m)
    is_in_stay = compute_point_distance_m(state["stay"], xyz_m) <= compute_cluster_radius_m(state)
    has_departed = compute_cluster_radius_m(state) < step_m <= _MAX_WAKE_DISTANCE_M and not is_in_stay
    return time_ms - MINUTE_MS if has_departed else _NO_WAKE_TIME


@inlined
def _process_fix(state: Any, new_fix: _DecodedFix, out: Any) -> bool:
    """Apply `new_fix` to `state`. Return True if it closes a stay, which is then written to `out`."""
    stay = state["stay"]
    candidate = state["candidate"]
    fix = state["fix"]
    time_ms = new_fix.time_ms
    is_repeat = new_fix.lat_e7 == state["lat_e7"] and new_fix.lon_e7 == state["lon_e7"]
    if _is_stale(state, new_fix):
        return False
    _set_latest_fix(state, new_fix)

    # 1. Expire the clusters whose last fix is too old.
    outlier_gap_ms = min(max(_OUTLIER_GAP_MS, _OUTLIER_GAP_INTERVALS * state["interval_ms"]), MAX_FIX_GAP_MS)
    # In a dense track, a real trip would have left more than one fix outside the stay.
    may_have_left = state["outside_count"] > (state["interval_ms"] <= MAX_DENSE_INTERVAL_MS)
    max_gap_ms = outlier_gap_ms if may_have_left else MAX_FIX_GAP_MS
    has_closed = time_ms - stay["last_ms"] > max_gap_ms and _close_stay(state, out)
    candidate["count"] *= time_ms - candidate["last_ms"] <= MAX_FIX_GAP_MS
    state["previous_candidate"]["count"] *= time_ms - state["previous_candidate"]["last_ms"] <= outlier_gap_ms

    # 2. Extend the stay if the fix is within the cluster radius, and otherwise count the fix as outside.
    stay_distance_m = compute_cluster_distance_m(stay, fix)
    if stay_distance_m <= compute_cluster_radius_m(state):
        state["has_jitter"] |= not is_repeat and not state["outside_count"]
        # A position that is reported twice in a row, as Wi-Fi positions are, can recur without being stale.
        state["last_lat_e7"] = new_fix.lat_e7 * (not is_repeat)
        state["last_lon_e7"] = new_fix.lon_e7
        state["interval_ms"] = time_ms - state["previous_fix"]["last_ms"]
        stay["last_ms"] = stay["departure_ms"] = time_ms
        state["outside_count"] = 0
    elif stay["count"]:
        if not state["outside_count"]:
            _estimate_departure(state)
        state["outside_count"] += 1
    if not is_repeat:
        state["lat_e7"] = new_fix.lat_e7
        state["lon_e7"] = new_fix.lon_e7
        state["position_changed_ms"] = time_ms

    # 3. Add the fix to the stay or to a candidate.
    if stay["count"] and stay_distance_m <= min(
        compute_core_radius_m(state), compute_cluster_distance_m(candidate, fix)
    ):
        merge_cluster(stay, fix)
        _clear_candidates(state)
        return has_closed
    _add_to_candidate(state)

    # 4. Close the stay if the phone is travelling, or replace it with a candidate that has lasted long enough.
    if candidate["last_ms"] - candidate["first_ms"] < MIN_STAY_MS:
        is_travelling = state["outside_count"] > 1 and time_ms - state["first_outside_ms"] >= MIN_STAY_MS
        return has_closed or (is_travelling and _close_stay(state, out))
    if not stay["count"] or compute_cluster_distance_m(stay, candidate) > compute_min_separation_m(state):
        has_closed = _promote_candidate(state, out) or has_closed
    elif candidate["count"] >= _MAX_CANDIDATE_FIXES:
        _clear_candidates(state)
    return has_closed


@inlined
def _promote_candidate(state: Any, out: Any) -> bool:
    """Make the candidate the open stay. Return True if that closes a stay, which is then written to `out`."""
    stay = state["stay"]
    candidate = state["candidate"]
    has_closed = False
    if stay["count"]:
        stay["departure_ms"] = min(stay["departure_ms"], candidate["arrival_ms"])
        has_closed = _close_stay(state, out)
    candidate["arrival_ms"] = max(candidate["arrival_ms"], stay["departure_ms"])
    copy_cluster(stay, candidate)
    candidate["count"] = state["previous_candidate"]["count"] = 0
    return has_closed


@inlined
def _is_single_fix_stay(state: Any, time_ms: int, xyz_m: Vector) -> bool:
    """Return whether a candidate of one fix is a stay, given the next fix at `time_ms` and `xyz_m`.

    Most isolated fixes are taken during a trip, but most of those at the location of a past stay are stays.
    """
    stay = state["stay"]
    candidate = state["candidate"]
    if candidate["count"] != 1:
        return False
    gap_before_ms = candidate["last_ms"] - state["previous_fix"]["last_ms"]
    gap_after_ms = time_ms - candidate["last_ms"]
    min_distance_m = min(
        compute_point_distance_m(stay, xyz_m),
        compute_point_distance_m(candidate, xyz_m),
        compute_cluster_distance_m(stay, candidate),
    )
    return bool(
        min(gap_before_ms, gap_after_ms) >= _MIN_SINGLE_FIX_GAP_MS
        and min_distance_m > compute_cluster_radius_m(state)
        and _find_recent_location(state, candidate) < RECENT_LOCATION_COUNT
    )


@inlined
def _find_recent_location(state: Any, cluster: Any) -> int:
    """Return the index of the recent location that matches `cluster`, or RECENT_LOCATION_COUNT if none does."""
    for index in range(RECENT_LOCATION_COUNT):
        location_m = compute_point_m(state["recent_lat_e7"][index] / 1e7, state["recent_lon_e7"][index] / 1e7)
        if compute_point_distance_m(cluster, location_m) <= _SAME_LOCATION_RADIUS_M:
            return index
    return RECENT_LOCATION_COUNT


@inlined
def _record_recent_location(state: Any, closed_stay: Any) -> None:
    """Move the location of `closed_stay` to the front of the recent locations, which form an LRU list."""
    lats_e7 = state["recent_lat_e7"]
    lons_e7 = state["recent_lon_e7"]
    for index in range(min(_find_recent_location(state, state["stay"]), RECENT_LOCATION_COUNT - 1), 0, -1):
        lats_e7[index] = lats_e7[index - 1]
        lons_e7[index] = lons_e7[index - 1]
    lats_e7[0] = closed_stay["lat_e7"]
    lons_e7[0] = closed_stay["lon_e7"]


@inlined
def _is_stale(state: Any, new_fix: _DecodedFix) -> bool:
    """Return whether `new_fix` is a cached copy of the previous stay's last fix, resent with a new timestamp."""
    is_same_position = new_fix.lat_e7 == state["stale_lat_e7"] and new_fix.lon_e7 == state["stale_lon_e7"]
    return bool(is_same_position and new_fix.time_ms - state["fix"]["last_ms"] < _MAX_STALE_MS)


@inlined
def _set_latest_fix(state: Any, new_fix: _DecodedFix) -> None:
    fix = state["fix"]
    previous_fix = state["previous_fix"]
    time_ms = new_fix.time_ms
    update_jitter(state, new_fix.xyz_m)
    copy_cluster(previous_fix, fix)
    fix["count"] = 1
    fix["first_ms"] = time_ms
    fix["last_ms"] = time_ms
    fix["departure_ms"] = time_ms
    fix["x_m"], fix["y_m"], fix["z_m"] = new_fix.xyz_m
    fix["arrival_ms"] = time_ms - _compute_margin_ms(previous_fix, fix)
    fix["accuracy_m"] = new_fix.accuracy_m
    fix["weight"] = compute_fix_weight(state)


@inlined
def _compute_margin_ms(earlier: Any, later: Any) -> int:
    """Estimate how long the phone remained at each end of the gap between the clusters `earlier` and `later`.

    The estimate is half of the gap less the travel time, at most _MAX_MARGIN_MS, in whole seconds.
    """
    gap_ms = later["first_ms"] - earlier["last_ms"]
    if not earlier["count"] or gap_ms > MAX_FIX_GAP_MS:
        return 0
    stationary_ms = gap_ms - 1000 * compute_cluster_distance_m(earlier, later) / _TRAVEL_M_PER_S
    return int(min(max(stationary_ms / 2, 0), _MAX_MARGIN_MS)) // 1000 * 1000


@inlined
def _estimate_departure(state: Any) -> None:
    """Set the stay's `departure_ms`, given that the latest fix is the first outside its cluster radius."""
    stay = state["stay"]
    fix = state["fix"]
    state["first_outside_ms"] = fix["last_ms"]
    max_distance_m = max(_MAX_SPEED_M_PER_S * (fix["last_ms"] - stay["last_ms"]) / 1000, _MIN_JUMP_M)
    if state["has_jitter"] and compute_cluster_distance_m(stay, fix) > max_distance_m:
        # The jump is impossible, so the phone was repeating a cached fix while it travelled.
        trip_ms = 1000 * int(compute_cluster_distance_m(stay, fix) / _TRAVEL_M_PER_S)
        stay["departure_ms"] = min(stay["last_ms"], max(state["position_changed_ms"], fix["last_ms"] - trip_ms))
    else:
        stay["departure_ms"] += _compute_margin_ms(stay, fix)


@inlined
def _add_to_candidate(state: Any) -> None:
    """Merge the latest fix into the candidate or else the previous candidate, or start a new candidate with it."""
    candidate = state["candidate"]
    previous_candidate = state["previous_candidate"]
    fix = state["fix"]
    if compute_cluster_distance_m(candidate, fix) <= compute_cluster_radius_m(state):
        merge_cluster(candidate, fix)
        previous_candidate["count"] = 0
    elif compute_cluster_distance_m(previous_candidate, fix) <= compute_cluster_radius_m(state):
        copy_cluster(candidate, previous_candidate)
        merge_cluster(candidate, fix)
        previous_candidate["count"] = 0
    else:
        copy_cluster(previous_candidate, candidate)
        copy_cluster(candidate, fix)


@inlined
def _clear_candidates(state: Any) -> None:
    """Empty both candidates. One that lies within the cluster radius of the stay is first merged into it."""
    stay = state["stay"]
    for candidate in (state["previous_candidate"], state["candidate"]):
        if compute_cluster_distance_m(stay, candidate) <= compute_cluster_radius_m(state):
            merge_cluster(stay, candidate)
        candidate["count"] = 0


@inlined
def _close_stay(state: Any, out: Any) -> bool:
    """Write the open stay to `out` and clear it. Return False if there was none, or it was shorter than MIN_STAY_MS."""
    _write_stay(state, out)
    if out["first_ms"]:
        _record_recent_location(state, out)
    if state["stay"]["count"] and state["has_jitter"]:
        state["stale_lat_e7"] = state["last_lat_e7"]
        state["stale_lon_e7"] = state["last_lon_e7"]
    state["stay"]["count"] = state["outside_count"] = 0
    return bool(out["first_ms"])


@inlined
def _write_stay(state: Any, out: Any) -> None:
    """Write the open stay to `out`. Set `out["first_ms"]` to 0 if there is none, or it is shorter than MIN_STAY_MS."""
    stay = state["stay"]
    out["first_ms"] = 0
    if not stay["count"] or stay["departure_ms"] - stay["arrival_ms"] < MIN_STAY_MS:
        return
    x, y, z = get_centre_m(stay)
    out["first_ms"] = stay["first_ms"]
    out["arrival_ms"] = stay["arrival_ms"]
    out["departure_ms"] = stay["departure_ms"]
    out["lat_e7"] = np.rint(1e7 * np.degrees(np.arctan2(z, np.hypot(x, y))))
    out["lon_e7"] = np.rint(1e7 * np.degrees(np.arctan2(y, x)))
    out["accuracy_m"] = np.rint(compute_stay_accuracy_m(state))
