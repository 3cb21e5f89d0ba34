"""What a stored model reveals about the users that it was trained on."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import poiformer
from poiformer.model import persistence
from poiformer.priors.categories import FIRST_CATALOGUE_SET
from poiformer.priors.counts import HOUR_COLUMNS, VISITORS_COLUMN
from poiformer.priors.profiles import ProfileColumn

HOME_IDS = [f"home{index}" for index in range(5)]
POI_IDS = [*HOME_IDS, "vacant", "office"]
POIS = pl.DataFrame(
    {
        "poi_id": POI_IDS,
        "lat": 48 + 0.1 * np.arange(7),
        "lon": 2.0,
        "categories": [*[["residence"]] * 6, ["office"]],
    }
)


def make_commuter_stays(days):
    """Return the stays of five users, each at their own home every night and at the shared office every day."""
    rows = []
    for user_id, home_id in enumerate(HOME_IDS):
        for day in days:
            for poi_id, hour in (("office", 8), (home_id, 21)):
                arrival = datetime(2024, 1, 1, hour, tzinfo=UTC) + timedelta(days=day)
                position = {"lat": 48 + 0.1 * POI_IDS.index(poi_id) + 1e-5 * (day % 5), "lon": 2.0}
                times = {"arrival": arrival, "departure": arrival + timedelta(hours=9)}
                rows.append({"user_id": user_id, "confirmed_poi_id": poi_id} | position | times)
    return pl.DataFrame(rows)


def get_time_profiles(artifact):
    """Return the dwell, hour and weekday columns of each POI's profile."""
    return artifact.profiles[artifact.priors.profile_row][:, ProfileColumn.DWELL_MEAN :]


@pytest.mark.parametrize(("has_labels", "refresh_count"), [(True, 0), (False, 0), (True, 3)])
def test_poi_with_one_visitor_stores_no_hours_weekdays_or_dwell(tmp_path, has_labels, refresh_count):
    stays = make_commuter_stays(range(20))
    poiformer.train(POIS, stays if has_labels else stays.drop("confirmed_poi_id"), tmp_path, effort=0.01)
    for week in range(refresh_count):
        poiformer.refresh(tmp_path, stays=make_commuter_stays(range(20 + 7 * week, 27 + 7 * week)), out=tmp_path)

    artifact = persistence.load_model(tmp_path)
    *homes, vacant, office = artifact.catalogue.find_ids(POI_IDS)
    sums = np.zeros((len(POI_IDS), artifact.counts.by_poi.shape[1]))
    sums[artifact.counts.pois] = artifact.counts.by_poi
    assert sums[homes, VISITORS_COLUMN].any()
    assert not np.delete(sums[homes], VISITORS_COLUMN, axis=1).any()
    assert set(artifact.positions.poi) == ({office} if has_labels else set())
    assert sums[office, HOUR_COLUMNS].argmax() == 9
    profiles = get_time_profiles(artifact)
    np.testing.assert_allclose(profiles[homes], profiles[[vacant] * 5], atol=1e-5)
    assert np.ptp(artifact.log_kde[homes], axis=1).max() < 0.01


def test_category_with_one_visitor_equals_unvisited_category(tmp_path):
    pois = POIS.with_columns(categories=pl.concat_list("poi_id"))
    poiformer.train(pois, make_commuter_stays(range(20)), tmp_path, effort=0.01)
    artifact = persistence.load_model(tmp_path)
    *homes, vacant, _ = artifact.catalogue.find_ids(POI_IDS)
    time_ratios = artifact.priors.time_ratio[FIRST_CATALOGUE_SET + artifact.catalogue.arrays.detail["category_set"]]
    np.testing.assert_allclose(time_ratios[homes], time_ratios[[vacant] * 5])
    profiles = get_time_profiles(artifact)
    np.testing.assert_allclose(profiles[homes], profiles[[vacant] * 5], atol=1e-5)
