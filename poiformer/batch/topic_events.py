"""Reads the input topics from start to end with the worker's parsing rules, for `refresh --broker`."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poiformer.errors import InvalidRecordError, TopicNotFoundError
from poiformer.ingest.event_validation import ValidationContext
from poiformer.ingest.field_mapping import FieldMap
from poiformer.ingest.timestamps import TimeFormat
from poiformer.ingest.version_order import LOG_APPEND_TIME, PINGS_TOPIC_FLAG, RecordOrigin
from poiformer.kafka.admin import AdminClient
from poiformer.kafka.client import tail_topic
from poiformer.kafka.config import ConnectionConfig
from poiformer.kafka.topics import Topics
from poiformer.model.rolled_back_offsets import RolledBackRange
from poiformer.schema.pings import PING_FIELDS
from poiformer.schema.stays import EVENT_FIELDS, Erasure, Event, Withdrawal
from poiformer.serialization.serde import Serde
from poiformer.utils.time_units import get_current_time_ms

type Offsets = dict[int, dict[int, int]]  # by topic id and then by partition

# The lower bound on a record's append time if only the producer's timestamp is known, as for a worker's backlog.
_BACKLOG_MIN_APPEND_TIME_MS = 1


class TopicRecord(NamedTuple):
    event: Event
    origin: RecordOrigin
    monotonic_timestamp_ms: int  # the running maximum of the partition's timestamps, each capped at the read time
    offset: int
    is_new: bool  # whether the previous refresh ended before this offset


@dataclass
class TopicReader:
    """Yields batches of the events on the stays topic, and of the erasures on the pings topic.

    Iteration fills in `end_offsets` and `rejection_counts`.
    """

    connection: ConnectionConfig
    topics: Topics
    columns: Mapping[str, str]  # the --column overrides
    time_format: TimeFormat
    previous_end_offsets: Offsets  # `end_offsets` of the previous refresh
    rolled_back_ranges: Sequence[RolledBackRange] = ()  # in these, only withdrawals and erasures are yielded
    user_id: str | None = None  # of records that name no user
    end_offsets: Offsets = field(default_factory=dict)  # one past the last offset read
    rejection_counts: Counter[str] = field(default_factory=Counter)  # of new records on the stays topic, by reason

    def __iter__(self) -> Iterator[list[TopicRecord]]:
        with asyncio.Runner() as runner:
            batches = self._read_batches()

            async def fetch_next_batch() -> list[TopicRecord] | None:
                return await anext(batches, None)

            while (batch := runner.run(fetch_next_batch())) is not None:
                yield batch

    async def _read_batches(self) -> AsyncIterator[list[TopicRecord]]:
        serde = await Serde.from_config(self.connection)
        async with AdminClient.connect(self.connection) as admin:
            metadata_by_topic, _ = await admin.describe_topics(self.topics.inputs)
        for topic in self.topics.inputs:
            if topic not in metadata_by_topic:
                raise TopicNotFoundError(
                    f"there is no topic {topic}: give refresh the same --stays-topic and --pings-topic as the workers"
                )
            async for batch in self._read_topic(topic, metadata_by_topic[topic].topic_id, serde):
                yield batch

    async def _read_topic(self, topic: str, topic_id: int, serde: Serde) -> AsyncIterator[list[TopicRecord]]:
        is_pings_topic = topic == self.topics.pings
        field_map = FieldMap(PING_FIELDS if is_pings_topic else EVENT_FIELDS, self.columns)
        previous_end_offsets = self.previous_end_offsets.get(topic_id, {})
        end_offsets = self.end_offsets[topic_id] = dict(previous_end_offsets)
        max_timestamps_ms: dict[int, int] = {}  # by partition
        async for records in tail_topic(self.connection, topic, follow=False):
            if serde.deserializer:
                await serde.deserializer.wait_for_schemas(records)
            batch = []
            ingestion_time_ms = get_current_time_ms()
            context = ValidationContext(ingestion_time_ms, self.time_format, self.user_id)
            for record, event in zip(records, serde.read_events(records, field_map, context), strict=True):
                partition = record.partition
                is_new = record.offset >= previous_end_offsets.get(partition, 0)
                end_offsets[partition] = max(end_offsets.get(partition, 0), record.offset + 1)
                timestamp_ms = max(max_timestamps_ms.get(partition, 0), min(record.timestamp, ingestion_time_ms))
                max_timestamps_ms[partition] = timestamp_ms
                is_rolled_back = self._is_rolled_back(topic_id, partition, record.offset)
                if isinstance(event, InvalidRecordError):
                    self.rejection_counts[event.reason] += is_new and not is_pings_topic and not is_rolled_back
                    continue
                if is_rolled_back and not isinstance(event, Withdrawal | Erasure):
                    continue
                if isinstance(event, Erasure if is_pings_topic else Event):
                    origin = RecordOrigin(
                        partition | PINGS_TOPIC_FLAG if is_pings_topic else partition,
                        record.timestamp,
                        None if record.timestamp_type == LOG_APPEND_TIME else _BACKLOG_MIN_APPEND_TIME_MS,
                        ingestion_time_ms,
                    )
                    batch.append(TopicRecord(event, origin, timestamp_ms, record.offset, is_new))
            yield batch

    def _is_rolled_back(self, topic_id: int, partition: int, offset: int) -> bool:
        return any(
            (offsets.topic_id, offsets.partition) == (topic_id, partition) and offsets.start <= offset < offsets.stop
            for offsets in self.rolled_back_ranges
        )
