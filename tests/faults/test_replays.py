"""Replayed input changes no visit, and the stored state stays bounded, also for users with full buffers."""

import shutil
import signal

import msgspec
import pytest

from poiformer.kafka.topics import compute_partition
from poiformer.schema.row_layout import encode_rows
from poiformer.schema.stays import Stay
from tests.faults.fault_injection import inject_signal
from tests.faults.verifier import verify
from tests.kafka_harness import wait_until
from tests.stream.helpers import make_stay_record

MAX_STORED_VALUE_BYTES = 20_000


def test_replayed_input_changes_no_visit(service, city):
    # Both users have more stays than a buffer holds. Ann withdraws a stay, and Bob resends one without its label.
    records = [
        *(make_stay_record(city, index) for index in range(404)),
        {"user_id": "ann", "stay_id": "s400", "delete": True},
        make_stay_record(city, 0, "bob", confirmed_poi_id="p9"),
        *(make_stay_record(city, index, "bob") for index in range(301)),
    ]
    service.send_records(records)
    killed_worker = service.start_worker("--session-timeout", "1s", fault=inject_signal("RocksDB written"))
    assert killed_worker.wait_for_exit() == -signal.SIGKILL
    service.drain_and_finalize()
    verify(service)

    expected_visits = service.wait_for_visits(1)
    service.rewind_offsets(10**6)
    shutil.rmtree(service.data_directory)
    worker = service.start_worker().wait_until_ready()
    service.wait_until_committed()
    assert worker.read_metric("records_total", result="repeat") == len(records)
    assert service.wait_for_visits() == expected_visits


def test_producer_retry_of_evicted_stays_is_rejected_without_new_visits(service, city):
    stays = [make_stay_record(city, index) for index in range(293)]
    service.send_records([*stays, {"user_id": "ann", "stay_id": "s286", "delete": True}, *stays[:100]])
    service.drain_and_finalize()
    assert verify(service)["rejections"] == 32
    assert sum(visit["stay_id"] == "s0" for visit in service.wait_for_visits()) == 2


def test_backfill_after_recent_stays_keeps_stored_state_bounded(service, city):
    recent_stays = [make_stay_record(city, index) for index in range(17_000, 17_020)]
    backfill = [make_stay_record(city, index) for index in range(17_000)]
    service.send_records(recent_stays + backfill)
    service.drain_and_finalize()
    assert verify(service)["stays"] == 17_020
    value_sizes = [len(message.value() or b"") for message in service.iter_messages(service.topics.changelog)]
    assert max(value_sizes) < MAX_STORED_VALUE_BYTES


@pytest.mark.parametrize("record_type", ["erasure", "stay"])
def test_oversized_format_1_trajectory_shrinks_on_next_record(service, city, record_type):
    service.start_worker().wait_until_ready().stop()
    # Format 1 let a user's rows grow to a megabyte. The key prefixes are r (recent rows), s (older) and p (metadata).
    stays = [Stay("ann", f"old{index}", 40.0, -75.0, 1_600_000_000_000 + index) for index in range(15_600)]
    rows = encode_rows(stays).tobytes()
    changelog_values = {
        b"rann": b"\x01" + msgspec.msgpack.encode([15_596, 2**42, [], [], None, rows[-256:]]),
        b"sann": rows[:-256],
        b"p": msgspec.json.encode({"lineage": "a1", "partitions": 2, "users": 1}),
    }
    producer = service.create_producer()
    for key, value in changelog_values.items():
        producer.produce(service.topics.changelog, value, key, compute_partition(b"ann", 2))
    assert producer.flush() == 0
    shutil.rmtree(service.data_directory)

    worker = service.start_worker().wait_until_ready()
    if record_type == "erasure":
        records = [{"user_id": "ann", "erase": True}]
    else:
        records = [make_stay_record(city, index, arrival=1_600_000_015_500 + index // 20) for index in range(999)]
    service.send_records(records)
    service.wait_until_committed()
    stored_values = {message.key(): message.value() for message in service.iter_messages(service.topics.changelog)}
    assert worker.read_metric("users") == 1
    assert len(stored_values[b"sann"] or b"") < MAX_STORED_VALUE_BYTES
    wait_until(lambda: worker.read_metric("records_total", result=record_type), worker.read_log)
