"""Admin and offset requests to a Kafka cluster, retried for as long as the errors are transient."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from poiformer.errors import AccessDeniedError, KafkaClusterError, PoiformerError, WorkerFencedError
from poiformer.kafka.aiokafka_adapter import (
    ClusterMetadata,
    TopicMetadata,
    create_admin_client,
    create_consumer,
    fetch_cluster_metadata,
)
from poiformer.kafka.auth import TokenUnavailableError
from poiformer.kafka.config import ConnectionConfig
from poiformer.kafka.topics import ACL_ADVICE
from poiformer.monitoring.health import STALL_TIMEOUT_S

log = logging.getLogger(__name__)

type Offsets = dict[TopicPartition, int]

_TOPIC_AUTHORIZATION_FAILED = errors.TopicAuthorizationFailedError.errno
_REQUEST_TIMEOUT_MS = 10_000
_RETRY_BACKOFF_S = 0.2
_RETRY_WARNING_DELAY_S = 10
_NO_TOPIC_IDS_MESSAGE = (
    "the cluster does not assign topic ids, which are required to detect duplicate records: use Kafka 2.8 or newer "
    "(Azure Event Hubs has none)"
)


class CommittedOffset(NamedTuple):
    offset: int
    metadata: str


class TopicCreationResult(NamedTuple):
    error_code: int  # 0 on success
    error_message: str | None


def translate_error(error: Exception) -> PoiformerError:
    """Convert an aiokafka `error` to a PoiformerError whose message says what to do."""
    if isinstance(error, errors.ProducerFenced | errors.InvalidProducerEpoch | errors.InvalidTxnState):
        return WorkerFencedError(
            "this worker is fenced: another worker has taken over its partitions. No data is lost; restart it"
        )
    if "Authorization" in repr(error):
        return AccessDeniedError(f"a Kafka request failed with {error!r}: {ACL_ADVICE}")
    return KafkaClusterError(f"a Kafka request failed with {error!r}: check the cluster, and run the command again")


async def _retry_request[Response](send_request: Callable[[], Awaitable[Response]]) -> Response:
    """Call `send_request` until it succeeds, for at most STALL_TIMEOUT_S.

    Only transient errors are retried, such as those of a leader election or a coordinator change.
    """
    start_time = time.monotonic()
    has_warned = False
    while True:
        try:
            return await send_request()
        except (errors.KafkaError, TimeoutError) as error:
            elapsed_s = time.monotonic() - start_time
            is_transient = isinstance(error, TimeoutError | errors.KafkaTimeoutError) or error.retriable
            if not is_transient or elapsed_s > STALL_TIMEOUT_S:
                raise
            if elapsed_s > _RETRY_WARNING_DELAY_S and not has_warned:
                has_warned = True
                log.warning(
                    "A Kafka request has been failing for %.0f s (%s): retrying", elapsed_s, type(error).__name__
                )
        await asyncio.sleep(_RETRY_BACKOFF_S)


class AdminClient:
    """Reads topic metadata and offsets, and creates topics. Obtain one from `connect`."""

    def __init__(self, connection: ConnectionConfig) -> None:
        self.connection = connection
        self._client = create_admin_client(connection, request_timeout_ms=_REQUEST_TIMEOUT_MS)
        self._offset_consumer = create_consumer(connection, [], request_timeout_ms=_REQUEST_TIMEOUT_MS)

    @classmethod
    @asynccontextmanager
    async def connect(cls, connection: ConnectionConfig) -> AsyncIterator[Self]:
        """Yield a connected client. A KafkaError raised in the block is converted by `translate_error`."""
        admin = cls(connection)
        try:
            await admin._start_clients()
            yield admin
        except errors.KafkaError as error:
            raise translate_error(error) from None
        finally:
            await admin._offset_consumer.stop()
            await admin._client.close()

    async def _start_clients(self) -> None:
        try:
            if self.connection.token_provider:
                # Fetch the first token here, because aiokafka would discard the cause of a failure.
                await self.connection.token_provider.token()
            await self._client.start()
            await self._offset_consumer.start()
            await asyncio.sleep(0)  # for the same reason as in `open_consumer`
        except TokenUnavailableError as error:
            raise KafkaClusterError(f"cannot obtain a SASL token for Kafka: {error}") from None
        except (errors.KafkaError, OSError, ValueError) as error:
            raise KafkaClusterError(
                f"cannot connect to Kafka at {self.connection.brokers} ({type(error).__name__}): check that the "
                "broker is running, and that --kafka-config has the TLS and SASL settings that it requires"
            ) from None

    @asynccontextmanager
    async def open_consumer(self, topic: str, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
        """Yield a started consumer that belongs to no group. The caller assigns the partitions of `topic`."""
        consumer = create_consumer(self.connection, [topic], **options)
        await consumer.start()
        try:
            # Let the consumer's tasks start: `stop` raises CancelledError if they have not.
            await asyncio.sleep(0)
            yield consumer
        finally:
            # `stop` also raises CancelledError during the backoff after a failed fetch. That is not a cancellation
            # of this task, so it must not propagate.
            await asyncio.gather(consumer.stop(), return_exceptions=True)

    async def describe_topics(self, names: Iterable[str]) -> ClusterMetadata:
        """Fetch the metadata of the topics in `names`. Topics that do not exist are omitted."""
        topic_names = list(names)
        try:
            topics, broker_count = await _retry_request(lambda: fetch_cluster_metadata(self._client, topic_names))
        except NotImplementedError:  # aiokafka raises this if the broker does not support the request version
            raise KafkaClusterError(_NO_TOPIC_IDS_MESSAGE) from None
        for name, topic in topics.items():
            if topic.error_code == _TOPIC_AUTHORIZATION_FAILED:
                raise AccessDeniedError(f"no permission to describe topic {name}: {ACL_ADVICE}")
            if topic.partition_count and not topic.topic_id:
                raise KafkaClusterError(_NO_TOPIC_IDS_MESSAGE)
        return ClusterMetadata({name: topic for name, topic in topics.items() if topic.partition_count}, broker_count)

    async def wait_for_topics(self, names: Iterable[str]) -> dict[str, TopicMetadata]:
        """Return the metadata of `names` once all exist. A new topic's metadata reaches the brokers asynchronously."""
        topic_names = list(names)

        async def send_request() -> dict[str, TopicMetadata]:
            topics, _ = await self.describe_topics(topic_names)
            if missing_names := set(topic_names) - topics.keys():
                raise errors.UnknownTopicOrPartitionError(min(missing_names))
            return topics

        return await _retry_request(send_request)

    async def create_topics(self, topics: list[NewTopic]) -> dict[str, TopicCreationResult]:
        """Return the result for each topic name. A topic's permanent error is returned, not raised."""

        async def send_request() -> dict[str, TopicCreationResult]:
            topic_errors = (await self._client.create_topics(topics)).topic_errors
            for error_class in (errors.for_code(code) for _, code, _ in topic_errors):
                if error_class.retriable:
                    raise error_class()
            return {name: TopicCreationResult(code, message) for name, code, message in topic_errors}

        return await _retry_request(send_request)

    async def fetch_topic_config(self, topic: str) -> dict[str, str] | None:
        """Return the config of `topic`, or None if the client lacks the DescribeConfigs permission."""

        async def send_request() -> dict[str, str] | None:
            [response] = await self._client.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
            [(error_code, *_, entries)] = response.resources
            if error_code and error_code != _TOPIC_AUTHORIZATION_FAILED:
                raise errors.for_code(error_code)(topic)
            return None if error_code else {name: value for name, value, *_ in entries}

        return await _retry_request(send_request)

    async def fetch_offset_ranges(self, partitions: list[TopicPartition]) -> dict[TopicPartition, range]:
        """Return each partition's offsets from the log start to the last stable offset (its first open transaction).

        Partitions that no longer exist are omitted.
        """
        existing = list(partitions)

        async def send_request() -> dict[TopicPartition, range]:
            try:
                start_offsets = await self._offset_consumer.beginning_offsets(existing) if existing else {}
                end_offsets = await self._offset_consumer.end_offsets(existing) if existing else {}
            except errors.KafkaTimeoutError:  # also the result of requesting a deleted partition
                topics, _ = await self.describe_topics({tp.topic for tp in existing})
                existing[:] = [
                    tp for tp in existing if tp.topic in topics and tp.partition < topics[tp.topic].partition_count
                ]
                raise
            return {tp: range(start_offsets[tp], end_offsets[tp]) for tp in existing}

        return await _retry_request(send_request)

    async def fetch_committed_offsets(
        self, group: str, partitions: list[TopicPartition]
    ) -> dict[TopicPartition, CommittedOffset]:
        """Return the offsets that `group` has committed. Partitions without a commit are omitted."""
        if not partitions:
            return {}
        commits = await _retry_request(lambda: self._client.list_consumer_group_offsets(group, partitions=partitions))
        return {
            tp: CommittedOffset(commit.offset, commit.metadata or "")
            for tp, commit in commits.items()
            if commit.offset >= 0
        }

    async def list_partitions(self, topic: str) -> list[TopicPartition]:
        """Return the partitions of `topic`, or an empty list if it does not exist."""
        topics, _ = await self.describe_topics([topic])
        return [TopicPartition(topic, index) for index in range(topics[topic].partition_count if topics else 0)]
