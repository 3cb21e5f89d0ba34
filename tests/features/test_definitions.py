"""Individual features, each on a case whose expected value has a closed form."""

import numpy as np
import pytest

from tests.factories import (
    compute_features_by_name,
    make_featurizer,
    make_observation_model,
    make_shop_catalogue,
    make_stay_at,
    make_window,
)

TYPICAL_RADIUS_M = make_observation_model().build_noise_params().typical_radius_m


def test_distance_is_measured_to_venue_edge_and_scaled_by_stay_noise():
    catalogue = make_shop_catalogue(kiosk=(12, 0), hall=(0, 50, 30), park=(5, 5, 100))
    _, pairs = compute_features_by_name(catalogue, [make_stay_at(0, 0, accuracy_m=24.0)])  # a noise scale of 2
    assert [pairs["distance_m"][name] for name in ("kiosk", "hall", "park")] == pytest.approx([12, 20, 0], abs=0.02)
    assert pairs["log_distance"]["kiosk"] == pytest.approx(np.log(0.1 + 6 / TYPICAL_RADIUS_M), abs=0.01)
    assert pairs["log_distance"][None] == 0
    assert pairs["log_extent"]["kiosk"] == 0
    assert pairs["log_extent"]["hall"] > 0


def test_time_features_use_local_time():
    tuesday_23_30 = make_stay_at(0, 0, 24 + 11.5, dwell_h=8)
    stay, _ = compute_features_by_name(make_shop_catalogue(shop=(0, 0)), [tuesday_23_30])
    assert (stay["weekday"], stay["hour"], stay["overnight"]) == (1, 23.5, 1)
    assert stay["log_dwell"] == pytest.approx(np.log(8.02))


def test_gap_starts_at_previous_arrival_and_pause_at_previous_departure():
    stays = [make_stay_at(0, 0, 0, 1.5), make_stay_at(0, 0, 2)]
    stay, _ = compute_features_by_name(make_shop_catalogue(shop=(0, 0)), stays)
    assert (stay["log_gap_before"], stay["log_pause_before"]) == pytest.approx(np.log([2.01, 0.53]))
    assert (stay["log_gap_after"], stay["log_pause_after"]) == (6, 0)


def test_distant_stays_count_for_candidate_of_same_category():
    catalogue = make_shop_catalogue(near=(0, 0), far=(900, 0))
    stays = [make_stay_at(900, 0, 0), make_stay_at(900, 0, 1), make_stay_at(0, 0, 2)]
    _, pairs = compute_features_by_name(catalogue, stays)
    assert pairs["own_category"]["near"] == pytest.approx(np.log(3))


@pytest.mark.parametrize("label", [{"confirmed_poi_id": "west"}, {"confirmed_no_poi": True}])
def test_features_do_not_depend_on_target_label(label):
    featurizer = make_featurizer(make_shop_catalogue(west=(-8, 0), east=(8, 0)))

    def build_batch(target):
        stays = [make_stay_at(1, 0, 0), target, make_stay_at(2, 0, 2)]
        return featurizer.build_batch(make_window(featurizer, stays, 1))

    expected = build_batch(make_stay_at(0, 0, 1))
    assert len(expected.pairs) == 4
    np.testing.assert_equal(build_batch(make_stay_at(0, 0, 1, **label))._asdict(), expected._asdict())
