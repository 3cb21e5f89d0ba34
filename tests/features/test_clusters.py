import numpy as np
import pytest

from poiformer.features.slots import FIRST_CANDIDATE_SLOT
from poiformer.schema.keys import hash_id
from tests.factories import (
    compute_features_by_name,
    make_featurizer,
    make_observation_model,
    make_shop_catalogue,
    make_stay_at,
    make_window,
)

CATALOGUE = make_shop_catalogue(shop=(0, 0))


def make_nightly_stays(positions_m, **fields):
    """Return one stay for each of `positions_m`, arriving at 22:00 on consecutive days."""
    return [make_stay_at(*position_m, hours=24 * day + 10, **fields) for day, position_m in enumerate(positions_m)]


def test_mean_shift_matches_numpy_reference():
    positions_m = np.random.default_rng(0).normal((14, -5), 7, (25, 2))
    stay, pairs = compute_features_by_name(CATALOGUE, make_nightly_stays(positions_m))

    radius_m = make_observation_model().build_noise_params().typical_radius_m
    centre_m = positions_m[-1]
    for _ in range(4):
        membership = (1 + ((positions_m[:-1] - centre_m) ** 2).sum(axis=1) / (2 * radius_m**2)) ** -3
        centre_m = np.average(positions_m, axis=0, weights=[*membership, 1])
    assert np.exp(stay["log_cluster_size"]) == pytest.approx(1 + membership.sum(), rel=2e-3)
    cluster_distance_m = (np.exp(pairs["log_cluster_distance"]["shop"]) - 0.1) * radius_m
    assert cluster_distance_m == pytest.approx(np.hypot(*centre_m), abs=0.03)


def test_nearby_stays_at_another_spot_are_not_cluster_members():
    stay, _ = compute_features_by_name(CATALOGUE, make_nightly_stays([(0, 40)] * 9 + [(0, 0)] * 5))
    assert np.expm1(stay["log_nearby_stays"]) == pytest.approx(13)
    assert np.exp(stay["log_cluster_size"]) == pytest.approx(5, abs=0.1)


def test_cluster_nights_count_overnight_stays_including_target():
    stay, _ = compute_features_by_name(CATALOGUE, make_nightly_stays([(0, 0)] * 3, dwell_h=9))
    assert np.expm1(stay["log_cluster_nights"]) == pytest.approx(3)


def test_many_stays_offset_from_only_poi_raise_no_poi_probability():
    def compute_no_poi_probability(stay_count):
        _, pairs = compute_features_by_name(CATALOGUE, make_nightly_stays([(22, 0)] * stay_count))
        return np.exp(pairs["cluster_fit"][None])

    assert compute_no_poi_probability(1) < 0.1
    assert compute_no_poi_probability(40) > 0.4


def test_stays_adjacent_in_time_and_position_form_one_run():
    stays = [
        make_stay_at(0, 0, -3, 0.5),  # too early
        make_stay_at(0, 0, 0, 0.95),
        make_stay_at(3, 0, 1, 0.95),
        make_stay_at(0, 3, 2, 0.95),
        make_stay_at(200, 0, 3, 1),  # too distant
    ]
    stay, _ = compute_features_by_name(CATALOGUE, stays, target=2)
    assert np.exp(stay["log_run_stays"]) == pytest.approx(3)


def test_fragmented_night_has_same_cluster_time_as_whole_night():
    featurizer = make_featurizer(CATALOGUE, use_time_prior=True)

    def compute_cluster_time(earlier_stays):
        batch = featurizer.build_batch(make_window(featurizer, [*earlier_stays, make_stay_at(0, 0, 48, 0.5)]))
        return batch.pairs[:, featurizer.features.pair.index("cluster_time")].tolist()

    expected = compute_cluster_time([make_stay_at(0, 0, 9, 10)])
    fragments = [make_stay_at(0, 0, 9 + hour, 0.95) for hour in range(10)]
    assert compute_cluster_time(fragments) == pytest.approx(expected, abs=1e-4)
    assert compute_cluster_time(fragments[::2]) != pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("dwell_h", "expected_prior"), [(8, 0.41), (1, 0.05)])
def test_nights_shift_the_prior_from_a_popular_neighbour_towards_area(dwell_h, expected_prior):
    catalogue = make_shop_catalogue(unvisited=(-12, 0, 10), popular=(12, 0, 10))
    featurizer = make_featurizer(catalogue)
    featurizer.priors.popularity[catalogue.find_keys(np.array([hash_id("popular")]))] *= 19
    outcomes = featurizer.measure(make_window(featurizer, make_nightly_stays([(0, 0)] * 100, dwell_h=dwell_h))).outcomes
    assert sorted(outcomes["prior"][FIRST_CANDIDATE_SLOT:]) == pytest.approx(
        [expected_prior, 1 - expected_prior], abs=0.01
    )
