"""A user is one visitor of a POI, however the stays are divided among training and refreshes."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import poiformer
from poiformer.priors.counts import HOUR_COLUMNS, VISITORS_COLUMN

CAFES = pl.DataFrame({"poi_id": ["left", "right"], "lat": 41.0, "lon": [-75.0, -75.0002], "categories": [["cafe"]] * 2})


@pytest.fixture(scope="module")
def catalogue(city):
    return pl.concat([city.pois, CAFES], how="diagonal")


@pytest.fixture(scope="module")
def base_model(model, catalogue):
    return poiformer.refresh(model, pois=catalogue)


def make_stays(day, poi_id=None, user_count=20):
    arrival = datetime(2024, 5, 6, 16, tzinfo=UTC) + timedelta(days=day)
    columns = {"user_id": range(user_count), "lat": 41.0, "lon": -75.00005, "arrival": arrival}
    return pl.DataFrame(columns).with_columns(confirmed_poi_id=pl.lit(poi_id, pl.String))


def get_poi_sums(model, poi_id):
    artifact = model._artifact
    return artifact.counts.by_poi[artifact.counts.pois == artifact.catalogue.find_ids([poi_id])[0]].sum(axis=0)


def count_visitors(model):
    return [get_poi_sums(model, poi_id)[VISITORS_COLUMN] for poi_id in CAFES["poi_id"]]


def test_returning_visitors_add_visits_but_no_visitors(base_model, tmp_path):
    poiformer.refresh(base_model, stays=make_stays(0, "left"), out=tmp_path)
    poiformer.refresh(tmp_path, stays=make_stays(1, "left"), out=tmp_path)
    refreshed = poiformer.refresh(tmp_path, stays=make_stays(2, "left", user_count=25))
    assert count_visitors(refreshed) == pytest.approx([25, 0])
    assert get_poi_sums(refreshed, "left")[HOUR_COLUMNS].sum() == pytest.approx(65)


def test_visitors_from_training_are_not_counted_again(city, model):
    next_month = city.train.with_columns(pl.col("arrival", "departure").dt.offset_by("28d"))
    refreshed = poiformer.refresh(model, stays=next_month)
    assert refreshed.changes[0].startswith(f"{next_month.height:,} stays added")
    expected = model._artifact.counts.by_poi[:, VISITORS_COLUMN]
    assert refreshed._artifact.counts.by_poi[:, VISITORS_COLUMN] == pytest.approx(expected)


def test_unlabelled_return_visits_never_exceed_user_count(base_model):
    refreshed = poiformer.refresh(base_model, stays=make_stays(0))
    first_counts = count_visitors(refreshed)
    for day in range(1, 6):
        refreshed = poiformer.refresh(refreshed, stays=make_stays(day))
    for first_count, count in zip(first_counts, count_visitors(refreshed), strict=True):
        assert 0 < first_count - 1e-3 <= count <= 20 + 1e-3


def test_visitor_is_removed_when_last_stay_at_poi_is_relabelled(base_model):
    refreshed = poiformer.refresh(base_model, stays=pl.concat([make_stays(0, "left"), make_stays(1, "left")]))
    refreshed = poiformer.refresh(refreshed, stays=make_stays(0, "right"))
    assert count_visitors(refreshed) == pytest.approx([20, 20])
    refreshed = poiformer.refresh(refreshed, stays=make_stays(1, "right"))
    assert count_visitors(refreshed) == pytest.approx([0, 20], abs=1e-3)
    refreshed = poiformer.refresh(refreshed, stays=make_stays(2, "left"))
    assert count_visitors(refreshed) == pytest.approx([20, 20])


def test_removed_and_restored_poi_counts_visitors_from_zero(city, catalogue, base_model):
    refreshed = poiformer.refresh(base_model, stays=make_stays(0, "left"))
    refreshed = poiformer.refresh(refreshed, pois=city.pois)
    refreshed = poiformer.refresh(refreshed, pois=catalogue, stays=make_stays(1, "left"))
    assert count_visitors(refreshed) == pytest.approx([20, 0])
