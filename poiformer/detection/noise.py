"""An online estimate of a phone's position noise (its jitter), and the distance thresholds derived from it.

Each `state` parameter is a DETECTOR_STATE record.
"""

from typing import Any

import numpy as np

from poiformer.detection.clusters import compute_cluster_distance_m, compute_point_distance_m
from poiformer.geo.coordinates import Vector
from poiformer.utils.jit import inlined
from poiformer.utils.time_units import MINUTE_MS

MAX_DENSE_INTERVAL_MS = 2 * MINUTE_MS  # a phone that reports at least this often has fixes along every trip

# Each threshold is the larger of a fixed distance and a multiple of the fixes' standard deviation.
_CLUSTER_RADIUS_M = 40.0
_CLUSTER_RADIUS_SIGMAS = 3.5
_CORE_RADIUS_M = 8.0
_CORE_RADIUS_SIGMAS = 2.5
_SEPARATION_M = 10.0
_SEPARATION_SIGMAS = 2.5
_TWO_FIX_SEPARATION_M = 28.0
_TWO_FIX_SEPARATION_SIGMAS = 5.0
_MOVING_STEP_M = 15.0
_MOVING_STEP_SIGMAS = 5.0
_SEPARATION_ACCURACY_RATIO = 0.7

_INITIAL_JITTER_M = 10.0
_MIN_JITTER_M = 2.0
_MAX_JITTER_M = 60.0
_JITTER_PRIOR_COUNT = 4  # the weight of the phone's jitter in a cluster's variance, in fixes
_MIN_WEIGHTING_ACCURACY_M = 20.0  # a smaller reported accuracy does not increase a fix's weight
_MOVING_WEIGHT = 0.05
_SHARED_ERROR_M = 8.0  # the bias common to all fixes of a stay, which their scatter cannot reveal
_DECORRELATION_MS = 5 * MINUTE_MS  # the errors of fixes closer in time are strongly correlated


@inlined
def update_jitter(state: Any, xyz_m: Vector) -> None:
    """Update `state["jitter_m"]`, a running median, with a new fix at `xyz_m`.

    A sample is taken when three consecutive fixes reverse direction, which noise causes and travel does not. The
    sample is the shortest side of their triangle, whose median is about one standard deviation.
    """
    last_fix = state["fix"]
    previous_fix = state["previous_fix"]
    if not previous_fix["count"]:
        state["jitter_m"] = _INITIAL_JITTER_M
        return
    step_m = compute_point_distance_m(last_fix, xyz_m)
    previous_step_m = compute_cluster_distance_m(previous_fix, last_fix)
    displacement_m = compute_point_distance_m(previous_fix, xyz_m)
    if displacement_m < max(step_m, previous_step_m):
        state["jitter_sample_count"] += 1
        factor = 1 + max(0.03, 1 / (1 + state["jitter_sample_count"]))
        factor = factor if min(step_m, previous_step_m, displacement_m) > state["jitter_m"] else 1 / factor
        state["jitter_m"] = min(max(state["jitter_m"] * factor, _MIN_JITTER_M), _MAX_JITTER_M)


@inlined
def compute_fix_weight(state: Any) -> float:
    """Return the inverse-variance weight of the latest fix, reduced if the phone may still have been moving."""
    fix = state["fix"]
    previous_fix = state["previous_fix"]
    step_m = compute_cluster_distance_m(previous_fix, fix)
    is_long_step = step_m > max(_MOVING_STEP_M, _MOVING_STEP_SIGMAS * state["jitter_m"])
    is_moving = is_long_step and fix["last_ms"] - previous_fix["last_ms"] < MAX_DENSE_INTERVAL_MS
    factor = _MOVING_WEIGHT if is_moving else 1.0
    return float(factor / max(fix["accuracy_m"], _MIN_WEIGHTING_ACCURACY_M) ** 2)


@inlined
def compute_cluster_radius_m(state: Any) -> float:
    """Return the maximum distance from a cluster's centre at which the latest fix can belong to it."""
    return max(_CLUSTER_RADIUS_M, _CLUSTER_RADIUS_SIGMAS * state["jitter_m"], state["fix"]["accuracy_m"])


@inlined
def compute_core_radius_m(state: Any) -> float:
    """Return the distance from the stay's centre beyond which a fix may belong to an adjacent location."""
    return min(max(_CORE_RADIUS_M, _CORE_RADIUS_SIGMAS * _compute_sigma_m(state)), compute_cluster_radius_m(state))


@inlined
def compute_min_separation_m(state: Any) -> float:
    """Return the distance from the stay beyond which the candidate is a different location.

    The distance decreases as the candidate's fixes become more numerous and more accurate.
    """
    stay = state["stay"]
    candidate = state["candidate"]
    sigma_m = _compute_sigma_m(state)
    by_count_m = max(_TWO_FIX_SEPARATION_M, _TWO_FIX_SEPARATION_SIGMAS * sigma_m) * np.sqrt(2 / candidate["count"])
    by_accuracy_m = _SEPARATION_ACCURACY_RATIO * max(stay["accuracy_m"], candidate["accuracy_m"])
    return max(_SEPARATION_M, _SEPARATION_SIGMAS * sigma_m, by_count_m, by_accuracy_m)


@inlined
def compute_stay_accuracy_m(state: Any) -> float:
    """Return the radius that contains the stay's true position with 68% probability: 1.51 σ for a circular Gaussian."""
    stay = state["stay"]
    fix_accuracy_m = max(1.51 * _compute_sigma_m(state), stay["accuracy_m"])
    independent_count = min(stay["count"], 1 + (stay["last_ms"] - stay["first_ms"]) / _DECORRELATION_MS)
    return float(np.sqrt(_SHARED_ERROR_M**2 + fix_accuracy_m**2 / independent_count))


@inlined
def _compute_sigma_m(state: Any) -> float:
    """Return the per-axis standard deviation of the stay's fixes, with the phone's jitter as the prior."""
    stay = state["stay"]
    squares_m2 = stay["squares_m2"] * stay["count"] / max(stay["weight"], 1e-12) / 2
    squares_m2 += _JITTER_PRIOR_COUNT * state["jitter_m"] ** 2
    return float(np.sqrt(squares_m2 / (max(stay["count"] - 1, 0) + _JITTER_PRIOR_COUNT)))
