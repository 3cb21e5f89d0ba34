"""Tests the catalogue's positions against hot spots, which are the points where the stays of many users coincide.

Among dense POIs, some POI is near every stay, so the EM learns little noise even if all positions are wrong. Hot spots
are located far more precisely than stays. If the catalogue is accurate, they lie on its POIs more often than on a
catalogue whose POIs have been displaced at random.
"""

import numpy as np
from scipy.spatial import KDTree

from poiformer.catalogue.catalogue import Catalogue
from poiformer.features.nearest import find_nearest_pois
from poiformer.geo.coordinates import to_lat_lon, to_xyz_m
from poiformer.geo.spatial_index import CellIndex
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.priors.local_time import is_overnight
from poiformer.priors.noise import FAR_OFFSET_FACTOR, NoiseModel, compute_edge_density
from poiformer.priors.observation import SIGMAS_PER_68_RADIUS
from poiformer.schema.row_layout import ROW_DTYPE, get_lat_lon, set_positions
from poiformer.utils.arrays import Floats

_MAX_STAYS = 200_000
_MAX_HOT_SPOTS = 2000
_HOT_SPOT_RADII = 0.3  # the radius of a hot spot, in 68% radii of the noise
_SURROUNDING_RADII = 3  # the radius of the disc with which it is compared, in its own radii
_MIN_VISITORS = 4
_MIN_Z_SCORE = 4.0
_MEAN_SHIFT_STEPS = 5

_SEARCH_RADIUS_M = 200.0
_MAX_NEARBY_POIS = 256
_OFFSET_GRID_M = np.geomspace(2, 60, 21)
_SHARE_GRID = np.array([0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 0.99])
_SIGNIFICANT_NATS = 4.0
_INTERVAL_NATS = 2.0  # about a 95% confidence interval


def estimate_catalogue_error_m(catalogue: Catalogue, stays: LabelledStays, noise: NoiseModel) -> float | None:
    """Return the standard deviation of the POIs' offsets, or None if `noise` explains the hot spots of `stays`.

    A hot spot is either near a POI, each with the same probability, or at an uncatalogued place anywhere. The result
    is the largest plausible offset, since the hot spots have then given no reason to trust a smaller one.
    """
    typical_radius_m = noise.compute_radius_m(0.68)
    hot_spots_m = find_hot_spots(stays, _HOT_SPOT_RADII * typical_radius_m)
    if not len(hot_spots_m):
        return None
    densities = _compute_densities(catalogue, hot_spots_m, noise.far_share)  # (offsets, hot spots)
    mixtures = _mix_densities(densities, np.array(1 / (np.pi * _SEARCH_RADIUS_M**2)))
    log_likelihood = np.log(mixtures).sum(axis=1)
    is_within_noise = typical_radius_m / SIGMAS_PER_68_RADIUS >= _OFFSET_GRID_M
    if log_likelihood.max() < log_likelihood[is_within_noise].max(initial=log_likelihood[0]) + _SIGNIFICANT_NATS:
        return None
    # In a catalogue of a few accurate POIs, most hot spots are their uncatalogued neighbours, which resemble offsets.
    with_accurate_pois = _mix_densities(densities[is_within_noise], mixtures[log_likelihood.argmax()])
    if np.log(with_accurate_pois).sum(axis=1).max(initial=-np.inf) > log_likelihood.max() + _SIGNIFICANT_NATS:
        return None
    return float(_OFFSET_GRID_M[log_likelihood >= log_likelihood.max() - _INTERVAL_NATS].max())


def find_hot_spots(stays: LabelledStays, radius_m: float) -> Floats:
    """Return the centres (n, 3) of the discs of `radius_m` with significantly more visitors than their surroundings.

    Nights are excluded, since neighbours share a home that is in no catalogue.
    """
    stays = stays[np.flatnonzero(~is_overnight(stays.rows, True))[:_MAX_STAYS]]
    points_m = to_xyz_m(*get_lat_lon(stays.rows))
    # Each user counts once in each grid cell.
    cells = np.column_stack([stays.user_index, np.floor(points_m / (2 * radius_m))])
    points_m = points_m[np.unique(cells, axis=0, return_index=True)[1]]
    tree = KDTree(points_m)
    counts = tree.query_ball_point(points_m, radius_m, return_length=True)
    surrounding_counts = tree.query_ball_point(points_m, _SURROUNDING_RADII * radius_m, return_length=True) - counts
    expected_counts = surrounding_counts / (_SURROUNDING_RADII**2 - 1)
    z_scores = (counts - 1 - expected_counts) / np.sqrt(expected_counts + 0.3)
    is_available = (counts >= _MIN_VISITORS) & (z_scores > _MIN_Z_SCORE)

    centres_m: list[Floats] = []
    for index in np.argsort(-counts, kind="stable"):
        if is_available[index] and len(centres_m) < _MAX_HOT_SPOTS:
            centre_m = points_m[index]
            is_available[tree.query_ball_point(centre_m, 2 * radius_m)] = False
            for _ in range(_MEAN_SHIFT_STEPS):
                centre_m = points_m[tree.query_ball_point(centre_m, radius_m)].mean(axis=0)
            centres_m.append(centre_m)
    return np.reshape(centres_m, (-1, 3))


def _compute_densities(catalogue: Catalogue, hot_spots_m: Floats, far_share: float) -> Floats:
    """Return for each of _OFFSET_GRID_M the density per m² of each hot spot, if it belongs to a random nearby POI."""
    rows = np.zeros(len(hot_spots_m), ROW_DTYPE)
    set_positions(rows, *to_lat_lon(hot_spots_m))
    index = CellIndex.build(catalogue.shapes, _SEARCH_RADIUS_M)
    pois, distance_m = find_nearest_pois(catalogue, index, rows, _SEARCH_RADIUS_M, _MAX_NEARBY_POIS)
    hot_spot_index, rank = np.nonzero(pois >= 0)
    shapes = catalogue.shapes.select(pois[hot_spot_index, rank])
    extent = shapes.compute_area_m2(), shapes.compute_perimeter_m()
    variances = _OFFSET_GRID_M[:, None] ** 2
    typical = compute_edge_density(distance_m[hot_spot_index, rank], variances, *extent)
    far = compute_edge_density(distance_m[hot_spot_index, rank], FAR_OFFSET_FACTOR**2 * variances, *extent)
    weighted = ((1 - far_share) * typical + far_share * far) / (pois >= 0).sum(axis=1)[hot_spot_index]
    return np.stack([np.bincount(hot_spot_index, values, len(rows)) for values in weighted])


def _mix_densities(densities: Floats, other_density: Floats) -> Floats:
    """Mix each row of `densities` (offsets, hot spots) with `other_density`, by its most likely of _SHARE_GRID."""
    shares = _SHARE_GRID[:, None, None]
    mixtures = shares * densities + (1 - shares) * other_density  # (shares, offsets, hot spots)
    best: Floats = mixtures[np.log(mixtures).sum(axis=2).argmax(axis=0), np.arange(len(densities))]
    return best
