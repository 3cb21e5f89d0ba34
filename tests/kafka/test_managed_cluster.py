"""A cluster that rejects some topic configs, and topics that were created by a third party."""

import pytest

from poiformer.devtools.broker import Broker
from poiformer.kafka.aiokafka_adapter import TopicMetadata
from poiformer.kafka.topic_validation import check_topic_configs
from poiformer.kafka.topics import Topics
from poiformer.utils.time_units import DAY_MS
from tests.faults.verifier import verify
from tests.kafka_harness import Service, to_records

KAFKA_DEFAULT_CONFIG = {"retention.ms": str(7 * DAY_MS), "retention.bytes": "-1", "max.message.bytes": "1048588"}


def test_rejected_topic_config_is_reported_and_can_be_omitted(model_directory, tmp_path, city, run_cli):
    """The broker's minimum compaction lag is two days, so it rejects the changelog's maximum lag of one day."""
    with (
        Broker(tmp_path / "kafka", settings={"log.cleaner.min.compaction.lag.ms": str(2 * DAY_MS)}) as broker,
        Service(broker.address, model_directory, tmp_path) as service,
    ):
        topics = service.topics
        arguments = [
            *("topics", "--broker", broker.address, "--group", topics.group, "--partitions", topics.partition_count),
            *("--stays-topic", topics.stays, "--visits-topic", topics.visits, "--rejected-topic", topics.rejected),
        ]
        service.create_topic(topics.visits)

        error_output = run_cli(*arguments).stderr
        assert "The broker's message is" in error_output
        assert "max.compaction.lag.ms" in error_output and "--without" in error_output

        result = run_cli(*arguments, "--without", "max.compaction.lag.ms")
        assert result.returncode == 0, result.stderr
        assert "cleanup.policy=compact" in result.stdout and "max.compaction" not in result.stdout

        service.send_records(to_records(city.unlabelled)[:100])
        service.drain_and_finalize()
        assert verify(service)["stays"] == 100
        assert f"On {topics.changelog}: an erased user's stays can remain without limit" in service.read_logs()
        assert f"On {topics.visits}: an erased user's records can remain for 14 days" in service.read_logs()
        broker.stop(0)


def list_warnings(journal_overrides):
    topics = Topics()
    configs = {name: KAFKA_DEFAULT_CONFIG | config for name, config in topics.build_configs(3).items()}
    configs[topics.journal] |= journal_overrides
    metadata = TopicMetadata(error_code=0, topic_id=1, partition_count=8, replication_factor=3)
    return check_topic_configs(topics, configs, dict.fromkeys(configs, metadata))


@pytest.mark.parametrize("overrides", [{}, {"segment.ms": "1000"}])
def test_config_that_preserves_guarantees_causes_no_warning(overrides):
    assert list_warnings(overrides) == []


@pytest.mark.parametrize(
    ("key", "value", "expected_text"),
    [
        ("retention.ms", str(DAY_MS), "lost if workers are down for 24 hours"),
        ("retention.bytes", "1000", "backlog"),
        ("min.insync.replicas", "1", "acknowledged records"),
        ("unclean.leader.election.enable", "true", "acknowledged records"),
        ("max.message.bytes", "1000", "a worker stops"),
    ],
)
def test_config_that_weakens_guarantee_causes_one_warning(key, value, expected_text):
    [warning] = list_warnings({key: value})
    assert expected_text in warning
    assert f"{key}={value}" in warning
