"""Reading pings from the formats of other tools, and writing the stays detected in them."""

import gzip
import json
import random
import re
from datetime import UTC, datetime
from unittest.mock import Mock

import geopandas
import polars as pl
import pytest

import poiformer
from poiformer.errors import InvalidInputError, UnsafeOutputError
from poiformer.io import chunks, partitioning
from poiformer.io.pings import read_pings
from poiformer.io.sources import ReadOptions
from poiformer.schema.pings import PING_FIELDS, Ping
from poiformer.schema.stays import Erasure
from tests.inference.comparison import assert_equal_visits
from tests.ingest.records import read_event
from tests.pings import detect_in_batch, make_ping_frame, make_pings, make_two_stay_pings

PINGS = make_two_stay_pings()
RFC_3339 = "%Y-%m-%dT%H:%M:%SZ"


def format_time(ping, time_format=RFC_3339):
    return datetime.fromtimestamp(ping["time"], UTC).strftime(time_format)


def make_csv(header, row_template, time_format=RFC_3339):
    """Return PINGS as CSV. `row_template` can use the keys of a ping, and `formatted_time`."""
    rows = (row_template.format(**ping, formatted_time=format_time(ping, time_format)) for ping in PINGS)
    return "\n".join([header, *rows])


def make_owntracks_record(ping, **extra_fields):
    record = {"_type": "location", "lat": ping["lat"], "lon": ping["lon"], "tst": ping["time"], "t": "u", "acc": 0}
    return record | extra_fields


def make_overland_batch(pings, device_id=""):
    """Return a batch of `pings`. Unless it is empty, it ends with an app event, which has no position."""

    def make_feature(ping):
        properties = {
            "timestamp": format_time(ping, "%Y-%m-%dT%H:%M:%S+0000"),
            "motion": ["walking"],
            "device_id": device_id,
            "horizontal_accuracy": 0,
        }
        point = {"type": "Point", "coordinates": [ping["lon"], ping["lat"]]}
        return {"type": "Feature", "geometry": point, "properties": properties}

    app_event = {"type": "Feature", "properties": {"timestamp": format_time(PINGS[0]), "action": "will_terminate"}}
    return {
        "locations": [*map(make_feature, pings), app_event] if pings else [],
        "current": make_feature(PINGS[0]),
        "trip": {"distance": 1},
    }


def make_gpx(version, time_format):
    points = "".join(
        f'<trkpt lat="{ping["lat"]}" lon="{ping["lon"]}">'
        f"<ele>3</ele><time>{format_time(ping, time_format)}</time></trkpt>"
        for ping in PINGS
    )
    header = f'<?xml version="1.0"?><gpx xmlns="http://www.topografix.com/GPX/{version}"><wpt lat="1" lon="2"/>'
    return f"{header}<trk><trkseg>{points}</trkseg></trk></gpx>"


OWNTRACKS_WAYPOINT = {"_type": "waypoint", "lat": 1.5, "lon": 2.5, "tst": PINGS[0]["time"] - 1}
# PINGS in each format, by file name. A file named ann.* takes the user_id from its name.
FILES = {
    "native.csv": make_csv("user_id,lat,lon,time", "ann,{lat},{lon},{formatted_time}"),
    "excel.csv": "\ufeff" + make_csv("User ID;Lat;Lon;Time", "ann;{lat};{lon};{formatted_time}\r").replace(".", ","),
    "multiline.csv": make_csv("user_id,note,lat,lon,time", '"ann","a,\nb",{lat},{lon},{formatted_time}'),
    "trackintel.csv": make_csv(
        "id,user_id,tracked_at,elevation,accuracy,geom",
        "1,ann,{formatted_time},3,,POINT ({lon} {lat})",
        "%Y-%m-%d %H:%M:%S+00:00",
    ),
    "skmob.csv": make_csv("lat,lng,datetime,uid,tid", "{lat},{lon},{formatted_time},ann,7"),
    "nomad.csv.gz": make_csv("user_id,timestamp,latitude,longitude,ha", "ann,{time},{lat},{lon},"),
    "native.jsonl": "\n".join(map(json.dumps, PINGS)),
    "lines.json": "\n".join(map(json.dumps, PINGS)),
    "features.json": "\n".join(json.dumps(ping | {"features": []}) for ping in PINGS),
    "ann.gpx": make_gpx("1/1", RFC_3339),
    "ann.gpx.gz": make_gpx("1/0", "%Y-%m-%dT%H:%M:%S"),
    "ann.rec": "".join(
        f"{format_time(ping)}\t*      \t{json.dumps(record)}\n"
        for ping in PINGS
        for record in (make_owntracks_record(ping), OWNTRACKS_WAYPOINT)
    ),
    "owntracks.json": json.dumps([make_owntracks_record(ping, tid="ann") for ping in PINGS], indent=2),
    "recorder.json": "\ufeff"
    + json.dumps({"count": 1, "data": [make_owntracks_record(ping, topic="ann", tid="a") for ping in PINGS]}),
    "ann.json": json.dumps(make_overland_batch(PINGS), indent=2),
    "overland.jsonl": "\n".join(
        json.dumps(make_overland_batch(pings, "ann")) for pings in (PINGS[50:], [], PINGS[:50])
    ),
}


def assert_contains_all_pings(source):
    """Assert that `source` yields exactly PINGS, and their two stays."""
    expected = [Ping("ann", ping["lat"], ping["lon"], 1000 * ping["time"], None) for ping in PINGS]
    assert list(read_pings(source, ReadOptions())) == expected
    stays = detect_in_batch(source)
    assert len(stays) == 2
    assert stays == detect_in_batch(PINGS)


@pytest.mark.parametrize("file_name", FILES)
def test_each_file_format_yields_every_ping(file_name, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 700)
    content = FILES[file_name].encode()
    (tmp_path / file_name).write_bytes(gzip.compress(content) if file_name.endswith(".gz") else content)
    assert_contains_all_pings(tmp_path / file_name)


@pytest.fixture
def positionfixes():
    """PINGS as trackintel's GeoDataFrame."""
    frame = make_ping_frame(PINGS).with_columns(tracked_at=pl.from_epoch("time").dt.replace_time_zone("UTC"))
    points = geopandas.points_from_xy(frame["lon"], frame["lat"], crs=4326)
    attributes = frame.drop("lat", "lon", "time").to_pandas()
    return geopandas.GeoDataFrame(attributes, geometry=points).rename_geometry("geom")


def test_geopandas_input_returns_pandas_stays(positionfixes):
    stays = pl.from_pandas(poiformer.find_stays(positionfixes))
    assert stays.height == 2
    assert stays.equals(poiformer.find_stays(make_ping_frame(PINGS)))


def test_geoparquet_yields_every_ping(positionfixes, tmp_path):
    positionfixes.to_parquet(tmp_path / "pings.parquet")
    assert_contains_all_pings(tmp_path / "pings.parquet")


def test_invalid_rows_are_reported_by_line_number_and_skipped(tmp_path):
    lines = FILES["native.csv"].splitlines()
    lines[40:40] = ["", "ann,91,0,2024-04-24T23:07:00Z", "ann,1,2,"]
    (tmp_path / "pings.csv").write_text("\n".join(lines))
    rejected_rows = []
    assert poiformer.find_stays(tmp_path / "pings.csv", on_rejected=rejected_rows.append).height == 2
    assert [(rejected.row, rejected.reason) for rejected in rejected_rows] == [
        (42, "bad_position"),
        (43, "missing_field"),
    ]


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.csv", FILES["native.csv"].replace("Z", ""), "--timezone"),
        ("a.csv", "uid,lat,lng,datetime,leaving_datetime\n", "pass it as --stays"),
        ("a.csv", "lat,lon,time\n", "no column for user_id"),
        ("a.json", "[[1715011200, 40.75, -73.99]]", "not a JSON object"),
        ("a.plt", "", "is empty"),
        ("a.gpx", FILES["ann.gpx"][:999], "is truncated"),
        ("a.json", FILES["ann.json"][:999], "not JSON"),
        ("a.geojson", re.sub("motion|device_id", "person", FILES["ann.json"]), "user_id is missing"),
        ("a.json", "[" * 99 + "]" * 99, "is nested over"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_raises_an_error_that_names_the_cause(file_name, content, expected_message, tmp_path):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(InvalidInputError, match=expected_message):
        poiformer.find_stays(tmp_path / file_name)


@pytest.mark.parametrize(
    "file_name",
    ["native.csv", "skmob.csv", "trackintel.csv", "native.jsonl", "ann.gpx", "owntracks.json", "overland.jsonl"],
)
def test_pings_passed_as_stays_are_refused(file_name, tmp_path, model):
    (tmp_path / file_name).write_text(FILES[file_name])
    with pytest.raises(InvalidInputError, match="--pings"):
        model.attribute(tmp_path / file_name)


def test_spilled_input_gives_the_same_stays_and_applies_an_erasure(monkeypatch, model):
    pings = [ping for user_id in "abcdef" for ping in make_two_stay_pings(20, user_id)]
    expected = [stay for stay in detect_in_batch(pings) if stay.user_id != "c"]
    assert len(expected) == 10
    create_spill_directory = Mock(wraps=partitioning.create_temporary_directory)
    monkeypatch.setattr(partitioning, "create_temporary_directory", create_spill_directory)
    monkeypatch.setattr(partitioning, "GROUP_ROWS", 50)
    monkeypatch.setattr("poiformer.io.dataframe_reader.CHUNK_ROWS", 300)
    shuffled = make_ping_frame(random.Random(0).sample([*pings, {"user_id": "c", "erase": True}], len(pings) + 1))
    assert detect_in_batch(shuffled) == expected
    create_spill_directory.assert_called_once()
    assert model.attribute(poiformer.Pings(shuffled)).filter(user_id="c")["status"].to_list() == ["erased"]


@pytest.mark.parametrize("file_name", ["stays.csv", "stays.parquet", "stays.jsonl"])
def test_written_stays_get_the_same_visits_as_their_pings(file_name, tmp_path, model):
    for _ in range(2):  # the second run replaces the output of the first
        assert poiformer.find_stays(make_ping_frame(PINGS), tmp_path / file_name) == 2
    expected = model.attribute(poiformer.Pings(make_ping_frame(PINGS)))
    assert expected.height == 2
    assert_equal_visits(model.attribute(tmp_path / file_name), expected)


def test_stays_file_from_another_tool_is_not_replaced(tmp_path):
    (tmp_path / "stays.csv").write_text("user_id,stay_id,lat,lon,arrival,departure,accuracy_m\n")
    with pytest.raises(UnsafeOutputError):
        poiformer.find_stays(make_ping_frame(PINGS), tmp_path / "stays.csv")


def test_input_without_a_usable_ping_is_an_error(tmp_path):
    with pytest.raises(InvalidInputError, match="records has a usable position"):
        poiformer.find_stays(make_ping_frame(make_pings(0, 0, 1, accuracy_m=-1)), tmp_path / "stays.parquet")
    assert not (tmp_path / "stays.parquet").exists()


def test_pings_without_a_stay_give_no_visits_and_fail_training(model, city):
    walk = poiformer.Pings(make_ping_frame(make_pings(0, 0, 20, end_north_m=1500)))
    assert model.attribute(walk).is_empty()
    with pytest.raises(InvalidInputError, match="holds no stays"):
        poiformer.train(city.pois, walk)


@pytest.mark.parametrize("app_fields", [{"action": "forget"}, {"_type": "cmd"}])
def test_erasure_with_app_event_fields_is_still_an_erasure(app_fields):
    fields = {"user_id": "ann", "erase": True} | app_fields
    assert read_event(fields, fields=PING_FIELDS) == Erasure("ann")
