"""`attribute` with several threads, with history, and with passthrough columns."""

from datetime import datetime, timedelta

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import poiformer
from poiformer.batch import attribute
from poiformer.errors import InvalidInputError, InvalidOptionError
from poiformer.io import partitioning
from poiformer.simulation.city import simulate_stays
from tests.faults.verifier import assert_visits_match

KEY_COLUMNS = ["user_id", "stay_id"]


def assert_matching_visits(actual, expected):
    assert actual.height == expected.height > 0
    assert_visits_match(actual, expected, KEY_COLUMNS)


def test_visits_do_not_depend_on_job_count_or_task_size(city, model, monkeypatch):
    stays = pl.concat([city.test, simulate_stays(city.pois, 2, 120, first_user=5000)])
    expected = model.attribute(stays, jobs=1)
    task_size = 97
    assert stays["user_id"].value_counts()["count"].max() > 2 * task_size  # one user spans several tasks
    monkeypatch.setattr(attribute, "TASK_SIZE", task_size)
    serial = model.attribute(stays, jobs=1)
    parallel = model.attribute(stays, jobs=5)
    assert_frame_equal(serial.drop("revision"), parallel.drop("revision"), check_exact=True)
    assert_matching_visits(serial, expected)


def test_full_lookahead_reads_confirmation_hundreds_of_stays_later(city, model, monkeypatch):
    stays = simulate_stays(city.pois, 1, 200, first_user=5000).drop("confirmed_poi_id", "confirmed_no_poi")
    visits = model.attribute(stays)
    uncertain = visits.head(40).filter(pl.col("candidates").list.len() > 1).sort("probability").row(0, named=True)
    runner_up = uncertain["candidates"][1]["poi_id"]
    is_target = pl.col("stay_id") == uncertain["stay_id"]
    returns = pl.concat(
        stays.filter(is_target).with_columns(
            pl.col("arrival", "departure") + timedelta(days=300 + day),
            stay_id=pl.lit(f"return-{day}"),
            confirmed_poi_id=pl.lit(runner_up),
        )
        for day in range(10)
    )
    stays = pl.concat([stays, returns], how="diagonal")
    assert stays.height > 400
    assert model.attribute(stays).filter(is_target)["poi_id"].item() == uncertain["poi_id"] != runner_up
    delayed = model.attribute(stays, lookahead="all")
    assert delayed.filter(is_target).select("poi_id", "status").row(0) == (runner_up, "final")

    monkeypatch.setattr(attribute, "TASK_SIZE", 97)
    assert_matching_visits(model.attribute(stays, lookahead="all"), delayed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lookahead": "every"}, "--lookahead must be all or a number from 1 to 65536, not 'every'"),
        ({"lookahead": 0}, "--lookahead must be all or a number from 1 to 65536, not 0"),
        ({"lookahead": "all", "status": "provisional"}, "--lookahead cannot be used with --status provisional"),
    ],
)
def test_invalid_lookahead_is_an_error(city, model, options, message):
    with pytest.raises(InvalidOptionError, match=message):
        model.attribute(city.test, **options)


def test_zero_jobs_is_an_error(city, model):
    with pytest.raises(InvalidOptionError, match="--jobs"):
        model.attribute(city.test, jobs=0)


def test_last_day_with_history_gets_the_same_visits_as_in_the_whole_file(city, model):
    stays = city.unlabelled
    is_last_day = pl.col("arrival") > pl.col("arrival").max() - timedelta(days=1)
    last_day = stays.filter(is_last_day)
    expected = model.attribute(stays).join(last_day.select(KEY_COLUMNS), on=KEY_COLUMNS)
    assert_matching_visits(model.attribute(stays.with_columns(history=~is_last_day)), expected)

    history_with_old_versions = pl.concat([stays, last_day.with_columns(pl.col("lat") + 0.01)])
    assert_matching_visits(model.attribute(last_day, history=history_with_old_versions), expected)

    without_history = model.attribute(last_day)
    assert (without_history["probability"] - expected["probability"]).abs().max() > 0.1
    assert model.attribute(stays.with_columns(history=True)).is_empty()
    assert poiformer.evaluate(model, city.test.with_columns(history=~is_last_day)).accuracy.stays == last_day.height


@pytest.fixture
def stays(city):
    """Stays with extra columns: a null marker, a formula under a visit field's name, a naive time and a struct."""
    return city.unlabelled.head(40).with_columns(
        country=pl.lit("NA"),
        number=pl.int_range(pl.len()),
        poi_id=pl.lit("=guess"),
        logged_at=pl.lit(datetime.fromisoformat("2024-05-06 12:00")),
        device=pl.struct(model=pl.lit("007"), sensors=pl.lit([1, 2])),
    )


def test_passthrough_columns_of_frames_keep_their_values_and_dtypes(model, stays, monkeypatch):
    keep = ["number", "device", "device.model", "poi_id", "logged_at"]
    # A leading space in `lat` sends every third row to the row parser.
    lat = pl.when(pl.col("number") % 3 == 0).then(pl.format(" {}", "lat")).otherwise(pl.col("lat").cast(pl.String))
    monkeypatch.setattr(partitioning, "GROUP_ROWS", 10)
    withdrawal = pl.DataFrame({"user_id": "other", "stay_id": "s", "delete": True})
    frame = pl.concat([stays.with_columns(lat=lat).reverse(), withdrawal], how="diagonal")
    expected = stays.select(
        *KEY_COLUMNS,
        "number",
        "device",
        pl.col("device").struct["model"].alias("device.model"),
        "logged_at",
        input_poi_id="poi_id",
    )
    for source in (frame, frame.to_arrow(), frame.to_pandas()):
        visits = pl.DataFrame(model.attribute(source, keep=keep)).filter(pl.col("status") == "final")
        check_dtypes = not isinstance(source, pd.DataFrame)  # pandas converts integers with nulls to floats
        assert_frame_equal(visits.select(expected.columns), expected, check_row_order=False, check_dtypes=check_dtypes)


@pytest.mark.parametrize(("file_name", "separator"), [("in.csv", ","), ("in.csv", ";"), ("in.jsonl", None)])
def test_passthrough_columns_of_text_files_keep_their_values(model, stays, tmp_path, file_name, separator):
    flat_stays = stays.drop("device")
    source = tmp_path / file_name
    if separator:
        flat_stays.write_csv(source, separator=separator)
    else:
        flat_stays.write_ndjson(source)
    for _ in range(2):  # the second run replaces the output of the first
        model.attribute(source, tmp_path / "visits.csv", keep=["country", "number", "poi_id", "lon"])
    visits = pl.read_csv(tmp_path / "visits.csv").sort("number")
    columns = ["stay_id", "country", "number", "lon"]
    assert visits.select(columns).equals(flat_stays.select(columns))
    assert set(visits["input_poi_id"]) == {"'=guess"}


def test_csv_output_has_structs_as_json_and_naive_times_without_offset(model, stays, tmp_path):
    model.attribute(stays, tmp_path / "visits.csv", keep=["device", "logged_at"])
    device, logged_at = pl.read_csv(tmp_path / "visits.csv").row(0)[-2:]
    assert device == '{"model":"007","sensors":[1,2]}'
    assert logged_at == "2024-05-06T12:00:00"


def test_missing_passthrough_column_is_an_error(model, stays):
    with pytest.raises(InvalidInputError, match="--keep colour names no column"):
        model.attribute(stays, keep=["colour"])
