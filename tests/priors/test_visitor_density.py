"""The stored positions of each POI's visitors, and the density that scoring derives from them."""

import numpy as np
import pytest

from poiformer.geo.coordinates import to_xyz_m
from poiformer.priors.visitor_density import BANDWIDTHS_M, NO_MATCH, VisitorDensity, VisitorKernel, match_visitors
from poiformer.priors.visitor_positions import MAX_POINTS_PER_POI, VisitorPositions
from poiformer.schema.row_layout import encode_rows, get_lat_lon
from tests.factories import make_observation_model, make_shop_catalogue, make_stay_at

CATALOGUE = make_shop_catalogue(shop=(0, 0))
NOISE = make_observation_model().noise


def make_rows(offsets_m):
    return encode_rows([make_stay_at(east_m, north_m) for east_m, north_m in offsets_m])


def make_positions(offsets_m, user_index=None):
    """Return the positions of stays at the shop, by default each of a different user."""
    user_index = np.arange(len(offsets_m)) if user_index is None else np.array(user_index)
    return VisitorPositions.from_stays(CATALOGUE, make_rows(offsets_m), user_index, np.zeros(len(offsets_m), int))


def list_points(positions):
    return list(zip(positions.lat_e7.tolist(), positions.lon_e7.tolist(), positions.weight.tolist(), strict=True))


def test_density_equals_kernel_sum_over_points_in_several_patches():
    rng = np.random.default_rng(0)
    positions = make_positions(rng.normal((64, 64), 8, (200, 2)))  # around the corner of four patches
    kernel = VisitorKernel((0.1, 0.2, 0.3, 0.4), prior_visitors=0.5)
    density = VisitorDensity.build(CATALOGUE, positions, kernel, NOISE)
    assert len(density.patches.poi) == 4
    rows = make_rows(rng.normal((64, 64), 8, (50, 2)))
    matches = match_visitors(density, rows, np.ones(len(rows)))

    squared_m2 = ((to_xyz_m(*get_lat_lon(rows))[:, None] - positions.get_xyz_m()) ** 2).sum(axis=2)
    kernels = [(1 + squared_m2 / h**2) ** -2 / (np.pi * h**2) for h in BANDWIDTHS_M]
    expected = np.tensordot(kernel.weights, kernels, 1) @ positions.weight / 200.5
    assert (matches.pois[:, 0] == 0).all()
    assert (matches.pois[:, 1:] == NO_MATCH).all()
    np.testing.assert_allclose(matches.density[:, 0], expected, rtol=1e-3)
    assert matches.catalogue_share == pytest.approx([0.5 / 200.5])


def test_three_visitors_outweigh_a_misplaced_poi_but_not_a_plausible_one():
    kernel = VisitorKernel(prior_visitors=1000)
    assert VisitorDensity.build(CATALOGUE, make_positions([(3, 0), (0, 4), (-2, 1)]), kernel, NOISE) is None
    misplaced = VisitorDensity.build(CATALOGUE, make_positions([(303, 0), (300, 4), (298, 1)]), kernel, NOISE)
    assert misplaced.catalogue_share[0] < 0.2


def test_points_are_stored_only_for_three_visitors():
    offsets_m = [(index, 0) for index in range(30)]
    assert len(make_positions(offsets_m, [0, 1] * 15).to_storable()) == 0
    assert len(make_positions(offsets_m, [0, 1, 2] * 10).to_storable()) == 30


def test_stored_points_are_bounded_and_keep_the_repeated_position():
    scattered_m = np.random.default_rng(0).uniform(-50, 50, (2000, 2)).tolist()
    stored = make_positions(scattered_m + [(70, 70)] * 100).to_storable()
    assert len(stored) == MAX_POINTS_PER_POI
    assert stored.weight.max() == 100


def test_refresh_keeps_the_limited_points_of_three_frequent_visitors():
    stored = make_positions(np.random.default_rng(0).uniform(-50, 50, (900, 2)), [0, 1, 2] * 300).to_storable()
    assert len(stored.replace_contribution(make_positions([]), make_positions([]))) == MAX_POINTS_PER_POI


def test_refresh_removes_an_erased_visitor_even_if_its_input_has_no_other():
    offsets_m = [(0, 0), (5, 0), (10, 0), (15, 0)]
    refreshed = make_positions(offsets_m).replace_contribution(make_positions(offsets_m[3:]), make_positions([]))
    assert list_points(refreshed) == list_points(make_positions(offsets_m[:3]))
    assert len(refreshed.replace_contribution(make_positions(offsets_m[2:3]), make_positions([]))) == 0


@pytest.mark.parametrize("stored_offsets_m", [[], [(0, 0), (5, 0), (20, 0)]])
def test_refresh_that_reaches_three_visitors_stores_each_of_them_once(stored_offsets_m):
    old_offsets_m = [(0, 0), (5, 0)]
    new_offsets_m = [*old_offsets_m, (10, 0)]
    stored = make_positions(stored_offsets_m)
    assert list_points(stored.replace_contribution(make_positions([]), make_positions([(10, 0)]))) == list_points(
        stored
    )
    refreshed = stored.replace_contribution(make_positions(old_offsets_m), make_positions(new_offsets_m))
    assert list_points(refreshed) == list_points(make_positions(list({*stored_offsets_m, *new_offsets_m})))
