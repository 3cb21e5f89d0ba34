"""The pooling of nearby stays into spots, and which stays count as nearby."""

import numpy as np
import pytest

from poiformer.features.params import FeatureParams
from poiformer.features.spots import SpotField
from poiformer.features.timeline import MAX_LOADED_LOOKAHEAD
from poiformer.features.windows import Windows
from poiformer.schema.row_layout import MAX_LOOKAHEAD_STAYS, encode_rows
from tests.factories import make_featurizer, make_shop_catalogue, make_stay_at, make_window

SPOT_COUNT = FeatureParams().spot_count
FEATURIZER = make_featurizer(make_shop_catalogue(**{f"p{index}": (3 * index, 0) for index in range(16)}))
TARGET = make_stay_at(0, 0, 9999)


def measure_spots(stays, *fields, target=-1, **options):
    """Return the sorted (spots, fields) of the spots of `stays[target]`, without the padding."""
    spots = FEATURIZER.measure(make_window(FEATURIZER, stays, target, **options)).spots[:, 0]
    return np.array(sorted(spots[list(fields)].T[spots[SpotField.STAY_COUNT] > 0].tolist()))


def make_daily_stays(positions_m):
    return [make_stay_at(*position_m, hours=24 * day) for day, position_m in enumerate(positions_m)]


def test_few_stays_each_get_a_spot_and_distant_stays_get_none():
    stays = make_daily_stays([(5, 0), (-20, 3), (900, 0), (6, 1)])
    spots = measure_spots([*stays, TARGET], SpotField.EAST_M, SpotField.NORTH_M, SpotField.STAY_COUNT)
    np.testing.assert_allclose(spots, [(-20, 3, 1), (5, 0, 1), (6, 1, 1)], atol=0.05)


def test_pooling_preserves_count_mean_and_variance_of_many_stays():
    positions_m = np.random.default_rng(0).normal((5, -3), 8, (200, 2))
    fields = (SpotField.STAY_COUNT, SpotField.EAST_M, SpotField.NORTH_M, SpotField.SPREAD_M)
    counts, east_m, north_m, spread_m = measure_spots([*make_daily_stays(positions_m), TARGET], *fields).T
    assert len(counts) == SPOT_COUNT
    assert counts.sum() == 200
    assert [counts @ east_m, counts @ north_m] == pytest.approx(positions_m.sum(axis=0), abs=3)
    assert counts @ (east_m**2 + north_m**2 + spread_m**2) == pytest.approx((positions_m**2).sum(), rel=0.01)
    assert np.average(spread_m, weights=counts) < 8  # under that of all stays, which is 11 m


def test_stays_are_pooled_by_confirmed_poi_regardless_of_position():
    stays = [
        make_stay_at(10, 0, 0, confirmed_poi_id="p1"),
        make_stay_at(-20, 0, 24, confirmed_poi_id="p1"),
        make_stay_at(10, 0, 48, confirmed_poi_id="p2"),
        make_stay_at(10, 0, 72, confirmed_no_poi=True),
        make_stay_at(10, 0, 96),
    ]
    spots = measure_spots([*stays, TARGET], SpotField.IS_CONFIRMED, SpotField.STAY_COUNT)
    assert spots.tolist() == [[0, 1], [1, 1], [1, 1], [1, 2]]


def test_nearest_confirmed_pois_get_the_spots_if_there_are_too_many():
    stays = [make_stay_at(2 * index, 0, index, confirmed_poi_id=f"p{index}") for index in range(16)]
    spots = measure_spots([*stays, TARGET], SpotField.EAST_M, SpotField.STAY_COUNT)
    np.testing.assert_allclose(spots, [(2 * index, 1) for index in range(SPOT_COUNT)], atol=0.05)


@pytest.mark.parametrize(("nearby_count", "expected_count"), [(3, 3), (400, MAX_LOADED_LOOKAHEAD)])
def test_full_lookahead_finds_nearby_stays_after_thousands_of_distant_ones(nearby_count, expected_count):
    stays = make_daily_stays([(0, 0), *[(900, 0)] * 3000, *[(7, 0)] * nearby_count])
    fields = (SpotField.EAST_M, SpotField.STAY_COUNT)
    assert not len(measure_spots(stays, *fields, target=0))
    spots = measure_spots(stays, *fields, target=0, lookahead_count=MAX_LOOKAHEAD_STAYS)
    np.testing.assert_allclose(spots, [(7, expected_count)], atol=0.05)


def test_features_with_full_lookahead_do_not_depend_on_the_other_targets_of_the_batch():
    rng = np.random.default_rng(0)
    positions_m = rng.normal(0, 8, (1500, 2)) + 900 * rng.choice(3, (1500, 1), p=(0.6, 0.3, 0.1))
    rows = encode_rows(make_daily_stays(positions_m))
    FEATURIZER.assign_initial_pois(rows)
    windows = Windows.from_user_rows(rows, np.zeros(len(rows), int), MAX_LOOKAHEAD_STAYS)
    expected = FEATURIZER.build_batch(windows)
    order = rng.permutation(len(rows))
    shuffled = FEATURIZER.build_batch(windows.select(order))
    assert expected.spots[:, :, 0].sum(axis=1).max() > 400
    np.testing.assert_array_equal(shuffled.spots, expected.spots[order])
    np.testing.assert_array_equal(shuffled.stays, expected.stays[order])
