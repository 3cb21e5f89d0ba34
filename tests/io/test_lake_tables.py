"""Delta, Iceberg and Hudi tables, and Parquet as Spark writes it."""

import json
import struct
import zlib
from base64 import z85encode
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import deltalake
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from poiformer.errors import InvalidInputError
from poiformer.io.sources import ReadOptions
from poiformer.io.stays import read_events

ARRIVAL = datetime(2026, 5, 4, 12, tzinfo=UTC)


def build_stays(*user_ids, dwell_s=600):
    departure = ARRIVAL + timedelta(seconds=dwell_s)
    columns = {"user_id": user_ids, "stay_id": "s", "lat": 60.17, "lon": 24.94}
    return pl.DataFrame(columns | {"arrival": ARRIVAL, "departure": departure})


def read_all(source, **options):
    return list(read_events(source, ReadOptions(**options), hide_labels=False))


def test_delta_table_is_read_without_deleted_rows(tmp_path):
    deltalake.write_deltalake(tmp_path / "table", build_stays("007", "a b/%", "erased"), partition_by=["user_id"])
    deltalake.DeltaTable(tmp_path / "table").delete("user_id = 'erased'")
    for source in (tmp_path / "table", tmp_path / "t*"):
        assert sorted(read_all(source), key=repr) == read_all(build_stays("007", "a b/%"))


def test_delta_files_are_read_in_the_order_of_writing(tmp_path):
    versions = [build_stays("ann", dwell_s=dwell_s) for dwell_s in range(600, 0, -100)]
    for version in versions:
        deltalake.write_deltalake(tmp_path, version, mode="append")
    assert read_all(tmp_path) == read_all(pl.concat(versions))


def test_delta_column_mapping_is_applied_to_nested_and_partition_columns(tmp_path):
    stays = build_stays("ann").with_columns(position=pl.struct("lat", "lon")).drop("lat", "lon")
    configuration = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path, stays, partition_by=["user_id"], configuration=configuration)
    columns = {"lat": "position.lat", "lon": "position.lon"}
    assert read_all(tmp_path, columns=columns) == read_all(build_stays("ann"))


def test_delta_deletion_vector_removes_its_rows(tmp_path):
    root = tmp_path / "my table"
    stays = build_stays("ann", "erased", "bob").with_columns(day=pl.lit("May 4"))
    deltalake.write_deltalake(root, stays, partition_by=["day"], configuration={"delta.enableDeletionVectors": "true"})
    # deltalake does not write deletion vectors. This one is a portable 64-bit Roaring bitmap that holds row index 1.
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + struct.pack("<IIHHIH", 12346, 1, 0, 0, 16, 1)
    file_id = uuid4()
    (root / f"deletion_vector_{file_id}.bin").write_bytes(
        b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    vector = {"storageType": "u", "pathOrInlineDv": z85encode(file_id.bytes).decode(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 1}
    first_commit = map(json.loads, (root / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    [add] = [action["add"] for action in first_commit if "add" in action]
    actions = [{"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}]
    (root / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))
    assert read_all(root) == read_all(build_stays("ann", "bob"))


@pytest.mark.parametrize("pattern", [".", "table/*", "table/user_id=ann", "table/*/*.parquet", "**/*.parquet"])
def test_files_of_a_delta_table_are_not_read_as_plain_parquet(tmp_path, pattern):
    deltalake.write_deltalake(tmp_path / "table", build_stays("ann"), partition_by=["user_id"])
    with pytest.raises(InvalidInputError, match=r"Delta table .*table include deleted rows: pass the table's"):
        read_all(tmp_path / pattern)


@pytest.mark.parametrize("pattern", [".", "data", "data/*.parquet"])
@pytest.mark.parametrize(
    ("table_format", "marker"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]
)
def test_iceberg_and_hudi_tables_are_refused(tmp_path, table_format, marker, pattern):
    build_stays("ann").write_parquet(tmp_path / "data" / "0.parquet", mkdir=True)
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).touch()
    with pytest.raises(InvalidInputError, match=f"{table_format} table .* export its current rows"):
        read_all(tmp_path / pattern)


@pytest.mark.parametrize("timezone", [None, "Asia/Tokyo"])
def test_int96_timestamps_are_utc_instants(tmp_path, timezone):
    ongoing_stay = build_stays("bob").with_columns(departure=datetime(4001, 1, 1, tzinfo=UTC))
    stays = pl.concat([build_stays("ann"), ongoing_stay])
    table = stays.with_columns(times=pl.struct("arrival")).drop("arrival").to_arrow()
    pq.write_table(table, tmp_path / "part-0.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_all(tmp_path, timezone=timezone, columns={"arrival": "times.arrival"}) == read_all(stays)


@pytest.mark.parametrize("time_zone", ["GMT+8", "+05:30"])
def test_session_time_zone_in_a_parquet_schema_keeps_the_instant(tmp_path, time_zone):
    stays = build_stays("ann")
    arrival = pa.array([ARRIVAL], pa.timestamp("us", time_zone))
    pq.write_table(stays.drop("arrival").to_arrow().append_column("arrival", arrival), tmp_path / "stays.parquet")
    assert read_all(tmp_path / "stays.parquet") == read_all(stays)
