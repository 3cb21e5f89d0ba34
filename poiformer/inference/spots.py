"""Measures how a user's dwell time at the spot of a stay divides between withheld POIs, other POIs and no POI."""

from typing import NamedTuple

import numpy as np

from poiformer.features.windows import Windows, get_window
from poiformer.geo.coordinates import compute_flat_offset_m, make_flat_frame
from poiformer.priors.observation import NoiseParams, get_noise_scale
from poiformer.utils.arrays import Floats, Ints
from poiformer.utils.jit import kernel
from poiformer.utils.time_units import HOUR_MS

# The values of `row_kinds`.
AT_OTHER_POI = 0
AT_WITHHELD_POI = 1
AT_NO_POI = 2
_KIND_COUNT = 3

_SPOT_NOISE_RADII = 3.0  # the radius of a spot, in multiples of the noise's 68% radius
_MIN_SPOT_RADIUS_M = 30.0
_MIN_DWELL_H = 0.25  # also the weight of a stay without a departure
_MAX_DWELL_H = 12.0


class SpotSummary(NamedTuple):
    """Totals over the stays at each target's spot, the target included."""

    stay_counts: Ints  # (targets, kinds)
    dwell_h: Floats  # (targets, kinds)
    no_poi_offset_m: Floats  # (targets, 2) east and north of the target: the mean of those AT_NO_POI, by dwell


def summarize_spots(windows: Windows, row_kinds: Ints, noise: NoiseParams) -> SpotSummary:
    """Sum the stays near each target by `row_kinds`, which is aligned with `windows.rows`.

    Only the target's own window is read, so the result does not depend on the other targets.
    """
    noise_scales = np.maximum(get_noise_scale(noise, windows.rows[windows.target]), 1).astype(float)
    radii_m = np.maximum(_SPOT_NOISE_RADII * noise.typical_radius_m * noise_scales, _MIN_SPOT_RADIUS_M)
    shape = (len(radii_m), _KIND_COUNT)
    summary = SpotSummary(np.zeros(shape, np.int64), np.zeros(shape), np.zeros((len(radii_m), 2)))
    _sum_spots(windows, row_kinds, radii_m, summary)
    summary.no_poi_offset_m[:] /= np.maximum(summary.dwell_h[:, [AT_NO_POI]], _MIN_DWELL_H)
    return summary


@kernel
def _sum_spots(windows: Windows, row_kinds: Ints, radii_m: Floats, summary: SpotSummary) -> None:
    for stay in range(len(radii_m)):
        rows, _, start, target, stop = get_window(windows, stay)
        frame = make_flat_frame(rows[target]["lat_e7"], rows[target]["lon_e7"], 1.0)
        for index in range(start, stop):
            row = rows[index]
            east_m, north_m = compute_flat_offset_m(frame, row["lat_e7"], row["lon_e7"])
            if east_m**2 + north_m**2 > radii_m[stay] ** 2:
                continue
            dwell_h = min(max((row["departure_ms"] - row["arrival_ms"]) / HOUR_MS, _MIN_DWELL_H), _MAX_DWELL_H)
            summary.stay_counts[stay, row_kinds[index]] += 1
            summary.dwell_h[stay, row_kinds[index]] += dwell_h
            if row_kinds[index] == AT_NO_POI:
                summary.no_poi_offset_m[stay, 0] += dwell_h * east_m
                summary.no_poi_offset_m[stay, 1] += dwell_h * north_m
