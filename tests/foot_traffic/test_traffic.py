"""Foot-traffic counts and their suppression, on visits small enough to count by hand."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import poiformer
from poiformer.errors import InvalidInputError, InvalidOptionError
from poiformer.io.writers import VISIT_OUTPUT, write_output
from poiformer.schema.polars_schemas import VISIT_SCHEMA

MONDAY = date(2024, 5, 6)


def make_visit(user_id, poi_id="cafe", day=0, stay_id=None, revision=1, status="final", dwell_min=30, **fields):
    """Return a visit on the local date `day` days after MONDAY. Its date in UTC is one day later."""
    arrival = datetime(2024, 5, 7, 2, tzinfo=UTC) + timedelta(days=day)
    return {
        "user_id": str(user_id),
        "stay_id": stay_id or f"{poi_id}{day}",
        "revision": revision,
        "status": status,
        "arrival": arrival,
        "departure": arrival + timedelta(minutes=dwell_min),
        "local_date": MONDAY + timedelta(days=day),
        "poi_id": poi_id,
        "poi_name": poi_id and poi_id.title(),
    } | fields


def make_notice(user_id, status, stay_id=None):
    return {"user_id": str(user_id), "stay_id": stay_id, "status": status, "revision": 3}


def compute_counts(visits, **options):
    """Return (visits, visitors) for each row of the traffic table, keyed by (level, id, days after MONDAY)."""
    table = poiformer.traffic(pl.DataFrame(visits, VISIT_SCHEMA), **options)
    return {
        (row["level"], row["id"], (row["date"] - MONDAY).days): (row["visits"], row["visitors"])
        for row in table.to_dicts()
    }


def test_counts_are_by_local_day_or_week_and_small_groups_are_suppressed():
    visits = [
        *(make_visit(user_id) for user_id in range(5)),
        make_visit(0, stay_id="second"),
        *(make_visit(user_id, day=6) for user_id in range(3, 7)),
        *(make_visit(user_id, None) for user_id in range(9)),
        *(make_visit(user_id, day=7) for user_id in range(4)),
    ]
    assert compute_counts(visits) == {("poi", "cafe", 0): (6, 5)}
    assert compute_counts(visits, by="week") == {("poi", "cafe", 0): (6, 5)}
    assert compute_counts(visits, min_visitors=1)["poi", "cafe", 6] == (4, 4)


@pytest.mark.parametrize("file_name", ["visits.parquet", "visits.csv", "visits.jsonl"])
def test_only_current_revisions_are_counted_in_any_format_and_order(file_name, tmp_path):
    visits = [make_visit(user_id, dwell_min=10 + 10 * user_id) for user_id in range(5)]
    visits += [
        make_visit(0, "bar", stay_id="cafe0", revision=0, status="provisional"),
        make_visit("revised"),
        make_visit("revised", "bar", stay_id="cafe0", revision=5),
        make_visit("withdrawn"),
        make_notice("withdrawn", "deleted", "cafe0"),
        make_visit("=erased"),
        make_visit("returned"),
        make_notice("returned", "erased"),
        make_visit("returned", stay_id="later", revision=9),
        visits[1],
    ]
    write_output([pl.DataFrame(visits[::-1], VISIT_SCHEMA)], tmp_path / file_name, VISIT_OUTPUT)
    pl.DataFrame([make_notice("=erased", "erased")], VISIT_SCHEMA).write_parquet(tmp_path / "visits-2.parquet")
    assert poiformer.traffic(tmp_path / "visits*").rows() == [("poi", "cafe", "Cafe", MONDAY, 6, 6, 30.0)]


def test_residents_and_staff_are_excluded_even_before_their_role_is_inferred():
    visits = [
        *(make_visit(user_id) for user_id in range(5)),
        make_visit("barista"),
        make_visit("barista", day=3, role="work"),
        make_visit("tenant", role="home"),
        *(make_visit(user_id, "bar") for user_id in ("barista", 1, 2, 3, 4)),
    ]
    assert compute_counts(visits) == {("poi", "bar", 0): (5, 5), ("poi", "cafe", 0): (5, 5)}
    assert compute_counts(visits, everyone=True)["poi", "cafe", 0] == (7, 7)


def test_venue_and_brand_totals_do_not_reveal_a_suppressed_count():
    def make_tenant_visits(poi_id, user_ids):
        return [make_visit(user_id, poi_id, parent_poi_id="mall", brand="Acme") for user_id in user_ids]

    visits = make_tenant_visits("busy", range(6)) + make_tenant_visits("quiet", range(5, 7))
    assert set(compute_counts(visits).values()) == {(6, 6)}
    assert compute_counts(visits + make_tenant_visits("calm", range(7, 11))) == {
        ("poi", "busy", 0): (6, 6),
        ("parent", "mall", 0): (12, 11),
        ("brand", "Acme", 0): (12, 11),
    }


def test_week_includes_suppressed_days_only_if_they_total_five_visitors():
    monday = [make_visit(user_id) for user_id in range(5)]
    other_days = [make_visit(user_id, day=1 + user_id % 3) for user_id in range(5, 10)]
    assert compute_counts(monday + other_days) == {("poi", "cafe", 0): (5, 5)}
    assert compute_counts(monday + other_days, by="week") == {("poi", "cafe", 0): (10, 10)}
    assert compute_counts(monday + other_days[:1], by="week") == {("poi", "cafe", 0): (5, 5)}


def test_weekly_visitors_do_not_exceed_daily_visitors_by_one():
    visits = [make_visit(user_id) for user_id in range(5)]
    visits += [make_visit(user_id, day=1 + user_id % 3) for user_id in range(6)]
    assert compute_counts(visits, by="week") == {("poi", "cafe", 0): (10, 5)}


def test_venue_visitors_do_not_exceed_brand_visitors_by_one():
    visits = [make_visit(user_id, f"shop{user_id % 2}", parent_poi_id="mall", brand="Acme") for user_id in range(6)]
    visits.append(make_visit("alone", "kiosk", parent_poi_id="mall"))
    assert compute_counts(visits) == {("parent", "mall", 0): (7, 7)}


def test_weekly_mean_dwell_does_not_reveal_the_only_departure_of_suppressed_days():
    visits = [
        *(make_visit(user_id) for user_id in range(5)),
        make_visit(5, day=1, dwell_min=300),
        *(make_visit(user_id, day=2, departure=None) for user_id in range(6, 10)),
    ]
    [week] = poiformer.traffic(pl.DataFrame(visits, VISIT_SCHEMA), by="week").to_dicts()
    assert (week["visits"], week["mean_dwell_min"]) == (10, 30)


def test_no_linear_combination_of_rows_isolates_one_user():
    """Entry i of a week has 2**i visits, so the bits of a row's count are the entries that it includes."""
    week_count = 40
    entry_count = 10
    pois = [
        {"poi_id": "a", "parent_poi_id": "mall", "brand": "Acme"},
        {"poi_id": "b", "parent_poi_id": "mall", "brand": "Acme"},
        {"poi_id": "c", "parent_poi_id": "mall", "brand": "Best"},
        {"poi_id": "d", "brand": "Acme"},
        {"poi_id": "d", "brand": "Best"},
        {"poi_id": "mall", "parent_poi_id": "airport"},
        {"poi_id": "e", "parent_poi_id": "airport", "brand": "Best"},
    ]
    rng = np.random.default_rng(0)
    user_ids = rng.integers(7, size=(week_count, entry_count))
    entries = [
        make_visit(user_id, day=7 * week + int(rng.integers(3)), **rng.choice(pois))
        for (week, _), user_id in np.ndenumerate(user_ids)
    ]
    entry_indices = np.arange(user_ids.size)
    visits = pl.DataFrame(entries, VISIT_SCHEMA)[np.repeat(entry_indices, 2 ** (entry_indices % entry_count))]
    visits = visits.with_columns(stay_id=pl.int_range(pl.len()).cast(pl.String))
    tables = [poiformer.traffic(visits, by=period, min_visitors=2) for period in ("day", "week")]
    assert [table["level"].n_unique() for table in tables] == [3, 3]
    rows = pl.concat(tables).with_columns(week=(pl.col("date") - MONDAY).dt.total_days() // 7)
    assert rows["week"].n_unique() == week_count
    for (week,), week_rows in rows.group_by("week"):
        includes_entry = week_rows["visits"].to_numpy()[:, None] >> np.arange(entry_count) & 1
        full_rank = np.linalg.matrix_rank(includes_entry)
        for user_id in set(user_ids[week]):
            # The rank drops if and only if some combination of rows is zero on all other users' entries.
            assert np.linalg.matrix_rank(includes_entry[:, user_ids[week] != user_id]) == full_rank


@pytest.mark.parametrize(
    ("options", "message"), [({"by": "month"}, "--by .* not 'month'"), ({"min_visitors": 0}, "--min-visitors .* not 0")]
)
def test_invalid_option_is_reported_with_its_value(options, message):
    with pytest.raises(InvalidOptionError, match=message):
        compute_counts([make_visit(0)], **options)


def test_command_totals_match_value_counts_of_the_visits(city, model, run_cli, tmp_path):
    model.attribute(city.unlabelled, tmp_path / "visits.csv")
    options = ("--by", "week", "--everyone", "--min-visitors", 1)
    result = run_cli("traffic", "--visits", "visits.csv", "--out", "traffic.csv", *options)
    assert result.returncode == 0, result.stderr
    totals = pl.read_csv(tmp_path / "traffic.csv").filter(level="poi").group_by("id").agg(pl.col("visits").sum())
    expected = pl.read_csv(tmp_path / "visits.csv", infer_schema=False)["poi_id"].drop_nulls().value_counts()
    assert expected.height > 0
    assert dict(totals.rows()) == dict(expected.rows())


def test_stays_are_rejected_as_input(city):
    with pytest.raises(InvalidInputError, match="holds no visits"):
        poiformer.traffic(city.unlabelled)
