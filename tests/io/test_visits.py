"""The contents of visit files."""

import csv
import json

import pandas as pd
import polars as pl


def test_every_output_format_holds_the_same_visits(city, model, tmp_path):
    stays = city.unlabelled.head(30)
    expected = model.attribute(stays)
    expected_candidates = expected["candidates"].to_list()
    assert any(expected_candidates)
    for file_name in ("visits.parquet", "visits.csv", "visits.jsonl.gz"):
        assert model.attribute(stays, tmp_path / file_name) == 30
    assert pl.read_parquet(tmp_path / "visits.parquet").drop("revision").equals(expected.drop("revision"))
    assert pl.read_ndjson(tmp_path / "visits.jsonl.gz")["candidates"].to_list() == expected_candidates
    assert list(map(json.loads, pl.read_csv(tmp_path / "visits.csv")["candidates"])) == expected_candidates


def test_pandas_input_returns_pandas_visits(city, model):
    visits = model.attribute(city.unlabelled.head(30).to_pandas())
    assert isinstance(visits, pd.DataFrame)
    assert len(visits) == 30


def test_csv_output_escapes_formulas_but_not_signed_numbers(city, model, tmp_path):
    stays = city.unlabelled.head(3).with_columns(user_id=pl.Series(["=1+1", "-42", "@sum"]))
    model.attribute(stays, tmp_path / "visits.csv")
    with (tmp_path / "visits.csv").open() as file:
        assert [row["user_id"] for row in csv.DictReader(file)] == ["-42", "'=1+1", "'@sum"]


def test_removal_notices_of_a_later_run_have_higher_revisions_than_earlier_visits(city, model):
    visits = model.attribute(city.unlabelled.head(5))
    removals = pl.DataFrame({"user_id": ["u0", "u1"], "stay_id": [None, "s0"], "erase": [1, 0], "delete": [0, 1]})
    notices = model.attribute(removals)
    assert sorted(notices["status"]) == ["deleted", "erased"]
    assert notices["revision"].min() > visits["revision"].max()
