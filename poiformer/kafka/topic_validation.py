"""Warnings for topic configs that weaken the guarantees of durability or erasure."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from poiformer.kafka.aiokafka_adapter import TopicMetadata
from poiformer.kafka.producer import MAX_BATCH_BYTES
from poiformer.kafka.topics import Topics
from poiformer.utils.time_units import DAY_MS, HOUR_MS

# Kafka reports "no limit" as the largest 64-bit integer. Any value from this one on counts as unlimited.
_UNLIMITED_THRESHOLD = 100 * 365 * DAY_MS


def check_topic_configs(
    topics: Topics, configs: Mapping[str, Mapping[str, str]], metadata: Mapping[str, TopicMetadata]
) -> list[str]:
    """Return one message for each distinct warning, with the topics it applies to. Both mappings are by topic name."""
    names_by_warning: defaultdict[str, list[str]] = defaultdict(list)
    for name, config in configs.items():
        for warning in _iter_warnings(topics, name, config, metadata[name].replication_factor):
            names_by_warning[warning].append(name)
    return [f"On {', '.join(names)}: {warning}" for warning, names in names_by_warning.items()]


def _iter_warnings(topics: Topics, name: str, config: Mapping[str, str], replication_factor: int) -> Iterator[str]:
    def get_limit(key: str) -> float:
        """Return infinity if the value is unlimited, or if `key` is absent: a managed service may not expose it."""
        value = int(config.get(key) or -1)
        return value if 0 <= value < _UNLIMITED_THRESHOLD else math.inf

    def format_warning(consequence: str, *keys: str) -> str:
        causes = " and ".join(f"{key}={config.get(key, 'unknown')}" for key in keys)
        return f"{consequence} ({causes})"

    if name == topics.changelog:
        compaction_lag_ms = get_limit("max.compaction.lag.ms")
        if compaction_lag_ms > DAY_MS:
            consequence = f"an erased user's stays can remain {_format_duration(compaction_lag_ms)}, not one day"
            yield format_warning(consequence, "max.compaction.lag.ms")
    else:
        retention_ms = get_limit("retention.ms")
        max_record_age_ms = retention_ms + get_limit("segment.ms")
        # Erasing records from an input topic is the responsibility of the topic's owner.
        if max_record_age_ms > 8 * DAY_MS and name not in topics.inputs:
            consequence = f"an erased user's records can remain {_format_duration(max_record_age_ms)}, not eight days"
            yield format_warning(consequence, "retention.ms", "segment.ms")
        if name in (*topics.inputs, topics.journal):
            if retention_ms < 7 * DAY_MS:
                consequence = f"records are lost if workers are down {_format_duration(retention_ms)}, not seven days"
                yield format_warning(consequence, "retention.ms")
            if int(config.get("retention.bytes") or -1) >= 0:
                yield format_warning("records are lost if a partition's backlog exceeds its limit", "retention.bytes")
    if config.get("unclean.leader.election.enable") == "true":
        yield format_warning("acknowledged records can be lost when a broker fails", "unclean.leader.election.enable")
    elif replication_factor >= 3 and get_limit("min.insync.replicas") < 2:
        yield format_warning("acknowledged records can be lost when a broker fails", "min.insync.replicas")
    if name not in topics.inputs and get_limit("max.message.bytes") < MAX_BATCH_BYTES:
        yield format_warning(f"a worker stops if a batch of {MAX_BATCH_BYTES:,} bytes is rejected", "max.message.bytes")


def _format_duration(duration_ms: float) -> str:
    if math.isinf(duration_ms):
        return "without limit"
    if duration_ms >= 2 * DAY_MS:
        return f"for {duration_ms / DAY_MS:.0f} days"
    return f"for {duration_ms / HOUR_MS:.3g} hours"
