"""Stochastic EM, which learns the noise, POI popularity and the time prior from stays with or without labels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.catalogue.classes import load_poi_classes
from poiformer.features.nearest import find_nearest_pois
from poiformer.features.params import FeatureParams
from poiformer.geo.coordinates import to_xyz_m
from poiformer.geo.distance import compute_distances_m
from poiformer.geo.spatial_index import CellIndex
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.priors.categories import FIRST_CATALOGUE_SET, Categories, get_category_sets, get_label_category_sets
from poiformer.priors.default_priors import (
    NO_POI_PURPOSES,
    compute_workplace_weight,
    estimate_relative_visitors,
    estimate_unlisted_share,
)
from poiformer.priors.land_cover import compute_cover_shares, compute_land_cover_ratio
from poiformer.priors.noise import NoiseModel
from poiformer.priors.observation import ObservationModel, get_noise_scale
from poiformer.priors.pois import compute_time_ratios_by_set, estimate_popularity
from poiformer.priors.time_prior import TIME_BIN_COUNT, count_time_bins, get_time_bin
from poiformer.priors.visitor_density import NO_MATCH, VisitorDensity, VisitorMatches, match_visitors
from poiformer.schema.row_layout import get_lat_lon
from poiformer.training.observation_fit import DEFAULT_ACCURACY_TRUST, refit_observation_model
from poiformer.training.sampler import (
    SIZE_TYPE_COUNT,
    WORKPLACE_TYPE,
    ClusterState,
    SamplerInput,
    SweepParams,
    run_sweep,
)
from poiformer.utils.arrays import Floats, Ints, Structs
from poiformer.utils.progress import ProgressCallback

DRAW_COUNT = 10  # label samples for each stay, one from each of the last sweeps
_MAX_CANDIDATES = 64  # for each stay
_MAX_TRAJECTORY_LENGTH = 1024  # a longer one is split, since a sweep compares each of its stays with each cluster
_SEARCH_BATCH_SIZE = 100_000  # stays
_SEARCH_INTERVAL_SWEEPS = 12
_MAX_LOG_RADIUS_CHANGE = 0.2  # of the search radius; a larger change repeats the candidate search
_MIN_SEARCH_RADIUS_M = 100.0  # in a smaller radius, a uniform position is too similar to one in a given building
_TIME_PRIOR_WARMUP_SWEEPS = 4  # the time prior is not refitted before, or early errors would reinforce themselves
# In the time prior that a sweep uses, a cluster of n stays has this weight × √n. At weight n, one employee assigned to
# the wrong shop would give its category working hours, and that category would then attract other employees.
_CLUSTER_TIME_WEIGHT = 0.1
_CLUSTER_TYPE_PSEUDOCOUNT = 100
_CONCENTRATION_BOUNDS = (0.02, 50)

_INITIAL_SAMPLE_SIZE = 5000  # stays
_INITIAL_SEARCH_RADIUS_M = 300
_INITIAL_BIAS_M = 10.0  # deliberately large: a cluster that seems too far from its POI would be assigned to no POI
# Feeds with departures have many stays far from any POI, whose distances are not noise.
_MAX_INITIAL_SIGMA_WITH_DWELL_M = 12.0
_MAX_INITIAL_SIGMA_M = 100.0


@dataclass(frozen=True)
class EmResult:
    observation: ObservationModel
    draws: Ints  # (DRAW_COUNT, stays) labels
    cluster_by_stay: Ints  # (stays,) in the last draw
    centre_m: Floats  # (stays, 3) the centre of that cluster


def init_observation_model(catalogue: Catalogue, stays: LabelledStays) -> ObservationModel:
    """Return the EM's starting point, estimated from the distance between each stay and its nearest POI."""
    sample_rows = stays.rows[:: len(stays.rows) // _INITIAL_SAMPLE_SIZE + 1]
    index = CellIndex.build(catalogue.shapes, _INITIAL_SEARCH_RADIUS_M)
    _, nearest_m = find_nearest_pois(catalogue, index, sample_rows, _INITIAL_SEARCH_RADIUS_M, 1)
    nearest_m = nearest_m[(nearest_m > 0) & np.isfinite(nearest_m)]
    uses_dwell = bool(np.mean(stays.rows["departure_ms"] > 0) > 0.05)
    max_sigma_m = _MAX_INITIAL_SIGMA_WITH_DWELL_M if uses_dwell else _MAX_INITIAL_SIGMA_M
    sigma_m = float(np.clip(np.median(nearest_m), 3, max_sigma_m)) if len(nearest_m) else 20.0
    reported_dm = stays.rows["accuracy_dm"][stays.rows["accuracy_dm"] > 0]
    return ObservationModel(
        noise=NoiseModel.from_sigma(sigma_m, bias_m=_INITIAL_BIAS_M if uses_dwell else None),
        reference_accuracy_m=float(np.median(reported_dm)) / 10 if len(reported_dm) else None,
        no_poi_rate=0.2 * estimate_unlisted_share(catalogue) if uses_dwell else 0.03,
        uses_dwell=uses_dwell,
        accuracy_trust=DEFAULT_ACCURACY_TRUST,
        no_poi_base=0.01,
    )


@dataclass(frozen=True)
class StochasticEm:
    catalogue: Catalogue
    categories: Categories
    rng: np.random.Generator
    visitor_density: VisitorDensity | None = None  # of the labelled stays

    def fit(
        self, stays: LabelledStays, observation: ObservationModel, sweep_count: int, advance: ProgressCallback
    ) -> EmResult:
        """Starting from `observation`, alternate a Gibbs sweep (E step) with a refit of the parameters (M step)."""
        clusters = ClusterState.create_empty(len(stays.rows), len(self.catalogue))
        zero_counts = np.zeros((len(self.categories), TIME_BIN_COUNT), np.float32)
        time_ratio = compute_time_ratios_by_set(self.categories, zero_counts)
        sampler_input = self.build_sampler_input(stays, observation)
        unlisted_share = estimate_unlisted_share(self.catalogue)
        concentration = 1.0
        draws = []
        for sweep_index in range(sweep_count):
            if sweep_index % _SEARCH_INTERVAL_SWEEPS == 0:
                radius_ratio = _compute_search_radius_m(observation) / sampler_input.search_radius_m
                if abs(np.log(radius_ratio)) > _MAX_LOG_RADIUS_CHANGE:
                    sampler_input = self.build_sampler_input(stays, observation)
            params = self.build_sweep_params(observation, clusters, time_ratio, concentration)
            new_cluster_ratio = run_sweep(sampler_input, params, clusters, int(self.rng.integers(2**31)))

            concentration = float(np.clip(concentration * new_cluster_ratio, *_CONCENTRATION_BOUNDS))
            labels = clusters.label[clusters.cluster_by_stay]
            if sweep_index >= _TIME_PRIOR_WARMUP_SWEEPS:
                time_ratio = self._fit_time_ratio(clusters, labels, sampler_input.time_bin)
            observation = refit_observation_model(observation, sampler_input, clusters, params, unlisted_share)
            if sweep_index >= sweep_count - DRAW_COUNT:
                draws.append(labels.astype(np.int32))
            advance(1)
        centre_m = clusters.centre_m[clusters.cluster_by_stay]
        return EmResult(observation, np.stack(draws), clusters.cluster_by_stay, centre_m)

    def build_sampler_input(self, stays: LabelledStays, observation: ObservationModel) -> SamplerInput:
        """Search for the candidates of `stays`, within a radius that follows from the noise of `observation`."""
        rows = stays.rows
        radius_m = _compute_search_radius_m(observation)
        index = CellIndex.build(self.catalogue.shapes, radius_m)
        candidate_pois = []
        candidate_distance_m = []
        candidate_visitor_density = []
        noise = observation.build_noise_params()
        candidate_counts = [np.zeros(1, np.int64)]
        for start in range(0, len(rows), _SEARCH_BATCH_SIZE):
            batch_rows = rows[start : start + _SEARCH_BATCH_SIZE]
            labels = stays.labels[start : start + _SEARCH_BATCH_SIZE]
            pois, distance_m = find_nearest_pois(self.catalogue, index, batch_rows, radius_m, _MAX_CANDIDATES)
            # A confirmed POI that the search missed replaces the last candidate.
            is_missed = (labels >= 0) & (pois != labels[:, None]).all(axis=1)
            missed_xyz_m = to_xyz_m(*get_lat_lon(batch_rows[is_missed]))
            pois[is_missed, -1] = labels[is_missed]
            distance_m[is_missed, -1] = compute_distances_m(self.catalogue.shapes, labels[is_missed], missed_xyz_m)
            visitors = match_visitors(self.visitor_density, batch_rows, get_noise_scale(noise, batch_rows))
            pois, distance_m, visitor_density = self._add_visited_pois(batch_rows, pois, distance_m, visitors)
            candidate_visitor_density.append(visitor_density[pois >= 0])
            candidate_pois.append(pois[pois >= 0])
            candidate_distance_m.append(distance_m[pois >= 0])
            candidate_counts.append((pois >= 0).sum(axis=1))

        land_cover = self.catalogue.land_cover
        cover_shares = compute_cover_shares(land_cover, noise, rows)
        return SamplerInput(
            user_offsets=np.union1d(stays.compute_user_offsets(), np.arange(0, len(rows), _MAX_TRAJECTORY_LENGTH)),
            rows=rows,
            xyz_m=to_xyz_m(*get_lat_lon(rows)),
            land_cover_ratio=compute_land_cover_ratio(land_cover, cover_shares, noise, rows),
            time_bin=get_time_bin(rows, observation.uses_dwell),
            labels=stays.labels,
            candidate_offsets=np.concatenate(candidate_counts).cumsum(),
            candidate_pois=np.concatenate(candidate_pois),
            candidate_distance_m=np.concatenate(candidate_distance_m),
            candidate_visitor_density=np.concatenate(candidate_visitor_density),
            search_radius_m=radius_m,
            pois=self.catalogue.arrays,
            category_set=get_category_sets(self.catalogue),
            catalogue_share=(
                self.visitor_density.catalogue_share
                if self.visitor_density
                else np.ones(len(self.catalogue), np.float32)
            ),
        )

    def _add_visited_pois(
        self, rows: Structs, pois: Ints, distance_m: Floats, visitors: VisitorMatches
    ) -> tuple[Ints, Floats, Floats]:
        """Append the POIs of `visitors` to the candidates `pois` (stays, k), which are padded with -1.

        Return the candidates, their distances and their visitor densities. A duplicate in `pois` becomes padding.
        """
        for visited_pois in visitors.pois.T:
            pois = np.where(pois == visited_pois[:, None], -1, pois)
        stay_indices, ranks = np.nonzero(visitors.pois != NO_MATCH)
        xyz_m = to_xyz_m(*get_lat_lon(rows))[stay_indices]
        visited_distance_m = np.zeros_like(visitors.density)
        visited_distance_m[stay_indices, ranks] = compute_distances_m(
            self.catalogue.shapes, visitors.pois[stay_indices, ranks], xyz_m
        )
        return (
            np.hstack([pois, visitors.pois]),
            np.hstack([distance_m, visited_distance_m]),
            np.hstack([np.zeros_like(distance_m), visitors.density]),
        )

    def build_sweep_params(
        self, observation: ObservationModel, clusters: ClusterState, time_ratio: Floats, concentration: float
    ) -> SweepParams:
        noise = observation.noise
        visitor_counts = clusters.visitor_counts
        popularity = estimate_popularity(self.catalogue, self.categories, visitor_counts, self._expected_visitors)
        # Passing `noise` gives the densities as fitted. Inference uses widened ones.
        noise_params = observation.build_noise_params(float(popularity.mean()), noise)
        scatter_density = noise.remove_offset().build_density_table(observation.compute_table_range_m())
        return SweepParams(
            noise=noise_params,
            scatter=noise_params._replace(density=scatter_density),
            scatter_weights=np.array(noise.weights),
            far_share=noise.far_share,
            closed_penalty_nats=FeatureParams().closed_penalty_nats,
            base_popularity=np.maximum(popularity - visitor_counts, 1e-3),
            expected_visitors=self._expected_visitors.astype(np.float32),
            time_ratio=time_ratio,
            concentration=concentration,
            cluster_type_ratio=self._fit_cluster_type_ratio(clusters),
        )

    def _fit_time_ratio(self, clusters: ClusterState, labels: Ints, time_bin: Ints) -> Floats:
        """Return (category sets, TIME_BIN_COUNT) ratios from each stay's sampled label and its time bin."""
        weights = _CLUSTER_TIME_WEIGHT / np.sqrt(clusters.size[clusters.cluster_by_stay])
        category_sets = get_label_category_sets(self.catalogue, labels)
        counts_by_set = count_time_bins(category_sets, time_bin, self.categories.set_count, weights)
        return compute_time_ratios_by_set(self.categories, self.categories.sum_by_category(counts_by_set))

    def _fit_cluster_type_ratio(self, clusters: ClusterState) -> Floats:
        """Return Pr(cluster type | category set) / Pr(cluster type), of shape (category sets, WORKPLACE_TYPE + 1).

        For example, large clusters are common at homes and gyms, and rare at tourist sights.
        """
        is_counted = (clusters.size > 0) & (clusters.cluster_type != WORKPLACE_TYPE)
        category_sets = get_label_category_sets(self.catalogue, clusters.label[is_counted])
        counts = np.zeros((self.categories.set_count, SIZE_TYPE_COUNT))
        np.add.at(counts, (category_sets, clusters.cluster_type[is_counted]), 1)
        marginal = (counts.sum(axis=0) + 1) / (counts.sum() + SIZE_TYPE_COUNT)
        smoothed = self.categories.sum_by_category(counts) + _CLUSTER_TYPE_PSEUDOCOUNT * marginal
        size_ratios = self.categories.average_by_set(smoothed / smoothed.sum(axis=1, keepdims=True) / marginal)
        return np.ascontiguousarray(np.column_stack([size_ratios, self._workplace_ratio]), size_ratios.dtype)

    @cached_property
    def _expected_visitors(self) -> Floats:
        return estimate_relative_visitors(self.catalogue)

    @cached_property
    def _workplace_ratio(self) -> Floats:
        """(category sets,) from the POI classes: every business has staff, and offices have the most.

        It is not learned, because workplaces assigned to no POI would attract more of them in every sweep.
        """
        by_class = {
            name: compute_workplace_weight(poi_class.purposes) for name, poi_class in load_poi_classes().items()
        }
        ratios = np.full(self.categories.set_count, compute_workplace_weight(NO_POI_PURPOSES))
        ratios[FIRST_CATALOGUE_SET:] = self.catalogue.classes.replace_strict(by_class).to_numpy()
        return ratios


def _compute_search_radius_m(observation: ObservationModel) -> float:
    """Return a smaller radius than inference uses, which must allow for more noise than the training stays have."""
    return max(observation.noise.compute_search_radius_m() / 1.5, _MIN_SEARCH_RADIUS_M * observation.uses_dwell)
