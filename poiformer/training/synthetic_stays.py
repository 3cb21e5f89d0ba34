"""Synthetic stays at a catalogue's POIs, for training without real stays."""

import numpy as np
from scipy.spatial import KDTree

from poiformer.catalogue.catalogue import Catalogue
from poiformer.catalogue.classes import load_poi_classes
from poiformer.catalogue.land_cover import CoverType
from poiformer.geo.coordinates import to_lat_lon, translate_points
from poiformer.geo.distance import sample_points_in_shapes
from poiformer.inference.labelled_stays import NO_POI_LABEL, LabelledStays
from poiformer.priors.default_priors import (
    WAIT,
    estimate_relative_visitors,
    estimate_unlisted_share,
    find_possible_homes,
    load_time_use,
)
from poiformer.priors.noise import NoiseModel
from poiformer.priors.observation import ObservationModel
from poiformer.schema.pois import MAX_EPOCH_DAY
from poiformer.schema.row_layout import ROW_DTYPE, set_positions
from poiformer.training.em import EmResult
from poiformer.training.observation_fit import DEFAULT_ACCURACY_TRUST
from poiformer.training.synthetic_schedules import generate_schedules, sample_categorical
from poiformer.utils.arrays import Bools, Floats, Ints, Structs
from poiformer.utils.time_units import HOUR_MS

_DEFAULT_USER_COUNT = 6000
_USER_COUNT_BOUNDS = (600, 12_000)

# The concentration of a Chinese restaurant process: how readily a user chooses a new place for a purpose.
_CONCENTRATION_BY_PURPOSE = {
    "home": 0.01,
    "work": 0.15,
    "school": 0.2,
    "worship": 0.2,
    "gym": 0.4,
    "grocery": 1.5,
    "friend": 1.5,
    WAIT: 50,
}
_DEFAULT_CONCENTRATION = 3.0

# The share of a purpose's places that are missing from a catalogue of businesses, and their land cover.
_UNLISTED_SHARE_BY_PURPOSE = {"home": 1.0, "friend": 1.0, WAIT: 1.0, "work": 0.45, "other": 0.2, "outdoors": 0.1}
_DEFAULT_UNLISTED_SHARE = 0.03
_COVER_TYPES_BY_PURPOSE = {WAIT: [CoverType.STREET], "home": [CoverType.HOUSE], "friend": [CoverType.HOUSE]}
_DEFAULT_COVER_TYPES = [CoverType.HOUSE, CoverType.BUILDING]
# An uncatalogued place is displaced from a POI by one of these standard deviations. 0 is a flat above a shop.
_DISPLACEMENT_SIGMAS_M = (0, 40, 150, 400)
_DISPLACEMENT_PROBABILITIES = (0.15, 0.2, 0.3, 0.35)

# Shares of users.
_TRAVELLER_SHARE = 0.04  # their home is a place to stay the night
_CHECK_IN_USER_SHARE = 0.3
_HOME_FILTERED_USER_SHARE = 0.1  # some vendors remove stays at home,
_NO_POI_FILTERED_USER_SHARE = 0.04  # and some remove all stays at uncatalogued places
_FRAGMENTED_USER_SHARE = 0.2

# Shares of places that are chosen regardless of purpose.
_OFF_PURPOSE_SHARE = 0.15
_OFF_PURPOSE_CHECK_IN_SHARE = 0.85

_MAX_SPLITS_PER_HOUR = 1.2
_CLOSED_STAY_KEEP_PROBABILITY = 0.1  # for a stay at a POI that is closed


def generate_synthetic_stays(
    catalogue: Catalogue, rng: np.random.Generator, population_scale: float
) -> tuple[LabelledStays, EmResult]:
    """Return labelled stays, and their true clusters and noise in the form of an EM result.

    Most users have a phone that reports whole days. The others check in occasionally, and report no departures.
    `population_scale` multiplies the number of users.
    """
    user_count = int(np.clip(_DEFAULT_USER_COUNT * population_scale, *_USER_COUNT_BOUNDS))
    is_check_in_user = rng.random(user_count) < _CHECK_IN_USER_SHARE

    # 1. Sample purposes and times. Each user starts in a random week of a year in which all POIs have opened.
    day_counts = np.where(is_check_in_user, 4, 1) * (1 + rng.exponential(9, user_count)).astype(int)
    schedules = generate_schedules(day_counts, rng)
    user_index = schedules["user"].to_numpy()
    purpose = schedules["purpose"].to_numpy()
    last_opened_day = int(np.clip(catalogue.arrays.detail["opened_day"].max(), 20_000, 30_000))
    first_monday_h = 24 * (last_opened_day // 7 * 7 + 11)  # epoch day 11 is a Monday
    start_h = first_monday_h + 168 * rng.integers(52, size=user_count)[user_index]
    rows = np.zeros(len(user_index), ROW_DTYPE)
    rows["arrival_ms"] = (start_h + schedules["arrival_h"].to_numpy()) * HOUR_MS
    rows["departure_ms"] = (start_h + schedules["departure_h"].to_numpy()) * HOUR_MS

    # 2. Group the stays into clusters, and sample a place for each cluster.
    sampler = _PlaceSampler(catalogue, rng)
    concentration_factors = np.where(is_check_in_user, 10 ** rng.uniform(-0.5, 1.7, user_count), 1)
    clusters = _sample_clusters(user_index, purpose, concentration_factors, rng)
    is_short_trip = schedules["is_short_trip"].to_numpy()
    labels, xyz_m = sampler.sample_places(user_index, purpose, is_short_trip, clusters, rows, is_check_in_user)

    # 3. Drop and split stays as real feeds do.
    is_dropped = sampler.is_closed(labels, rows) & (rng.random(len(rows)) > _CLOSED_STAY_KEEP_PROBABILITY)
    is_dropped |= _sample_unreported_stays(user_index, purpose, labels, is_check_in_user, rng)
    rows["departure_ms"][is_check_in_user[user_index]] = 0
    splits_per_h = _MAX_SPLITS_PER_HOUR * rng.random(user_count) * (rng.random(user_count) < _FRAGMENTED_USER_SHARE)
    rows, source = _split_into_fragments(rows, splits_per_h[user_index], rng)
    user_index = user_index[source]
    labels = labels[source]
    clusters = clusters[source]
    is_retained = ~is_dropped[source]

    # 4. Add position noise.
    observation = ObservationModel(
        noise=NoiseModel.from_sigma(10.0, 1.2, bias_m=5.0),
        reference_accuracy_m=None,
        no_poi_rate=0.1 * sampler.unlisted_share,
        uses_dwell=True,
        accuracy_trust=DEFAULT_ACCURACY_TRUST,
        no_poi_base=40 * sampler.unlisted_share,
    )
    centre_m = _add_noise(rows, observation.noise, user_index, is_check_in_user, labels, clusters, xyz_m[source], rng)

    _, user_index = np.unique(user_index[is_retained], return_inverse=True)
    _, clusters = np.unique(clusters[is_retained], return_inverse=True)
    stays = LabelledStays(rows[is_retained], user_index, labels[is_retained])
    return stays, EmResult(observation, stays.labels[None], clusters, centre_m[is_retained])


def _sample_clusters(user_index: Ints, purpose: Ints, concentration_factors: Floats, rng: np.random.Generator) -> Ints:
    """Run a Chinese restaurant process for each user and purpose. `concentration_factors` has an entry per user.

    Return each stay's cluster, as the index of the first stay at the same place.
    """
    purposes = load_time_use().purposes
    stay_count = len(user_index)
    group = user_index * len(purposes) + purpose
    order = np.argsort(group, kind="stable")
    earlier_count = np.arange(stay_count) - np.searchsorted(group[order], group[order])  # within the group
    by_purpose = np.array([_CONCENTRATION_BY_PURPOSE.get(name, _DEFAULT_CONCENTRATION) for name in purposes])
    by_user = concentration_factors * rng.lognormal(0, 0.6, len(concentration_factors))
    concentration = by_purpose[purpose[order]] * by_user[user_index[order]]

    # A return visit points to a random earlier stay of its group. Following the pointers leads to the first stay.
    is_return = rng.random(stay_count) < earlier_count / (earlier_count + concentration)
    lag = is_return * np.ceil(rng.random(stay_count) * earlier_count).astype(int)
    clusters = np.empty_like(order)
    clusters[order] = order[np.arange(stay_count) - lag]
    while (clusters[clusters] != clusters).any():
        clusters = clusters[clusters]
    return clusters


def _sample_unreported_stays(
    user_index: Ints, purpose: Ints, labels: Ints, is_check_in_user: Bools, rng: np.random.Generator
) -> Bools:
    """Return a mask of the stays at which the user does not check in, or that a vendor filters out."""
    is_check_in = is_check_in_user[user_index]
    is_home = purpose == load_time_use().purposes.index("home")
    is_unreported: Bools = is_check_in & (rng.random(len(labels)) < np.where(labels < 0, 0.99, 0.3))
    vendor_draw = rng.random(len(is_check_in_user))[user_index]
    is_unreported |= is_check_in & is_home & (rng.random(len(labels)) < 0.7)
    is_unreported |= is_home & (vendor_draw < _HOME_FILTERED_USER_SHARE)
    is_unreported |= (labels < 0) & (vendor_draw < _NO_POI_FILTERED_USER_SHARE)
    return is_unreported


def _split_into_fragments(rows: Structs, splits_per_h: Floats, rng: np.random.Generator) -> tuple[Structs, Ints]:
    """Split stays as a detector does when the position drifts. Return the fragments, and their indices in `rows`."""
    dwell_ms = np.maximum(rows["departure_ms"] - rows["arrival_ms"], 0)
    fragment_counts = 1 + rng.poisson(splits_per_h * np.minimum(dwell_ms / HOUR_MS, 24))
    source = np.repeat(np.arange(len(rows)), fragment_counts)
    fragments = rows[source]
    length_ms = (dwell_ms // fragment_counts)[source]
    is_split = fragment_counts[source] > 1
    fragments["arrival_ms"] += (np.arange(len(source)) - np.searchsorted(source, source)) * length_ms
    gap_ms = np.minimum(rng.exponential(HOUR_MS / 30, len(source)), length_ms / 2).astype(np.int64)
    fragments["departure_ms"][is_split] = (fragments["arrival_ms"] + length_ms - gap_ms)[is_split]
    return fragments, source


class _PlaceSampler:
    """Samples the POIs and the uncatalogued places that synthetic users visit.

    A POI is sampled near an origin POI. Distances are measured along the catalogue's order, which preserves spatial
    locality, and their unit is one POI of typical weight.
    """

    def __init__(self, catalogue: Catalogue, rng: np.random.Generator) -> None:
        detail = catalogue.arrays.detail
        self._catalogue = catalogue
        self._rng = rng
        self._existence_weights = detail["confidence"] * np.where(detail["closed_day"] == MAX_EPOCH_DAY, 1, 1e-6) + 1e-9
        self._popularity = (
            estimate_relative_visitors(catalogue) * self._existence_weights * rng.lognormal(0, 1, len(catalogue))
        )
        self._is_possible_home = find_possible_homes(catalogue)
        self.unlisted_share = estimate_unlisted_share(catalogue)

    def sample_places(
        self,
        user_index: Ints,
        purpose: Ints,
        is_short_trip: Bools,
        clusters: Ints,
        rows: Structs,
        is_check_in_user: Bools,
    ) -> tuple[Ints, Floats]:
        """Return each stay's label and its true position, (stays, 3). Both are sampled once for each of `clusters`."""
        rng = self._rng
        purposes = load_time_use().purposes
        user_count = len(is_check_in_user)
        stay_count = len(user_index)
        user_origins = rng.integers(len(self._catalogue), size=user_count)
        user_ranges = 10 ** rng.uniform(0.5, 2.5, user_count)
        is_first = clusters == np.arange(stay_count)
        is_home = purpose == purposes.index("home")
        is_traveller = (rng.random(user_count) < _TRAVELLER_SHARE)[user_index]
        purpose = np.where(is_home & is_traveller, purposes.index("night"), purpose)
        labels = np.zeros(stay_count, np.int64)

        def assign_pois(mask: Bools, origins: Ints, ranges: Floats) -> None:
            for purpose_index, name in enumerate(purposes):
                indices = np.flatnonzero(mask & (purpose == purpose_index))
                labels[indices] = self._sample_for_purpose(name, origins[indices], ranges[indices], rows[indices])

        # 1. Sample a POI near the user's origin. For a short trip, resample it near the previous stay's POI.
        assign_pois(is_first, user_origins[user_index], np.where(is_home, 0.3, user_ranges[user_index]))
        assign_pois(is_first & is_short_trip & ~is_home, np.roll(labels[clusters], 1), np.full(stay_count, 0.5))

        # 2. Replace some POIs regardless of purpose. Categories can be wrong, users have individual habits, and
        #    nothing is known about where they check in.
        for share, weights in (
            (_OFF_PURPOSE_SHARE * ~is_home, self._popularity),
            (_OFF_PURPOSE_CHECK_IN_SHARE * is_check_in_user[user_index], self._existence_weights),
        ):
            indices = np.flatnonzero(is_first & (rng.random(stay_count) < share))
            labels[indices] = self._sample_nearby(weights, labels[indices], np.full(len(indices), 5.0))

        # 3. Sample a position in each POI, and replace some POIs with an uncatalogued place nearby.
        xyz_m = np.zeros((stay_count, 3))
        xyz_m[is_first] = sample_points_in_shapes(self._catalogue.shapes, labels[is_first], rng)
        for purpose_index, name in enumerate(purposes):
            purpose_share = _UNLISTED_SHARE_BY_PURPOSE.get(name, _DEFAULT_UNLISTED_SHARE)
            share = 1.0 if name == WAIT else purpose_share * self.unlisted_share
            indices = np.flatnonzero(is_first & (purpose == purpose_index) & (rng.random(stay_count) < share))
            labels[indices] = NO_POI_LABEL
            xyz_m[indices] = self._sample_uncatalogued_positions(name, xyz_m[indices])
        return labels[clusters], xyz_m[clusters]

    def is_closed(self, labels: Ints, rows: Structs) -> Bools:
        """Return whether the POI of each stay is closed at the stay's midpoint."""
        pois = self._catalogue.arrays
        midpoint_ms = (rows["arrival_ms"] + rows["departure_ms"]) // 2
        return pois.hours.is_closed_at(np.where(labels >= 0, pois.traits["schedule"][labels], -1), midpoint_ms)

    def _sample_for_purpose(self, purpose: str, origins: Ints, ranges: Floats, rows: Structs) -> Ints:
        """Sample POIs that serve `purpose`, by popularity. A closed POI is resampled up to four times."""
        catalogue = self._catalogue
        share_by_set = np.array([load_poi_classes()[name].purposes.get(purpose, 0) for name in catalogue.classes])
        purpose_shares = share_by_set[catalogue.arrays.detail["category_set"]]
        if purpose in ("home", "friend"):
            purpose_shares = purpose_shares * self._is_possible_home
        weights = self._popularity * purpose_shares if purpose_shares.any() else self._existence_weights
        pois = self._sample_nearby(weights, origins, ranges)
        for _ in range(4):
            is_closed = self.is_closed(pois, rows)
            pois[is_closed] = self._sample_nearby(weights, origins[is_closed], 2 * ranges[is_closed])
        return pois

    def _sample_nearby(self, weights: Floats, origins: Ints, ranges: Floats) -> Ints:
        """Sample a POI by `weights` for each of `origins`, at a Cauchy-distributed distance of scale `ranges`."""
        cumulative = weights.cumsum(dtype=float)
        total = cumulative[-1]
        typical_weight = total * (weights @ weights) / total**2  # the expected weight of a sampled POI
        positions = (cumulative[origins] + typical_weight * ranges * self._rng.standard_cauchy(len(origins))) % total
        pois: Ints = np.minimum(cumulative.searchsorted(positions, side="right"), len(weights) - 1)
        return pois

    def _sample_uncatalogued_positions(self, purpose: str, origins_m: Floats) -> Floats:
        """Return a position near each of `origins_m`: mostly in a building or on a street, if land cover is known."""
        rng = self._rng
        count = len(origins_m)
        sigma_m = rng.choice(_DISPLACEMENT_SIGMAS_M, (count, 1), p=_DISPLACEMENT_PROBABILITIES)
        xyz_m = translate_points(origins_m, (sigma_m + 8 * (purpose == WAIT)) * rng.normal(size=(count, 2)))
        land_cover = self._catalogue.land_cover
        if land_cover is None or not count:
            return xyz_m
        cover_types = _COVER_TYPES_BY_PURPOSE.get(purpose, _DEFAULT_COVER_TYPES)
        eligible = np.flatnonzero(np.isin(land_cover.cover_type, cover_types))
        if not len(eligible):
            return xyz_m

        # Choose among the eight nearest eligible shapes, by the square root of their area.
        _, nearest = KDTree(land_cover.shapes.get_xyz_m(eligible)).query(xyz_m, np.arange(min(len(eligible), 8)) + 1)
        neighbours = eligible[nearest]
        columns = sample_categorical(np.sqrt(land_cover.shapes.compute_area_m2()[neighbours]), rng)
        shape_indices = neighbours[np.arange(count), columns]
        is_snapped = rng.random(count) < (0.6 if purpose == WAIT else 0.92)  # users also wait in doorways and on paths
        xyz_m[is_snapped] = sample_points_in_shapes(land_cover.shapes, shape_indices[is_snapped], rng)
        return xyz_m


def _add_noise(
    rows: Structs,
    noise: NoiseModel,
    user_index: Ints,
    is_check_in_user: Bools,
    labels: Ints,
    clusters: Ints,
    true_xyz_m: Floats,
    rng: np.random.Generator,
) -> Floats:
    """Set the positions and accuracies of `rows`, with a different noise level for each user.

    Return the centre of each stay's cluster, which is `true_xyz_m` plus an offset from `noise`.
    """
    user_count = len(is_check_in_user)
    stay_count = len(rows)
    is_gaussian = is_check_in_user | (rng.random(user_count) < 0.2)  # with small offsets too, like a simulated feed
    offset_scale = np.where(is_gaussian, 0.3, 2 ** rng.normal(0, 0.5, user_count))
    place_ids = np.where(labels >= 0, labels, -1 - clusters)  # each uncatalogued cluster is a separate place
    offsets_m = noise.sample_offsets(place_ids, rng)[clusters] * offset_scale[user_index, None]
    centre_m = translate_points(true_xyz_m, offsets_m)

    sigma_m = 2 ** np.where(is_gaussian, rng.uniform(2.5, 5.7, user_count), rng.uniform(1.7, 3.8, user_count))
    stay_scale = 2 ** rng.normal(0, 0.6, stay_count)
    # This factor turns a Gaussian into Student's t with 2.5 degrees of freedom.
    tail_scale = np.where(is_gaussian[user_index], 1, rng.gamma(1.25, 1 / 1.25, stay_count) ** -0.5)
    scatter_m = (sigma_m[user_index] * stay_scale * tail_scale)[:, None] * rng.normal(size=(stay_count, 2))
    set_positions(rows, *to_lat_lon(translate_points(centre_m, scatter_m)))

    # A reported accuracy has a bias for each user, and follows `stay_scale` with an exponent for each user.
    has_accuracy = (rng.random(user_count) < 0.4)[user_index]
    user_accuracy_m = 2.5 * sigma_m * 2 ** rng.normal(0, 1, user_count)
    accuracy_dm = 10 * user_accuracy_m[user_index] * 2 ** rng.normal(0, 0.6, stay_count)
    accuracy_dm *= stay_scale ** rng.random(user_count)[user_index]
    rows["accuracy_dm"][has_accuracy] = accuracy_dm.clip(1, 0xFFFF)[has_accuracy]
    return centre_m
