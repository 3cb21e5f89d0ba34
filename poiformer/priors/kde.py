"""Kernel density estimate of one category's visits over position and time of day (paper, section 3.2.2).

The density is precomputed at each POI for each full hour. Serving interpolates between the hours.
"""

from typing import NamedTuple

import numpy as np

from poiformer.utils.arrays import Floats, Ints

HOURS_PER_DAY = 24
_CUTOFF_BANDWIDTHS = 4.0  # the kernel is 0.0003 of its peak at this distance
_MERGE_BANDWIDTHS = 0.25  # visits within a cell of this size become one source, which bounds the work per query
_QUERY_BATCH_SIZE = 8192
_FLOOR_VISITS = 0.05  # pseudo-count at every position, spread evenly over the day


class Bandwidth(NamedTuple):
    space_m: float
    time_h: float


def compute_hour_weights(hour: Floats) -> tuple[Ints, Ints, Floats]:
    """Return the full hours before and after each fractional `hour`, and the interpolation weight of the later one."""
    previous_hour = hour.astype(np.int64)
    return previous_hour % HOURS_PER_DAY, (previous_hour + 1) % HOURS_PER_DAY, hour - previous_hour


def smooth_hours(counts: Floats, bandwidth_h: float) -> Floats:
    """Return visits per hour at each full hour, from `counts` (n, HOURS_PER_DAY) split by `compute_hour_weights`."""
    lag_h = np.abs(np.arange(HOURS_PER_DAY)[:, None] - np.arange(HOURS_PER_DAY))
    lag_h = np.minimum(lag_h, HOURS_PER_DAY - lag_h)
    # Splitting a visit between two hours has already added a variance of 1/6.
    kernel = np.exp(-0.5 * lag_h**2 / max(bandwidth_h**2 - 1 / 6, 0.01))
    smoothed: Floats = counts @ (kernel / kernel.sum(axis=0)).astype(np.float32)
    return smoothed


def compute_intensity(sources_m: Floats, counts: Floats, queries_m: Floats, bandwidth: Bandwidth) -> Floats:
    """Return visits per km² and hour at `queries_m` (queries, 3), with the shape (queries, HOURS_PER_DAY).

    `counts` (sources, HOURS_PER_DAY) holds the visits at `sources_m` (sources, 3). The intensity divided by the total
    number of visits is the density.
    """
    from sklearn.neighbors import NearestNeighbors  # deferred: the import takes seconds, and serving does not need it

    intensity = np.zeros((len(queries_m), HOURS_PER_DAY), np.float32)
    if not len(sources_m):
        return intensity
    sources_m, counts = _merge_sources(sources_m, counts, _MERGE_BANDWIDTHS * bandwidth.space_m)
    by_hour = smooth_hours(counts, bandwidth.time_h) * compute_peak_per_km2(bandwidth)
    neighbours = NearestNeighbors(radius=_CUTOFF_BANDWIDTHS * bandwidth.space_m, algorithm="kd_tree").fit(sources_m)
    for start in range(0, len(queries_m), _QUERY_BATCH_SIZE):
        batch = slice(start, start + _QUERY_BATCH_SIZE)
        weights = neighbours.radius_neighbors_graph(queries_m[batch], mode="distance")
        weights.data = np.exp(-0.5 * (weights.data / bandwidth.space_m) ** 2)
        intensity[batch] = weights @ by_hour
    return intensity


def compute_intensity_floor(bandwidth: Bandwidth) -> float:
    """Return the constant that is added to every intensity to keep its logarithm finite."""
    return _FLOOR_VISITS * compute_peak_per_km2(bandwidth) / HOURS_PER_DAY


def compute_peak_per_km2(bandwidth: Bandwidth) -> float:
    """Return the density of the spatial kernel at its centre."""
    return 1 / (2 * np.pi * (bandwidth.space_m / 1000) ** 2)


def _merge_sources(points_m: Floats, counts: Floats, cell_size_m: float) -> tuple[Floats, Floats]:
    """Return one source for each occupied grid cell: the mean position of its visits, and their summed `counts`."""
    cells = np.floor(points_m / cell_size_m).astype(np.int64)
    order = np.lexsort(cells.T)
    starts = np.flatnonzero(np.concatenate([[True], np.diff(cells[order], axis=0).any(axis=1)]))
    visits = counts[order].sum(axis=1, keepdims=True, dtype=np.float64)
    centres_m = np.add.reduceat(points_m[order] * visits, starts) / np.add.reduceat(visits, starts)
    return centres_m, np.add.reduceat(counts[order], starts)
