"""The effect of an OpenStreetMap extract's buildings and streets on features."""

import numpy as np
import pytest

from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadOptions
from tests.factories import compute_features_by_name, make_stay_at, write_osm_extract

SHOP_ID = "node/1"


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    """A shop in a building, a house to its east, open land to its north, and a street along the south."""
    path = write_osm_extract(
        tmp_path_factory.mktemp("map"),
        ([(-2, 3)], {"shop": "books"}),
        ([(-60, 0), (0, 0), (0, 16), (-60, 16), (-60, 0)], {"building": "retail"}),
        ([(4, 0), (30, 0), (30, 30), (4, 30), (4, 0)], {"building": "house"}),
        ([(-300, -14), (300, -14)], {"highway": "residential"}),
    )
    return read_catalogue(path, ReadOptions())


def test_point_poi_extends_twelve_metres_within_its_building(catalogue):
    def compute_distance_m(east_m, north_m):
        _, pair_features = compute_features_by_name(catalogue, [make_stay_at(east_m, north_m)])
        return pair_features["distance_m"][SHOP_ID]

    assert len(catalogue) == 1
    assert compute_distance_m(-10, 10) == pytest.approx(0, abs=0.3)
    assert compute_distance_m(6, 3) == pytest.approx(6, abs=0.3)
    assert compute_distance_m(-24, 3) == pytest.approx(10, abs=0.3)


def test_cover_features_reflect_the_land_cover_at_the_stay(catalogue):
    in_house, _ = compute_features_by_name(catalogue, [make_stay_at(17, 15)])
    on_street, _ = compute_features_by_name(catalogue, [make_stay_at(60, -14)])
    assert in_house["house_cover"] > 0.5
    assert in_house["street_cover"] < 0.2
    assert on_street["street_cover"] > 0.5
    assert on_street["house_cover"] < 0.1


def test_no_poi_odds_rise_for_long_stay_in_house_and_short_stay_on_street(catalogue):
    def compute_odds(position, dwell_h):
        _, pair_features = compute_features_by_name(catalogue, [make_stay_at(*position, dwell_h=dwell_h)])
        return np.exp(pair_features["base"][None] - pair_features["base"][SHOP_ID])

    # Each position is about 14 m from the shop.
    house = (14, 8)
    street = (-10, -14)
    open_land = (-6, 28)
    assert compute_odds(house, 2) > 1.5 * max(compute_odds(street, 2), compute_odds(open_land, 2))
    assert compute_odds(street, 0.03) > max(compute_odds(house, 0.03), compute_odds(open_land, 0.03))
    assert compute_odds(street, 0.03) > 2 * compute_odds(street, 2)
