"""Workers handle topics that are written transactionally, truncated, recreated, resized or misconfigured."""

import shutil
import signal
import time
from itertools import batched

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions

from tests.faults import fault_injection
from tests.faults.verifier import verify
from tests.kafka_harness import to_records, wait_until
from tests.stream.helpers import delete_topic_records, enable_eager_compaction, roll_changelog_segment


@pytest.fixture
def records(city):
    return to_records(city.unlabelled)[:2400]


def delete_topic(service, topic):
    service.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in service.admin.list_topics(timeout=5).topics, f"the deletion of {topic}")


def collect_stay_keys(records):
    return {(record["user_id"], record["stay_id"]) for record in records}


def read_finalized_stay_keys(service):
    return collect_stay_keys(visit for visit in service.wait_for_visits() if visit["status"] == "final")


def process_records(service, records):
    """Run a worker until it has committed `records`."""
    worker = service.start_worker().wait_until_ready()
    service.send_records(records)
    service.wait_until_committed()
    worker.stop()


def test_transactional_input_is_read_across_offset_gaps_without_aborted_stays(service, records):
    service.create_stays_topic()
    producer = Producer(service.client_config | {"transactional.id": service.topics.group})
    producer.init_transactions(30)
    service.start_worker().wait_until_ready()
    aborted_records = [record | {"user_id": "aborted"} for record in records[:20]]
    for batch in batched(records, 400, strict=False):
        producer.begin_transaction()
        service.send_records(batch, producer=producer)
        producer.commit_transaction()
        producer.begin_transaction()
        service.send_records(aborted_records, producer=producer)
        producer.abort_transaction()
    service.drain_and_finalize()
    assert verify(service)["stays"] == len(records)


def test_unkeyed_stays_across_partitions_all_get_visits(service, records):
    service.create_stays_topic(5)
    service.start_worker().wait_until_ready()
    producer = Producer(service.client_config | {"sticky.partitioning.linger.ms": 0})
    service.send_records(records, keyed=False, producer=producer)
    service.drain_and_finalize()
    # Kafka defines no order across partitions, so the context of a stay can vary.
    assert verify(service, same_as_attribute=False)["stays"] == len(records)


def test_input_truncated_while_worker_is_stopped_is_counted_and_skipped(service, records):
    service.create_stays_topic(1)
    process_records(service, records[:100])
    service.send_records(records[100:])
    delete_topic_records(service, service.topics.stays, 300)
    worker = service.start_worker().wait_until_ready()
    assert worker.read_metric("trimmed_offsets_total") == 200
    service.drain_and_finalize()
    assert read_finalized_stay_keys(service) == collect_stay_keys(records[:100] + records[300:])


def test_input_truncated_while_worker_runs_is_counted_and_skipped(service, records):
    service.create_stays_topic(1)
    worker = service.start_worker("--session-timeout", "30s").wait_until_ready()
    worker.send_signal(signal.SIGSTOP)
    time.sleep(0.3)  # so that its outstanding fetch returns no records
    service.send_records(records[:300])
    delete_topic_records(service, service.topics.stays, 200)
    worker.send_signal(signal.SIGCONT)
    service.wait_until_committed()
    assert worker.read_metric("trimmed_offsets_total") == 200
    assert worker.read_metric("records_total") == 100


@pytest.mark.parametrize("is_worker_running", [False, True])
def test_recreated_input_topic_is_read_from_beginning(service, records, is_worker_running):
    worker = service.start_worker().wait_until_ready()
    service.send_records(records[:400])
    service.wait_until_committed()
    if not is_worker_running:
        worker.stop()
    delete_topic(service, service.topics.stays)
    service.create_stays_topic(2)
    service.send_records(records[400:])  # enough for the new end offsets to exceed the committed ones
    service.drain_and_finalize()
    assert read_finalized_stay_keys(service) == collect_stay_keys(records)


def test_partitions_added_to_input_topic_are_consumed(service, records):
    service.start_worker().wait_until_ready()
    service.send_records(records[:1000])
    service.wait_until_committed()
    service.admin.create_partitions([NewPartitions(service.topics.stays, 5)])[service.topics.stays].result()
    wait_until(lambda: len(service.fetch_offsets(service.topics.stays)) == 5, "the new partitions")
    service.send_records(records[1000:], producer=Producer(service.client_config))
    service.drain_and_finalize()
    verify(service)


def test_changed_partition_count_fails_with_advice(service):
    service.start_worker().wait_until_ready().stop()
    worker = service.start_worker("--partitions", "3")
    assert worker.wait_for_exit() == 1
    assert "pass --partitions 2" in worker.read_log()


def test_backlog_does_not_finalize_stays_early(service, records):
    service.send_records(records)
    worker = service.start_worker("--finalize-after", "1ms", "--batch-size", "4").wait_until_ready()
    service.wait_until_committed()
    wait_until(lambda: worker.read_metric("visits_total", status="final") == len(records), worker.read_log)
    verify(service)


def test_state_is_restored_from_compacted_changelog(service, records):
    worker = service.start_worker().wait_until_ready()
    enable_eager_compaction(service)
    for batch in batched(records[:1800], 600, strict=True):
        service.send_records(batch)
        service.wait_until_committed()

    def is_compacted():
        roll_changelog_segment(service)
        all_keys = (message.key() for message in service.iter_messages(service.topics.changelog))
        user_keys = [key for key in all_keys if key.startswith(b"ru")]  # the trajectories of the city's users
        return user_keys and len(user_keys) == len(set(user_keys))

    wait_until(is_compacted, "the compaction of the changelog")
    worker.stop()
    shutil.rmtree(service.data_directory)
    service.send_records(records[1800:])
    service.drain_and_finalize()
    assert verify(service)["repeats"] == 0


def test_deleted_changelog_is_rebuilt_from_journal(service, records):
    process_records(service, records[:1200])
    delete_topic(service, service.topics.changelog)  # RocksDB's changelog offset is then beyond the topic's end
    service.send_records(records[1200:])
    service.drain_and_finalize()
    verify(service)


def test_deleted_changelog_with_truncated_journal_fails_with_advice(service, records):
    process_records(service, records)
    delete_topic(service, service.topics.changelog)
    delete_topic_records(service, service.topics.journal)
    worker = service.start_worker()
    assert worker.wait_for_exit() == 1
    assert "another --group" in worker.read_log()


def test_corrupt_rocksdb_is_restored_from_changelog(service, records):
    process_records(service, records[:1200])
    sst_paths = list(service.data_directory.glob("*/*/partition-*/*.sst"))
    assert sst_paths
    for path in sst_paths:
        path.write_bytes(path.read_bytes()[:1000])
    service.send_records(records[1200:])
    service.drain_and_finalize()
    assert verify(service)["repeats"] == 0


@pytest.mark.parametrize(
    ("topic", "policy"), [("changelog", "delete"), ("changelog", "compact,delete"), ("journal", "compact")]
)
def test_cleanup_policy_that_would_lose_records_fails_with_advice(service, topic, policy):
    service.create_topic(getattr(service.topics, topic), config={"cleanup.policy": policy})
    worker = service.start_worker()
    assert worker.wait_for_exit() == 1
    assert f"cleanup.policy={policy}," in worker.read_log()
    assert "set cleanup" in worker.read_log()


def test_topics_command_prints_three_replicas_for_each_topic(run_cli):
    commands = [line for line in run_cli("topics").stdout.splitlines() if line.startswith("kafka-topics.sh")]
    assert len(commands) == 5
    assert all("--replication-factor 3" in command and "min.insync.replicas=2" in command for command in commands)


def test_not_coordinator_error_is_not_treated_as_missing_offsets(service, records):
    process_records(service, records[:500])
    worker = service.start_worker(fault=fault_injection.inject_coordinator_errors).wait_until_ready()
    service.send_records(records[500:600])
    service.wait_until_committed()
    assert worker.read_metric("records_total") == 100
