import numpy as np
import pytest

from poiformer.features.feature_set import FeatureSet
from poiformer.features.slots import FIRST_CANDIDATE_SLOT, NO_POI_SLOT
from tests.factories import make_box, make_catalogue, make_featurizer, make_shop_catalogue, make_stay_at, make_window


def measure_last_stay(stays, **params):
    """Return the Measurements of the last of `stays`, in a catalogue with one shop at the origin."""
    featurizer = make_featurizer(make_shop_catalogue(shop=(0, 0)), FeatureSet.create_default(**params))
    return featurizer.measure(make_window(featurizer, stays))


def compute_no_poi_odds(stays, **params):
    """Return the context-free odds of no POI against the shop, for the last of `stays`."""
    scores = measure_last_stay(stays, **params).outcomes["context_free"]
    return np.exp(scores[NO_POI_SLOT] - scores[FIRST_CANDIDATE_SLOT])


@pytest.mark.parametrize(("dwell_s", "expected_factor"), [(90, 8), (0, 1)])
def test_nonzero_dwell_under_two_minutes_multiplies_no_poi_odds_by_eight(dwell_s, expected_factor):
    baseline_odds = compute_no_poi_odds([make_stay_at(9, 0, dwell_h=150 / 3600)])
    odds = compute_no_poi_odds([make_stay_at(9, 0, dwell_h=dwell_s / 3600)])
    assert odds / baseline_odds == pytest.approx(expected_factor, rel=1e-3)


@pytest.mark.parametrize(("earlier_dwell_h", "expected_factor"), [(None, 0.1), (1, 1)])
def test_check_in_odds_apply_only_to_user_without_departures(earlier_dwell_h, expected_factor):
    stays = [make_stay_at(900, 0, -5, earlier_dwell_h), make_stay_at(9, 0)]
    factor = compute_no_poi_odds(stays, check_in_odds=0.1) / compute_no_poi_odds(stays, check_in_odds=1.0)
    assert factor == pytest.approx(expected_factor, rel=1e-3)


@pytest.mark.parametrize(("distance_m", "is_noisier_than_typical"), [(4, False), (25, True)])
def test_noise_scale_is_user_noise_to_the_configured_power(distance_m, is_noisier_than_typical):
    stays = [make_stay_at(distance_m, 0, 24 * day) for day in range(9)]
    [adapted] = measure_last_stay(stays, user_noise_exponent=0.8).summaries
    [fixed] = measure_last_stay(stays, user_noise_exponent=0.0).summaries
    assert adapted["noise_scale"] == pytest.approx(adapted["user_noise"] ** 0.8, rel=1e-3)
    assert (adapted["noise_scale"] > 1) == is_noisier_than_typical
    assert fixed["noise_scale"] == 1


@pytest.mark.parametrize(
    ("east_m", "params", "expected_distance_m"),
    [(20, {}, 10), (40, {}, 40 - np.sqrt(100 / np.pi)), (40, {"disc_approximation_ratio": 0.0}, 30)],
    ids=["near", "distant", "disabled"],
)
def test_small_distant_outline_is_approximated_as_disc_of_equal_area(east_m, params, expected_distance_m):
    catalogue = make_catalogue(kiosk=make_box(-10, -2.5, 10, 2.5))
    featurizer = make_featurizer(catalogue, FeatureSet.create_default(**params))
    outcomes = featurizer.measure(make_window(featurizer, [make_stay_at(east_m, 0)])).outcomes
    assert outcomes["distance_m"][FIRST_CANDIDATE_SLOT] == pytest.approx(expected_distance_m, abs=0.1)
