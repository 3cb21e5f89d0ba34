"""A worker that cannot make progress exits with the reason, and no input record causes such a stall."""

import ctypes
import os
import signal
from functools import partial

import pytest
from confluent_kafka import Consumer

from poiformer.devtools.broker import Broker
from poiformer.monitoring import health
from poiformer.serialization.serde import Serde
from tests.geometries import COSTLY_SHAPES, convert_to_degrees, make_nested_wkb, make_nested_wkt
from tests.kafka_harness import Service, wait_until

STAY = {"user_id": "u", "lat": 40.0, "lon": -75.0, "arrival": "2024-05-06T12:00:00Z"}


def block_on_first_record(stall_timeout_s=health.STALL_TIMEOUT_S):
    """Make the worker's event loop block in a C call that holds the GIL and that signals do not interrupt."""

    def deadlock(*arguments):
        libc = ctypes.PyDLL(None)
        mutex = ctypes.create_string_buffer(64)
        os.write(1, b"blocked\n")
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)

    health.STALL_TIMEOUT_S = stall_timeout_s
    Serde.deserialize = deadlock


def shorten_stall_timeout():
    health.STALL_TIMEOUT_S = 15


def wait_for_error_line(worker):
    """Return the only error line of `worker`, which must exit with status 1 and without a traceback."""
    assert worker.wait_for_exit() == 1
    assert "Traceback" not in worker.read_log()
    [line] = [line for line in worker.read_log().splitlines() if line.startswith("error: ")]
    return line


def test_expensive_geometries_on_both_topics_are_processed_or_rejected(service):
    worker = service.add_pings_topic().start_worker().wait_until_ready()
    valid_geometries = [convert_to_degrees(make_shape(1000)).wkb_hex for make_shape in COSTLY_SHAPES.values()]
    geometries = [*valid_geometries, make_nested_wkt(3000), make_nested_wkb(3000).hex()]
    for time_field in ("arrival", "time"):
        service.send_records(
            {"user_id": f"{time_field}-{index}", "geometry": geometry, time_field: STAY["arrival"]}
            for index, geometry in enumerate(geometries)
        )
    service.wait_until_committed()
    assert len({visit["user_id"] for visit in service.wait_for_visits()}) == len(valid_geometries)
    assert worker.read_metric("records_total", result="ping") == len(valid_geometries)
    assert worker.read_metric("rejections_total", reason="too_deep") == 4


def test_worker_blocked_with_gil_exits_after_stall_timeout(service):
    service.send_records([STAY])
    line = wait_for_error_line(service.start_worker(fault=partial(block_on_first_record, 15)))
    assert "no progress for 15 s: the event loop has been blocked" in line


def test_worker_blocked_with_gil_exits_on_sigterm_and_loses_nothing(service):
    service.send_records([STAY])
    worker = service.start_worker(fault=block_on_first_record)
    wait_until(lambda: "blocked" in worker.read_log(), worker.read_log)
    worker.send_signal(signal.SIGTERM)
    assert "did not stop within" in wait_for_error_line(worker)
    service.start_worker()
    assert service.wait_for_visits(1)[0]["user_id"] == "u"


@pytest.fixture(scope="module")
def strict_broker(tmp_path_factory):
    """A broker with Kafka's default minimum session timeout, which allows one member in each group."""
    settings = {"group.min.session.timeout.ms": "6000", "group.max.size": "1"}
    with Broker(tmp_path_factory.mktemp("kafka"), settings=settings) as broker:
        yield broker
        broker.stop(0)


@pytest.fixture
def strict_service(strict_broker, model_directory, tmp_path):
    with Service(strict_broker.address, model_directory, tmp_path) as service:
        yield service


@pytest.mark.xdist_group("strict broker")
def test_worker_exits_after_stall_timeout_when_broker_hangs(strict_broker, strict_service):
    worker = strict_service.start_worker("--session-timeout", "6s", fault=shorten_stall_timeout).wait_until_ready()
    strict_broker.process.send_signal(signal.SIGSTOP)
    try:
        assert "no progress for 15 s: is Kafka reachable?" in wait_for_error_line(worker)
    finally:
        strict_broker.process.send_signal(signal.SIGCONT)


@pytest.mark.xdist_group("strict broker")
def test_session_timeout_below_broker_minimum_is_reported(strict_service):
    line = wait_for_error_line(strict_service.start_worker("--session-timeout", "5s"))
    assert "--session-timeout 5s is outside the broker's range" in line


@pytest.mark.xdist_group("strict broker")
def test_full_consumer_group_is_reported(strict_service):
    strict_service.start_worker("--session-timeout", "6s").wait_until_ready()
    assert "group.max.size" in wait_for_error_line(strict_service.start_worker("--session-timeout", "6s"))


def test_group_with_foreign_consumer_is_reported(service):
    service.create_stays_topic()
    consumer = Consumer(service.client_config | {"group.id": service.topics.group})
    try:
        consumer.subscribe([service.topics.stays])
        wait_until(lambda: consumer.poll(0.1) or consumer.assignment(), "the other consumer to join")
        assert "members that are not poiformer workers" in wait_for_error_line(service.start_worker())
    finally:
        consumer.close()
