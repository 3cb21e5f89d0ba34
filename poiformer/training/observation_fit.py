"""The M step of the EM: fits the observation model to one sample of the clusters."""

from dataclasses import replace

import numpy as np

from poiformer.geo.coordinates import compute_offsets_m
from poiformer.geo.distance import compute_distances_m
from poiformer.inference.labelled_stays import UNLABELLED
from poiformer.priors.noise import NoiseModel
from poiformer.priors.observation import (
    ObservationModel,
    compute_venue_share_in_search,
    get_noise_scale,
    lookup_density,
)
from poiformer.schema.earth import METRES_PER_DEGREE
from poiformer.schema.row_layout import get_lat_lon
from poiformer.training.sampler import NO_INDEX, ClusterState, SamplerInput, SweepParams, compute_offset_densities
from poiformer.utils.arrays import Floats, Ints, Structs

DEFAULT_ACCURACY_TRUST = 0.6  # the initial ObservationModel.accuracy_trust

# One step reads a subsample of at most this size.
_MAX_STAYS = 100_000
_MAX_CLUSTERS = 20_000

# One step tries these changes of the current value.
_BIAS_FACTORS = np.array([1, 0.8, 0.9, 1.1, 1.25])
_TRUST_INCREMENTS = np.array([0, -0.15, -0.05, 0.05, 0.15])

_BIAS_BOUNDS_M = (1.0, 60.0)
_PLACE_SHARE_BOUNDS = (0.2, 0.8)
_DENSITY_FLOOR = 1e-9  # per m², which limits the influence of outliers
_SMALL_POI_RADIUS_M = 30.0  # only at a smaller POI is a stay's offset from the centre mostly noise

_NO_POI_RATE_BOUNDS = (0.003, 3.0)
_MIN_NO_POI_BASE = 0.01
# An uncatalogued place can explain any stay, and wide noise can explain any uncatalogued place, so an unregularized EM
# converges to one of these extremes. For a feed with departures, each step therefore shrinks the estimates of
# `no_poi_rate` and `no_poi_base` towards the default odds.
_NO_POI_SHRINKAGE = 0.5
_DEFAULT_NO_POI_ODDS = 0.15
# Check-ins are mostly at POIs. This factor in each step removes the uncatalogued places that the stays do not require.
_CHECK_IN_NO_POI_DECAY = 0.6
_GRID_CELL_KM = 0.5  # the side of the cells in which the area with stays is measured


def refit_observation_model(
    observation: ObservationModel,
    stays: SamplerInput,
    clusters: ClusterState,
    params: SweepParams,
    unlisted_share: float,
) -> ObservationModel:
    """Return `observation` after one step towards the maximum likelihood of `clusters`, sampled under `params`."""
    # 1. Fit the scatter of stays around the centres of their clusters.
    stay_indices = np.arange(0, len(stays.rows), len(stays.rows) // _MAX_STAYS + 1)
    cluster_indices = clusters.cluster_by_stay[stay_indices]
    labels = clusters.label[cluster_indices]
    has_small_poi = (labels >= 0) & (stays.pois.shapes.get_radius_m(labels) < _SMALL_POI_RADIUS_M)
    # A cluster of one stay is informative about the noise only at a small POI.
    stay_indices = stay_indices[has_small_poi | (clusters.size[cluster_indices] > 1)]
    rows = stays.rows[stay_indices]
    centres_m = clusters.centre_m[clusters.cluster_by_stay[stay_indices]]
    scatter_m = compute_offsets_m(centres_m, stays.xyz_m[stay_indices])
    trust = _fit_accuracy_trust(observation, params, rows["accuracy_dm"], np.hypot(*scatter_m.T))
    noise = observation.noise.refit(scatter_m / get_noise_scale(params.noise, rows)[:, None])

    # 2. Fit the offsets of clusters from their POIs.
    poi_clusters = np.flatnonzero((clusters.size > 0) & (clusters.label >= 0))
    noise = _fit_offsets(noise, stays, clusters, poi_clusters[:: len(poi_clusters) // _MAX_CLUSTERS + 1])

    # 3. Fit the frequency of uncatalogued places.
    rate, base = _fit_no_poi_odds(stays, clusters, params, unlisted_share)
    return replace(observation, noise=noise, accuracy_trust=trust, no_poi_rate=rate, no_poi_base=base)


def _fit_accuracy_trust(
    observation: ObservationModel, params: SweepParams, accuracy_dm: Ints, distance_m: Floats
) -> float:
    """Return the `accuracy_trust` that best explains each stay's `distance_m` from the centre of its cluster."""
    is_reported = accuracy_dm > 0
    distance_m = distance_m[is_reported]
    reported_scales = replace(observation, accuracy_trust=1.0).compute_noise_scales()[accuracy_dm[is_reported]]

    def compute_log_likelihood(trust: float) -> float:
        scales = reported_scales**trust
        return float(np.log(lookup_density(params.scatter, distance_m, 0, scales) / scales**2 + _DENSITY_FLOOR).sum())

    trust_grid = np.clip(observation.accuracy_trust + _TRUST_INCREMENTS, 0, 1).round(2)
    return float(max(trust_grid, key=compute_log_likelihood))


def _fit_offsets(noise: NoiseModel, stays: SamplerInput, clusters: ClusterState, cluster_indices: Ints) -> NoiseModel:
    """Return `noise` with `bias_m` and `place_share` fitted to the clusters at `cluster_indices`, all at POIs."""
    labels = clusters.label[cluster_indices]
    mean_m = clusters.mean_m[cluster_indices]
    shapes = stays.pois.shapes.select(labels)
    bias_grid_m = np.clip(noise.bias_m * _BIAS_FACTORS, *_BIAS_BOUNDS_M)
    typical_density, far_density = compute_offset_densities(
        compute_distances_m(shapes, np.arange(len(cluster_indices)), mean_m),
        shapes.compute_area_m2(),
        shapes.compute_perimeter_m(),
        bias_grid_m[:, None] ** 2,
        clusters.precision[cluster_indices],
        noise.far_share,
    )
    bias_m = float(bias_grid_m[np.log(typical_density + far_density + _DENSITY_FLOOR).sum(axis=1).argmax()])

    # The covariance between the offsets of two clusters at one POI is the part of the variance that is due to the POI.
    is_small = shapes.get_radius_m() < _SMALL_POI_RADIUS_M
    offsets_m = compute_offsets_m(shapes.get_xyz_m()[is_small], mean_m[is_small])
    offsets_m = np.clip(offsets_m, -_SMALL_POI_RADIUS_M, _SMALL_POI_RADIUS_M)
    _, poi_index, cluster_counts = np.unique(labels[is_small], return_inverse=True, return_counts=True)
    cross_products = (
        sum(np.bincount(poi_index, axis_m) ** 2 - np.bincount(poi_index, axis_m**2) for axis_m in offsets_m.T) / 2
    )
    # The prior is a share of 0.5, with the weight of 10 clusters.
    covariance = (np.sum(cross_products / cluster_counts) + 5 * bias_m**2) / (np.sum(cluster_counts - 1) + 10)
    return replace(noise, bias_m=bias_m, place_share=float(np.clip(covariance / bias_m**2, *_PLACE_SHARE_BOUNDS)))


def _fit_no_poi_odds(
    stays: SamplerInput, clusters: ClusterState, params: SweepParams, unlisted_share: float
) -> tuple[float, float]:
    """Return `no_poi_rate` and `no_poi_base`.

    The clusters at no POI are split between the two terms by responsibility. The rate's part is divided by the number
    of POI visitors, and the base's by the area that has any stays, so that empty parks and forests in it lower it.
    """
    # Represent each cluster by one of its stays, and skip those without candidates.
    member_by_cluster = np.full(len(clusters.size), NO_INDEX)
    member_by_cluster[clusters.cluster_by_stay] = np.arange(len(stays.rows))
    members = member_by_cluster[member_by_cluster != NO_INDEX]
    members = members[np.diff(stays.candidate_offsets)[members] > 0]
    if not len(members):
        return _NO_POI_RATE_BOUNDS[0], _MIN_NO_POI_BASE
    no_poi_members = members[clusters.label[clusters.cluster_by_stay[members]] < 0]

    popularity = params.base_popularity + clusters.visitor_counts
    nearby_popularity = _sum_nearby_popularity(stays, no_poi_members, popularity)
    rate_density = params.noise.no_poi_rate * nearby_popularity / (np.pi * stays.search_radius_m**2)
    rate_count = np.sum(rate_density / (rate_density + params.noise.no_poi_base))
    counts = np.array([rate_count, len(no_poi_members) - rate_count])

    visitor_count = clusters.visitor_counts.sum() + 1
    unlabelled_share = np.mean(stays.labels[members] == UNLABELLED)
    if params.noise.uses_dwell:
        shrinkage = _NO_POI_SHRINKAGE * unlabelled_share
        default_count = _DEFAULT_NO_POI_ODDS * unlisted_share * visitor_count
        counts = (counts + shrinkage) ** (1 - shrinkage) * default_count**shrinkage
    else:
        counts *= 1 - (1 - _CHECK_IN_NO_POI_DECAY) * unlabelled_share
    rate = counts[0] / visitor_count
    base = counts[1] / _measure_area_km2(stays.rows[members]) / popularity.mean()
    return float(np.clip(rate, *_NO_POI_RATE_BOUNDS)), float(max(base, _MIN_NO_POI_BASE))


def _sum_nearby_popularity(stays: SamplerInput, stay_indices: Ints, popularity: Floats) -> Floats:
    """Return, for each of `stay_indices`, the `popularity` within its search radius. Each must have a candidate."""
    candidate_counts = np.diff(stays.candidate_offsets)[stay_indices]
    starts = candidate_counts.cumsum() - candidate_counts
    shifts = np.repeat(stays.candidate_offsets[stay_indices] - starts, candidate_counts)
    pois = stays.candidate_pois[np.arange(candidate_counts.sum()) + shifts]
    shares = compute_venue_share_in_search(stays.pois.shapes.select(pois).compute_area_m2(), stays.search_radius_m)
    sums: Floats = np.add.reduceat(popularity[pois] * shares, starts)
    return sums


def _measure_area_km2(rows: Structs) -> float:
    """Return the total area of the grid cells that contain any of `rows`."""
    lat, lon = get_lat_lon(rows)
    cells_per_degree = np.array(METRES_PER_DEGREE / 1000 / _GRID_CELL_KM)
    cells = np.floor([lat, lon * np.cos(np.radians(lat.round()))] * cells_per_degree)
    return len(np.unique(cells[0] * 1e6 + cells[1])) * _GRID_CELL_KM**2
