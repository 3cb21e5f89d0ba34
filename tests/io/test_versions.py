"""Versions, withdrawals and erasures in files, and across runs."""

import polars as pl
import pytest

import poiformer
from poiformer.errors import InvalidInputError
from poiformer.schema.polars_schemas import format_timestamp_columns
from tests.pings import START_S, make_ping_frame, make_pings, make_two_stay_pings
from tests.stream.helpers import make_stay_record
from tests.stream.visit_table import list_user_visits, select_current_visits

ERASURE = {"user_id": "ann", "erase": True}
WITHDRAWAL = {"user_id": "ann", "stay_id": "s0", "delete": True}


def write_days(directory, *days):
    """Write each list of records in `days` to day-<index>.parquet, and return the paths."""
    directory.mkdir(exist_ok=True)
    paths = [directory / f"day-{index}.parquet" for index in range(len(days))]
    for path, records in zip(paths, days, strict=True):
        pl.DataFrame(records, infer_schema_length=None).write_parquet(path)
    return paths


def list_visits(model, source, **options):
    return format_timestamp_columns(model.attribute(source, **options)).to_dicts()


def list_stay_ids(visits):
    return [visit["stay_id"] for visit in list_user_visits(visits, "ann")]


def test_traffic_counts_later_corrections_and_stays_after_an_erasure(model, city, tmp_path):
    days = write_days(
        tmp_path / "stays",
        [make_stay_record(city, 0, user_id, confirmed_poi_id="p9") for user_id in ("ann", "bob")],
        [make_stay_record(city, 0, "bob", confirmed_poi_id="p1"), ERASURE],
        [make_stay_record(city, 48, confirmed_poi_id="p2")],
    )
    for index, day in enumerate(days):  # the file names do not sort in the order of the runs
        model.attribute(day, tmp_path / f"visits-{-index}.csv")
    counts = poiformer.traffic(tmp_path / "visits-*.csv", min_visitors=1, everyone=True).filter(level="poi")
    assert sorted(counts.select("id", "visits").rows()) == [("p1", 1), ("p2", 1)]


@pytest.mark.parametrize("layout", ["glob", "directory", "daily runs"])
def test_erasure_removes_all_but_newer_stays_in_later_files(model, city, tmp_path, layout):
    days = [
        [make_stay_record(city, 0), make_stay_record(city, 1)],
        [ERASURE, make_stay_record(city, 24), make_stay_record(city, 30, "bob")],
        [make_stay_record(city, 1), make_stay_record(city, 48)],
        [make_stay_record(city, 72)],
    ]
    if layout == "daily runs":
        visits = []
        for day_count in range(1, len(days) + 1):
            latest_path = write_days(tmp_path, *days[:day_count])[-1]
            visits += list_visits(model, latest_path, history=tmp_path / "*.parquet")
    else:
        write_days(tmp_path, *days)
        visits = list_visits(model, tmp_path / "*.parquet" if layout == "glob" else tmp_path)
    assert list_stay_ids(visits) == ["s48", "s72"]
    assert ("bob", "s30") in select_current_visits(visits)


def test_erasure_in_a_first_file_without_timestamps_removes_every_stay(model, city, tmp_path):
    write_days(tmp_path, [ERASURE], [make_stay_record(city, 0), make_stay_record(city, 48)])
    assert [visit["status"] for visit in list_visits(model, tmp_path / "*.parquet")] == ["erased"]


def test_erasure_among_pings_removes_all_but_newer_pings_in_later_files(model, tmp_path):
    write_days(tmp_path, [ERASURE, *make_two_stay_pings()], [*make_two_stay_pings()[:20], *make_pings(0, 1440, 1500)])
    visits = list_visits(model, poiformer.Pings(tmp_path / "*.parquet"))
    assert list_stay_ids(visits) == [f"p{1000 * (START_S + 86_400)}"]
    assert [visit["status"] for visit in visits].count("erased") == 1


def test_stay_resent_after_withdrawal_is_current_in_later_daily_runs(model, city, tmp_path):
    days = [[make_stay_record(city)], [WITHDRAWAL], [make_stay_record(city)], [make_stay_record(city, 1)]]
    visits = []
    for day_count, expected in enumerate([["s0"], [], ["s0"], ["s0", "s1"]], 1):
        visits += list_visits(model, write_days(tmp_path, *days[:day_count])[-1], history=tmp_path / "*.parquet")
        assert list_stay_ids(visits) == expected
    # A run of the first day sees the second day's withdrawal as the later record.
    assert list_stay_ids(list_visits(model, tmp_path / "day-0.parquet", history=tmp_path / "day-[01].parquet")) == []


def test_later_row_wins_and_only_duplicates_without_stay_id_are_rejected(model, city, caplog):
    stay = make_stay_record(city)
    first_version = stay | {"departure": stay["arrival"] + 3600, "confirmed_poi_id": "p7"}
    second_version = stay | {"departure": stay["arrival"] + 60, "lat": stay["lat"] - 0.001}
    versions = pl.DataFrame([first_version, second_version])
    rejected = []
    for rows in (versions, versions.drop("stay_id")):
        [visit] = list_visits(model, rows, on_rejected=rejected.append)
        assert (visit["departure"], visit["poi_id"]) == ("2024-04-24T23:07:40Z", "p7")
    assert [(row.row, row.reason) for row in rejected] == [(1, "duplicate_id")]
    assert caplog.text.count("1 rows are replaced by a later row") == 1


def test_correction_by_old_id_applies_after_a_late_fix_changes_the_detected_id(model, tmp_path):
    old_ids = poiformer.find_stays(make_ping_frame(make_two_stay_pings()))["stay_id"]
    stays = poiformer.find_stays(
        make_ping_frame([*make_pings(0, -2, -2), *make_two_stay_pings(), *make_pings(800, 69.5, 69.5)])
    )
    assert not set(stays["stay_id"]) & set(old_ids)
    corrections = {"user_id": "ann", "stay_id": old_ids, "confirmed_poi_id": ["p7", None], "delete": [False, True]}
    visits = list_visits(model, pl.concat([stays, pl.DataFrame(corrections)], how="diagonal"))
    assert [(visit["stay_id"], visit["poi_id"]) for visit in list_user_visits(visits, "ann")] == [(stays[0, 1], "p7")]
    assert {visit["stay_id"] for visit in visits if visit["status"] == "deleted"} == {old_ids[1], stays[1, 1]}


def test_rounded_revision_is_an_error_only_if_a_stay_has_several_visits(model, city, tmp_path):
    model.attribute(city.unlabelled, tmp_path / "visits.csv")
    rounded = pl.read_csv(tmp_path / "visits.csv").with_columns(revision=pl.lit("8.97561E+15"))
    rounded.write_csv(tmp_path / "rounded.csv")
    expected = poiformer.traffic(tmp_path / "visits.csv")
    assert expected.height > 0
    assert poiformer.traffic(tmp_path / "rounded.csv").equals(expected)
    with pytest.raises(InvalidInputError, match="rounded by a spreadsheet"):
        poiformer.traffic(tmp_path / "*.csv")
