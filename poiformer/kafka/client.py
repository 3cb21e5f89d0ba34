"""High-level client operations for the command line and the demo: create topics, send input, and tail a topic."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from itertools import batched
from typing import Any

from poiformer.errors import TopicNotFoundError
from poiformer.kafka.admin import AdminClient
from poiformer.kafka.config import ConnectionConfig
from poiformer.kafka.producer import BatchProducer, ProducerRecord
from poiformer.kafka.provisioning import create_missing_topics, provision_topics
from poiformer.kafka.topics import DEFAULT_REPLICATION_FACTOR, Topics, compute_partition
from poiformer.schema.pings import Ping
from poiformer.schema.stays import Event
from poiformer.serialization.event_encoding import encode_event_json, encode_ping_json

_UNTHROTTLED_BATCH_SIZE = 10_000
_THROTTLED_BATCHES_PER_SECOND = 50


async def create_topics(
    connection: ConnectionConfig, topics: Topics, max_replication_factor: int = DEFAULT_REPLICATION_FACTOR
) -> int:
    """Create the missing `topics`, validate all of them, and return the changelog's replication factor."""
    async with AdminClient.connect(connection) as admin:
        metadata = await provision_topics(admin, topics, max_replication_factor)
        return metadata[topics.changelog].replication_factor


async def send_events(
    connection: ConnectionConfig,
    topics: Topics,
    events: Iterable[Event | Ping],
    records_per_second: float | None = None,
) -> int:
    """Send `events` in order, keyed by user id, to `topics.pings` if it is set and otherwise to `topics.stays`.

    Return the number of events, after the broker has acknowledged all of them.
    """
    topic = topics.pings or topics.stays
    producer = BatchProducer(connection, [topic])
    batch_size = _UNTHROTTLED_BATCH_SIZE
    if records_per_second:
        batch_size = max(int(records_per_second / _THROTTLED_BATCHES_PER_SECOND), 1)
    sent_count = 0
    async with AdminClient.connect(connection) as admin, producer.client:
        metadata = await create_missing_topics(admin, topics, [topic])
        partition_count = metadata[topic].partition_count
        start_time = time.monotonic()
        for batch in batched(events, batch_size, strict=False):
            records_by_partition: defaultdict[int, list[ProducerRecord]] = defaultdict(list)
            for event in batch:
                key = event.user_id.encode()
                value = encode_ping_json(event) if isinstance(event, Ping) else encode_event_json(event)
                records_by_partition[compute_partition(key, partition_count)].append((key, value))
            if records_per_second:
                await asyncio.sleep(start_time + sent_count / records_per_second - time.monotonic())
            for partition, records in records_by_partition.items():
                await producer.send(topic, partition, records)
            await producer.flush()
            sent_count += len(batch)
    return sent_count


async def tail_topic(
    connection: ConnectionConfig, topic: str, from_start: bool = True, follow: bool = True
) -> AsyncGenerator[list[Any]]:
    """Yield the consumer records of `topic` in batches, which may be empty. Records without a value are skipped.

    With `follow`, wait for the topic to exist and never stop. Otherwise stop at the current end offsets.
    """
    async with AdminClient.connect(connection) as admin:
        while not (partitions := await admin.list_partitions(topic)):
            if not follow:
                raise TopicNotFoundError(f"topic {topic} does not exist: has a worker run against this broker?")
            await asyncio.sleep(0.5)
        offset_ranges = await admin.fetch_offset_ranges(partitions)
        async with admin.open_consumer(topic, fetch_max_wait_ms=100) as consumer:
            consumer.assign(partitions)
            for tp in partitions:
                consumer.seek(tp, offset_ranges[tp].start if from_start else offset_ranges[tp].stop)
            while follow or any([await consumer.position(tp) < offset_ranges[tp].stop for tp in partitions]):
                records_by_partition = await consumer.getmany(timeout_ms=200)
                yield [record for records in records_by_partition.values() for record in records if record.value]
