import polars as pl
import pytest

from poiformer.simulation.city import simulate_pois, simulate_stays


@pytest.fixture(scope="module")
def pois():
    return simulate_pois(200, seed=3)


@pytest.fixture(scope="module")
def stays(pois):
    return simulate_stays(pois, user_count=10, day_count=4, seed=3)


def test_stays_are_determined_by_the_seed(pois, stays):
    assert stays.equals(simulate_stays(simulate_pois(200, seed=3), user_count=10, day_count=4, seed=3))
    assert not stays.equals(simulate_stays(pois, user_count=10, day_count=4, seed=4))


def test_stays_of_a_user_do_not_overlap(stays):
    is_after_previous = stays.select((pl.col("arrival") > pl.col("departure").shift()).over("user_id")).to_series()
    assert is_after_previous.sum() == stays.height - 10 > 0


def test_each_night_gives_a_stay_at_no_poi(stays):
    assert stays["confirmed_no_poi"].sum() >= 10 * 4


def test_pois_have_up_to_two_categories(pois):
    assert set(pois["categories"].list.len()) == {1, 2}
