"""Runs: sequences of stays that are adjacent in time and position.

A stay detector splits a long stay whenever the position fixes drift. A run joins the fragments again.
"""

from typing import Any

from poiformer.features.params import ModelArrays
from poiformer.features.windows import Window
from poiformer.geo.coordinates import Vector, compute_norm, compute_point_m, subtract_vectors
from poiformer.priors.local_time import get_local_arrival_ms
from poiformer.priors.observation import ObservedStay
from poiformer.priors.time_prior import compute_time_bin
from poiformer.utils.jit import inlined


@inlined
def find_run(model: ModelArrays, window: Window, stay: ObservedStay) -> tuple[int, int]:
    """Return the number of stays in the target's run, including the target, and the time bin of the whole run."""
    rows = window.rows
    target = window.target
    first = find_run_boundary(model, window, stay.noise_scale, -1)
    last = find_run_boundary(model, window, stay.noise_scale, 1)
    if first == last:
        return 1, stay.time_bin
    start_ms = rows[first]["arrival_ms"]
    end_ms = max(rows[last]["departure_ms"], rows[last]["arrival_ms"], rows[target]["departure_ms"])
    local_start_ms = get_local_arrival_ms(rows[target]) - (rows[target]["arrival_ms"] - start_ms)
    return last - first + 1, compute_time_bin(local_start_ms, end_ms - start_ms)


@inlined
def find_run_boundary(model: ModelArrays, window: Window, noise_scale: float, step: int) -> int:
    """Return the row index of the run's last stay if `step` is 1, or of its first stay if `step` is -1.

    `noise_scale` is that of the target.
    """
    rows = window.rows
    index = window.target
    max_distance_m = model.params.run_distance_radii * model.noise.typical_radius_m * max(noise_scale, 1.0)
    while model.noise.uses_dwell and window.start <= index + step < window.stop:
        earlier = rows[min(index, index + step)]
        later = rows[max(index, index + step)]
        if later["arrival_ms"] - earlier["departure_ms"] > model.params.run_pause_ms:
            break  # also taken for an unknown departure, which is stored as 0
        offset_m = subtract_vectors(_compute_position_m(rows[index + step]), _compute_position_m(rows[window.target]))
        if compute_norm(offset_m) > max_distance_m:
            break
        index += step
    return index


@inlined
def _compute_position_m(row: Any) -> Vector:
    return compute_point_m(row["lat_e7"] / 1e7, row["lon_e7"] / 1e7)
