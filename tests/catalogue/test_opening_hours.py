from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from poiformer.catalogue.opening_hours import OpeningHoursTable
from tests.factories import compute_features_by_name, make_catalogue, make_stay_at


def is_open_at(expression, *local_times):
    """Return for each of `local_times`, in ISO format, whether a POI with the hours `expression` is open."""
    expressions = pl.Series([expression] * len(local_times), dtype=pl.String)
    hours, schedule_indexes = OpeningHoursTable.from_strings(expressions)
    local_s = [datetime.fromisoformat(time).replace(tzinfo=UTC).timestamp() for time in local_times]
    return (~hours.is_closed_at(schedule_indexes, 1000 * np.array(local_s, np.int64))).tolist()


def test_weekday_hours_apply_with_quarter_hour_margin():
    expression = "Mo-Fr 09:00-18:00; PH off"
    monday_times = [f"2024-05-06 {time}" for time in ("08:40", "08:50", "12:00", "18:10", "18:20")]
    assert is_open_at(expression, *monday_times) == [False, True, True, True, False]
    assert is_open_at(expression, "2024-05-11 12:00") == [False]  # a Saturday


def test_sunday_hours_past_midnight_extend_into_monday():
    assert is_open_at("Su 22:00-03:00", "2024-05-06 02:00", "2024-05-07 02:00") == [True, False]


def test_seasonal_hours_apply_only_in_their_months():
    assert is_open_at("May-Sep 10:00-20:00", "2031-07-10 12:00", "2031-01-10 12:00") == [True, False]


@pytest.mark.parametrize("expression", [None, '"by appointment"', "24/7"])
def test_missing_or_unrestricted_hours_count_as_open(expression, caplog):
    assert is_open_at(expression, "2024-05-06 03:00") == [True]
    assert "Ignoring the opening_hours" not in caplog.text


@pytest.mark.parametrize("expression", ["ask the owner!", "Mo " * 1000], ids=["invalid syntax", "too long"])
def test_invalid_hours_count_as_open_with_warning(expression, caplog):
    assert is_open_at(expression, "2024-05-06 03:00") == [True]
    assert "Ignoring the opening_hours of 1 POIs" in caplog.text


def test_closed_poi_is_penalized_but_remains_candidate():
    def make_shop(expression):
        return {"at": (0, 0), "opening_hours": expression}

    catalogue = make_catalogue(
        open=make_shop("08:00-20:00"), late=make_shop("13:15-20:00"), closed=make_shop("18:00-23:00"), unknown=(0, 0)
    )
    _, pair_features = compute_features_by_name(catalogue, [make_stay_at(0, 0, dwell_h=2)])  # from noon
    assert [pair_features["closed_share"][name] for name in ("open", "late", "closed", "unknown")] == [0, 0.5, 1, 0]
    assert pair_features["base"]["open"] - pair_features["base"]["closed"] == pytest.approx(3, abs=1e-4)
    assert pair_features["has_hours"]["open"] == 1
    assert pair_features["has_hours"]["unknown"] == 0
