"""Drift detection on the simulated city."""

import json
from datetime import timedelta

import polars as pl
import pytest

import poiformer
from tests.feed_faults import FAULTS, TIME_COLUMNS, add_position_noise, shift_positions


def get_warning_codes(model, stays):
    return [warning.code for warning in poiformer.evaluate(model, stays).warnings]


def test_feed_without_faults_from_new_users_gets_no_warning(city, model):
    assert get_warning_codes(model, city.unlabelled) == []
    assert get_warning_codes(model, city.unlabelled.head(700)) == []
    assert get_warning_codes(model, city.test.head(3)) == []


@pytest.mark.parametrize("fault_name", FAULTS)
def test_injected_fault_gets_its_warning_code(city, model, fault_name):
    inject_fault, expected_code = FAULTS[fault_name]
    assert expected_code in get_warning_codes(model, inject_fault(city.unlabelled))


def test_spatial_shift_is_reported_with_its_offset_in_json_and_html(city, model_directory, run_cli, tmp_path):
    shift_positions(city.unlabelled, 0, 500).write_parquet(tmp_path / "stays.parquet")
    result = run_cli(
        "evaluate", "--model", model_directory, "--stays", "stays.parquet", "--json", "--report", "report.html"
    )
    [message] = [
        warning["message"] for warning in json.loads(result.stdout)["warnings"] if warning["code"] == "shifted"
    ]
    assert "about 500 m north of" in message
    assert "about 500 m north of" in (tmp_path / "report.html").read_text()


def test_train_detects_faults_against_default_priors(city, caplog):
    stays = city.unlabelled.with_columns(pl.col("lat", "lon").round(3), TIME_COLUMNS + timedelta(hours=9))
    model = poiformer.train(city.pois, stays, effort=0.01, device="cpu")
    assert {"rounded", "wrong_clock"} <= {warning.code for warning in model.warnings}
    assert "Warning: Positions look rounded" in caplog.text


def test_hotels_catalogued_as_cafes_get_nights_in_shops_warning(city):
    hotels = city.pois.head(60).with_columns(categories=pl.lit(["cafe"]))
    night = {"arrival": 1_715_050_000, "departure": 1_715_080_000}
    stays = pl.concat([hotels.select("lat", "lon", confirmed_poi_id="poi_id", **night)] * 5).with_row_index("user_id")
    model = poiformer.train(hotels, add_position_noise(stays, 3), effort=0.01, device="cpu")
    assert "nights_in_shops" in [warning.code for warning in model.warnings]


def test_report_without_labels_shows_top_pois_and_hours_except_redacted_category(city, model, tmp_path):
    poiformer.evaluate(model, city.unlabelled, report=tmp_path / "report.html", redact=["cafe"])
    page = (tmp_path / "report.html").read_text().partition("<h2>Example stays")[0]
    assert "Top places" in page
    assert "Most arrive at" in page
    assert "<td>restaurant" in page
    assert "cafe<" not in page
