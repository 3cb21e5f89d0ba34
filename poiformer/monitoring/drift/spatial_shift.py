"""Estimate a constant offset between a feed's positions and the catalogue, by cross-correlating stays and POIs."""

from typing import NamedTuple

import numpy as np

from poiformer.features.nearest import find_nearest_pois
from poiformer.geo.coordinates import compute_offsets_m, to_lat_lon, to_xyz_m, translate_points
from poiformer.geo.spatial_index import find_nearby
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.model.artifact import ModelArtifact
from poiformer.schema.row_layout import get_lat_lon, set_positions
from poiformer.utils.arrays import Floats, Ints

_MAX_SHIFT_M = 1000
_BIN_SIZE_M = 5
_PEAK_SIGMA_M = 12
_BACKGROUND_SIGMA_M = 60
_MAX_PEAKS = 16
_SPOT_SIZE_M = 100
_MAX_SPOTS = 1500


class SpatialShift(NamedTuple):
    east_m: float  # the offset of the stays from their POIs
    north_m: float
    gain: float  # the relative increase in the stays' proximity to POIs if the shift is undone; 1 means twice as high
    z_score: float  # the mean increase, in standard errors


def estimate_spatial_shift(artifact: ModelArtifact, stays: LabelledStays, sample_indices: Ints) -> SpatialShift:
    """Return the shift whose removal brings the stays at `sample_indices` closest to the edges of POIs.

    Only the few shifts that are peaks of the cross-correlation with the POIs' centres are tested.
    """
    xyz_m = to_xyz_m(*get_lat_lon(stays.rows[sample_indices]))
    # Use one stay for each user and spot, or homes would dominate.
    spot_keys = np.column_stack([stays.user_index[sample_indices], xyz_m // _SPOT_SIZE_M])
    _, selected = np.unique(spot_keys, axis=0, return_index=True)
    selected = np.random.default_rng(0).permutation(selected)[:_MAX_SPOTS]
    rows = stays.rows[sample_indices[selected]]
    xyz_m = xyz_m[selected]

    def compute_proximity(shift_m: Floats) -> Floats:
        """Return a Gaussian kernel of each stay's distance to its nearest POI, after subtracting `shift_m`."""
        set_positions(rows, *to_lat_lon(translate_points(xyz_m, -shift_m[None])))
        _, distances_m = find_nearest_pois(artifact.catalogue, artifact.index, rows, 4 * _PEAK_SIGMA_M, 1)
        proximity: Floats = np.exp(-0.5 * (distances_m[:, 0] / _PEAK_SIGMA_M) ** 2)
        return proximity

    baseline = compute_proximity(np.zeros(2))
    trials = ((peak_m, compute_proximity(peak_m)) for peak_m in _find_correlation_peaks_m(artifact, xyz_m))
    best_shift_m, best_proximity = max(trials, key=lambda trial: trial[1].sum())
    increase = best_proximity - baseline
    return SpatialShift(
        east_m=float(best_shift_m[0]),
        north_m=float(best_shift_m[1]),
        gain=float(increase.mean() / (baseline.mean() + 1e-3)),
        z_score=float(increase.mean() * np.sqrt(len(increase)) / (increase.std() + 1e-9)),
    )


def _find_correlation_peaks_m(artifact: ModelArtifact, xyz_m: Floats) -> Floats:
    """Return the (peaks, 2) highest peaks of the histogram of offsets from POIs to the stays at `xyz_m`.

    Without a shift, the highest peak is at (0, 0).
    """
    from scipy.ndimage import gaussian_filter, maximum_filter  # deferred: the import would delay a worker's start

    search = artifact.index.prepare_search(*to_lat_lon(xyz_m), np.full(len(xyz_m), float(_MAX_SHIFT_M)))
    shapes = artifact.catalogue.shapes
    bins_per_axis = 2 * _MAX_SHIFT_M // _BIN_SIZE_M + 1
    flat_histogram = np.zeros(bins_per_axis * bins_per_axis)
    for stay_index, position_m in enumerate(xyz_m[:, None]):
        pois = search.matches[: find_nearby(shapes, search, stay_index)]
        if len(pois):
            offsets_m = compute_offsets_m(position_m, shapes.get_xyz_m(pois))
            bins = bins_per_axis // 2 - np.rint(offsets_m / _BIN_SIZE_M).astype(np.int64)
            bins = bins[((bins >= 0) & (bins < bins_per_axis)).all(axis=1)]
            # An isolated POI is more informative than one among many.
            np.add.at(flat_histogram, bins @ (bins_per_axis, 1), len(pois) ** -0.5)
    histogram = flat_histogram.reshape(bins_per_axis, bins_per_axis)
    smoothed = gaussian_filter(histogram, _PEAK_SIGMA_M / _BIN_SIZE_M)
    background = gaussian_filter(histogram, _BACKGROUND_SIGMA_M / _BIN_SIZE_M)
    excess = (smoothed - background) / np.sqrt(background + background.mean() / 4 + 1e-12)
    peaks = np.argwhere(excess == maximum_filter(excess, 5))
    peaks_m: Floats = _BIN_SIZE_M * (peaks[np.argsort(-excess[*peaks.T])[:_MAX_PEAKS]] - bins_per_axis // 2.0)
    return peaks_m
