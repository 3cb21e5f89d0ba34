"""Data augmentation: copies of the training stays in which every stay has a label.

An unlabelled stay gets a label sampled by the EM, and resampled noise around that place, so that the network learns
from realistic data and not from the EM's errors. Augmentations also vary what can vary at inference: the noise level,
reported accuracy, departures, fragmented stays, confirmations and the lookahead.
"""

from dataclasses import dataclass, replace

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.features.params import FeatureParams
from poiformer.geo.coordinates import compute_offsets_m, to_lat_lon, to_xyz_m, translate_points
from poiformer.geo.distance import sample_points_in_shapes
from poiformer.inference.labelled_stays import NO_POI_LABEL, UNLABELLED, LabelledStays
from poiformer.priors.local_time import get_dwell_ms, is_overnight
from poiformer.priors.observation import get_noise_scale
from poiformer.schema.row_layout import LOOKAHEAD_STAYS, LOOKBACK_STAYS, get_lat_lon, set_positions
from poiformer.training.em import EmResult
from poiformer.utils.arrays import Bools, Floats, Ints, Structs
from poiformer.utils.time_units import HOUR_MS

# The shares of users to whom each change applies.
_RESAMPLED_NOISE_USER_SHARE = 0.6  # for labelled stays, which the network would otherwise memorize
_SCALED_NOISE_USER_SHARE = 0.2
_ADDED_ACCURACY_USER_SHARE = 0.08
_DROPPED_ACCURACY_USER_SHARE = 0.05
_DROPPED_DEPARTURE_USER_SHARE = 0.08
_CONFIRMING_USER_SHARE = 0.12  # these confirm every stay, and as many others confirm a random share

_DROPPED_DEPARTURE_STAY_SHARE = 0.05
_MIN_NO_POI_SHARE = 0.01
_FRAGMENTATION_PROBABILITY_PER_HOUR = 0.004
_NEXT_FRAGMENT_PROBABILITY = 0.85
# By the number of later stays in a window.
_LOOKAHEAD_PROBABILITIES = {0: 0.28, 1: 0.04, 2: 0.04, 3: 0.04, LOOKAHEAD_STAYS: 0.48, LOOKBACK_STAYS: 0.12}


@dataclass(frozen=True)
class Augmentation:
    stays: LabelledStays
    is_confirmed_in_lookback: Bools  # whether later stays see this stay's label as a confirmation
    is_confirmed_in_lookahead: Bools  # whether earlier stays do too
    lookahead_counts: Ints  # the number of later stays in each stay's window


def resample_cluster_offsets(
    catalogue: Catalogue, stays: LabelledStays, em_result: EmResult, rng: np.random.Generator
) -> EmResult:
    """Return `em_result` with each unlabelled cluster moved to a new random centre around its sampled POI.

    If a POI's offset shifts all its stays onto a neighbour, the EM assigns them to the neighbour. The network sees
    such offsets only if they are resampled.
    """
    labels = em_result.draws[-1]
    noise = em_result.observation.noise
    clusters = em_result.cluster_by_stay
    is_moved = (labels >= 0) & ~np.isin(clusters, clusters[stays.labels != UNLABELLED])
    _, first_stays, cluster_index = np.unique(clusters[is_moved], return_index=True, return_inverse=True)
    pois = labels[is_moved][first_stays]
    points_m = sample_points_in_shapes(catalogue.shapes, pois, rng)
    offsets_m = noise.sample_offsets(pois, rng) / noise.get_axis_scales()
    centre_m = em_result.centre_m.copy()
    centre_m[is_moved] = translate_points(points_m, offsets_m)[cluster_index]
    return replace(em_result, centre_m=centre_m)


def augment_stays(
    stays: LabelledStays,
    em_result: EmResult,
    rng: np.random.Generator,
    *,
    perturb: bool,
    is_synthetic: bool,
    unlisted_share: float,
    is_position_fixed: Bools,
) -> Augmentation:
    """Return a copy of `stays` under the last label draw of `em_result`.

    Without `perturb`, labelled stays are unchanged. Synthetic stays keep their scatter, which is varied already.
    `unlisted_share` is the catalogue's `estimate_unlisted_share`. A stay for which `is_position_fixed` holds keeps its
    position, because other users' exact positions explain it, and any added noise would hide that from the network.
    """
    stay_count = len(stays.rows)
    user_index = stays.user_index
    rows = stays.rows.copy()
    noise = em_result.observation.noise
    noise_params = em_result.observation.build_noise_params()

    def sample_by_user() -> Floats:
        """Return (stays,) uniform numbers in [0, 1), equal for all stays of a user."""
        return np.take(rng.random(int(user_index.max()) + 1), user_index)

    # 1. Turn some runs of stays into fragments of one stay.
    should_fragment = perturb and noise_params.uses_dwell and not is_synthetic
    source = _simulate_fragmentation(rows, user_index, rng) if should_fragment else np.arange(stay_count)
    is_position_fixed = is_position_fixed & (source == np.arange(stay_count))
    labels = em_result.draws[-1][source]
    clusters = em_result.cluster_by_stay[source]
    centre_m = em_result.centre_m[source]

    # 2. Keep, rotate or resample each stay's scatter around its cluster's centre.
    scatter_m = compute_offsets_m(em_result.centre_m, to_xyz_m(*get_lat_lon(rows))) * noise.get_axis_scales()
    if perturb:
        scatter_m = np.hypot(*scatter_m.T)[:, None] * _sample_directions(stay_count, rng)
    resampled_m = noise.sample_scatter(stay_count, rng) * get_noise_scale(noise_params, rows)[:, None]
    is_user_resampled = (perturb and not is_synthetic) & (sample_by_user() < _RESAMPLED_NOISE_USER_SHARE)
    scatter_m = np.where(((stays.labels == UNLABELLED) | is_user_resampled)[:, None], resampled_m, scatter_m)

    if perturb:
        # 3. Vary the noise level and the optional fields. One draw selects both groups, so they are disjoint.
        user_draw = sample_by_user()
        scatter_m *= np.where(user_draw < _SCALED_NOISE_USER_SHARE, 2 ** (2.4 * sample_by_user() - 1.2), 1)[:, None]
        gains_accuracy = (user_draw > 1 - _ADDED_ACCURACY_USER_SHARE) & (rows["accuracy_dm"] == 0)
        accuracy_scale = 2 ** rng.uniform(-1.5, 1.5, stay_count)
        scatter_m[gains_accuracy] *= accuracy_scale[gains_accuracy, None] ** em_result.observation.accuracy_trust
        rows["accuracy_dm"][gains_accuracy] = (noise_params.reference_accuracy_dm * accuracy_scale)[gains_accuracy]
        rows["accuracy_dm"][sample_by_user() < _DROPPED_ACCURACY_USER_SHARE] = 0
        loses_departure = sample_by_user() < _DROPPED_DEPARTURE_USER_SHARE * (not is_synthetic)
        loses_departure |= rng.random(stay_count) < _DROPPED_DEPARTURE_STAY_SHARE
        rows["departure_ms"][loses_departure] = 0

        # 4. The labels may all be POIs. Move some clusters away from theirs, so that the network learns no_poi too.
        missing_no_poi_share = _MIN_NO_POI_SHARE * unlisted_share - np.mean(labels < 0)
        is_displaced = (rng.random(stay_count) < missing_no_poi_share)[clusters]
        distance_m = noise.compute_search_radius_m() * np.sqrt(rng.random((stay_count, 1)))
        scatter_m[is_displaced] += (distance_m * _sample_directions(stay_count, rng))[clusters[is_displaced]]
        labels[is_displaced] = NO_POI_LABEL
        is_position_fixed &= ~is_displaced
    set_positions(rows, *to_lat_lon(translate_points(centre_m, scatter_m / noise.get_axis_scales())))
    for field in ("lat_e7", "lon_e7"):
        rows[field][is_position_fixed] = stays.rows[field][is_position_fixed]

    # 5. Choose the context that each stay sees.
    confirmation_draw = sample_by_user() if perturb else np.ones(stay_count)
    is_confirmed = (confirmation_draw < 2 * _CONFIRMING_USER_SHARE) & (rng.random(stay_count) < sample_by_user())
    is_confirmed |= confirmation_draw < _CONFIRMING_USER_SHARE
    lookahead_counts = rng.choice(list(_LOOKAHEAD_PROBABILITIES), stay_count, p=list(_LOOKAHEAD_PROBABILITIES.values()))
    return Augmentation(
        stays=LabelledStays(rows, user_index, labels),
        is_confirmed_in_lookback=is_confirmed,
        is_confirmed_in_lookahead=is_confirmed & (sample_by_user() < 0.5),
        lookahead_counts=lookahead_counts,
    )


def _simulate_fragmentation(rows: Structs, user_index: Ints, rng: np.random.Generator) -> Ints:
    """Make a few runs of `rows` look like one long stay that a detector has split, by closing their gaps in place.

    Return, for each stay, the index of the stay whose label and cluster it takes: the first of its run.
    """
    source = np.arange(len(rows))
    is_night = is_overnight(rows, True)
    probability = _FRAGMENTATION_PROBABILITY_PER_HOUR * np.clip(get_dwell_ms(rows) / HOUR_MS, 0, 12)
    run_ends = np.flatnonzero(rng.random(len(rows)) < probability)  # the last stay of each run that still grows
    while len(run_ends := run_ends[run_ends + 1 < len(rows)]):
        run_ends = run_ends[user_index[run_ends + 1] == user_index[run_ends]]
        run_ends = run_ends[is_night[source[run_ends]] | ~is_night[run_ends + 1]]  # a daytime run ends before night
        source[run_ends + 1] = source[run_ends]
        gap_ms = rng.integers(FeatureParams().run_pause_ms, size=len(run_ends))
        departure_ms = rows["arrival_ms"][run_ends + 1] - gap_ms
        rows["departure_ms"][run_ends] = np.maximum(departure_ms, rows["arrival_ms"][run_ends])
        run_ends = run_ends[rng.random(len(run_ends)) < _NEXT_FRAGMENT_PROBABILITY] + 1
    return source


def _sample_directions(count: int, rng: np.random.Generator) -> Floats:
    """Return (`count`, 2) unit vectors at uniform angles."""
    angle = rng.uniform(0, 2 * np.pi, count)
    return np.column_stack([np.cos(angle), np.sin(angle)])
