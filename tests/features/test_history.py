from copy import replace

import numpy as np
import pytest

from poiformer.features.definitions.retired import RETIRED_PAIR_FEATURES
from poiformer.features.feature_set import FeatureSet
from poiformer.features.history import HISTORY_DTYPE, run_em
from poiformer.features.slots import MAX_SPOTS
from poiformer.geo.shapes import Extent
from poiformer.priors.observation import compute_likelihood
from tests import factories
from tests.factories import make_box, make_catalogue, make_observation_model, make_shop_catalogue, make_stay_at

SHOPS = {"west": (-8, 0), "east": (8, 0), "hall": (0, 30, 12)}
CATALOGUE = make_shop_catalogue(**SHOPS)


def compute_features_by_name(catalogue, stays):
    """Include the retired features, which sum the links over the spots."""
    defaults = FeatureSet.create_default()
    features = replace(defaults, pair=(*defaults.pair, *RETIRED_PAIR_FEATURES))
    return factories.compute_features_by_name(catalogue, stays, features=features)


def make_daily_stays(positions_m):
    return [make_stay_at(*position_m, hours=24 * day) for day, position_m in enumerate(positions_m)]


def run_reference_em(likelihood, background, prior, round_count=3):
    """Return each candidate's expected stay count and weight, computed with NumPy."""
    weight = prior
    for round_index in range(round_count + 1):
        responsibilities = weight * likelihood / (background + likelihood @ weight)[:, None]
        count = responsibilities.sum(axis=0)
        if round_index < round_count:
            weight = prior + count**2 / (count + 1)
    return count, weight


@pytest.mark.parametrize("spot_count", [0, 1, MAX_SPOTS])
def test_em_over_spots_matches_numpy_reference_over_their_stays(spot_count):
    rng = np.random.default_rng(spot_count)
    history = np.zeros(1, HISTORY_DTYPE).view(np.recarray)[0]
    history.prior[:20] = rng.dirichlet(np.ones(20))
    history.likelihood[:] = rng.random(history.likelihood.shape) ** 8
    history.background[:] = 0.01
    stay_counts = rng.integers(1, 20, spot_count)
    run_em(stay_counts, 3, 32, history)
    likelihood_by_stay = history.likelihood[:spot_count].repeat(stay_counts, axis=0).astype(float)
    count, weight = run_reference_em(likelihood_by_stay, 0.01, history.prior)
    np.testing.assert_allclose(history.stay_count, count, rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(history.weight, weight, rtol=1e-4)


def test_counts_and_base_scores_from_positions_match_numpy_reference():
    observation = make_observation_model()
    noise = observation.build_noise_params()
    positions_m = np.random.default_rng(0).normal((3, 6), 8, (12, 2))
    _, pairs = compute_features_by_name(CATALOGUE, [*make_daily_stays(positions_m), make_stay_at(0, 6, 999)])

    def get_feature(name):
        return np.array([pairs[name][poi_id] for poi_id in SHOPS])

    centres_m = np.array([shop[:2] for shop in SHOPS.values()])
    radii_m = np.array([0, 0, 12])
    distance_m = np.maximum(np.linalg.norm(positions_m[:, None] - centres_m, axis=2) - radii_m, 0)
    extent = Extent(np.pi * radii_m**2, 2 * np.pi * radii_m, np.array([0, 0, 3]))
    prior = np.exp(get_feature("log_prior")) * (1 + 0.1 * len(positions_m))
    background = noise.no_poi_rate / (np.pi * observation.noise.compute_search_radius_m() ** 2)
    count, weight = run_reference_em(compute_likelihood(noise, distance_m, extent, 1.0), background, prior)
    np.testing.assert_allclose(np.expm1(get_feature("own_count")), count, rtol=0.02)

    # The base score blends in the cluster fit by the offset's share of the noise. Undo that to get the history's part.
    offset_share = 2**2 / (2**2 + (noise.scatter_radius_m / 1.51) ** 2)
    history_score = (get_feature("base") - offset_share * get_feature("cluster_fit")) / (1 - offset_share)
    gain = history_score - get_feature("context_free")
    expected_gain = np.log(weight / prior)
    np.testing.assert_allclose(gain - gain[0], expected_gain - expected_gain[0], atol=0.02)


def test_stay_between_two_shops_is_attributed_to_previously_visited_one():
    _, pairs = compute_features_by_name(CATALOGUE, [*make_daily_stays([(11, 0)] * 6), make_stay_at(0, 0, 999)])
    assert pairs["context_free"]["east"] == pytest.approx(pairs["context_free"]["west"], abs=0.02)
    assert np.exp(pairs["base"]["east"]) > 0.8


def test_confirmed_stay_counts_for_its_poi_regardless_of_position():
    stays = [make_stay_at(8, 0, confirmed_poi_id="west"), make_stay_at(0, 0, 24)]
    _, pairs = compute_features_by_name(CATALOGUE, stays)
    assert np.expm1(pairs["own_count"]["west"]) == pytest.approx(1, abs=0.01)
    assert pairs["own_count"]["east"] == 0
    assert pairs["own_confirmed"]["west"] == pytest.approx(np.log(2))


def test_similarities_weight_earlier_stay_by_hour_day_type_and_dwell():
    saturday_10_30 = make_stay_at(-8, 0, hours=-48 - 1.5, dwell_h=2, confirmed_poi_id="west")
    _, pairs = compute_features_by_name(CATALOGUE, [saturday_10_30, make_stay_at(0, 0, dwell_h=1)])
    expected = {"own_same_hour": 0.5, "own_same_day_type": 0, "own_same_dwell": 0.25, "own_previous": 1}
    assert {name: np.expm1(pairs[name]["west"]) for name in expected} == pytest.approx(expected, abs=0.01)


def test_initial_count_includes_stays_inside_outline_and_penalizes_closed_poi():
    catalogue = make_catalogue(
        hall=make_box(-30, 10, 30, 20), kiosk=(0, 0), bar={"at": (0, 0), "opening_hours": "20:00-23:00"}
    )
    earlier_stays = make_daily_stays([(-28, 15), (28, 15), (28, 18), (0, -9)])
    _, pairs = compute_features_by_name(catalogue, [*earlier_stays, make_stay_at(0, 5, 999)])
    counts = {poi_id: np.expm1(log_count) for poi_id, log_count in pairs["own_first_count"].items()}
    assert counts["hall"] == pytest.approx(3, abs=0.15)
    assert counts["bar"] / counts["kiosk"] == pytest.approx(np.exp(-3), rel=0.03)


def test_retired_kernel_and_evidence_features_match_their_definitions():
    noise = make_observation_model().build_noise_params()
    _, pairs = compute_features_by_name(CATALOGUE, [*make_daily_stays([(-14, 0), (-8, 3)]), make_stay_at(0, 0, 999)])
    squared_radii = (np.array([6, 3]) / noise.typical_radius_m) ** 2
    assert np.expm1(pairs["own_narrow"]["west"]) == pytest.approx((1 / (1 + 4 * squared_radii) ** 2).sum(), rel=0.02)
    assert np.expm1(pairs["own_wide"]["west"]) == pytest.approx((1 / (1 + squared_radii / 2) ** 2).sum(), rel=0.02)
    # Both likelihood ratios exceed their upper bound of 12.
    assert np.expm1(pairs["own_once"]["west"]) == pytest.approx(2 * np.log(13), rel=0.02)
    assert np.expm1(pairs["own_often"]["west"]) == pytest.approx(2 * np.log(97), rel=0.02)
