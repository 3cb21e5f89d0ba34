"""Factories for aiokafka clients that survive a hung or dead broker. All uses of aiokafka's private API are here.

An unpatched client waits 40 s for each request to a hung broker, one request after another, and asks that same broker
for new metadata. A patched client refreshes its metadata every few seconds from any broker that responds, and closes
its connections to brokers that the cluster no longer lists.
"""

import asyncio
import itertools
import random
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.producer.transaction_manager import TransactionManager
from aiokafka.protocol import api, types
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.group import JoinGroupRequest

from poiformer.kafka.config import ConnectionConfig
from poiformer.monitoring.health import STALL_TIMEOUT_S

_RESPONSE_TIMEOUT_S = 5  # for connecting and for metadata requests, which a healthy broker answers immediately
_METADATA_MAX_AGE_MS = 5000
_OUTAGE_TIMEOUT_S = STALL_TIMEOUT_S + 60  # longer, so that the worker's watchdog fires first and reports the cause
_INITIAL_BOOTSTRAP_ATTEMPTS = 3  # more than one, because an address may resolve to several brokers
_METADATA_UPDATE_ATTEMPTS = 3
# uvloop raises RuntimeError on a write to a connection that was reset. aiokafka expects an OSError, so its metadata
# refresh task would end silently.
_CONNECTION_ERRORS = (TimeoutError, RuntimeError)


class TopicMetadata(NamedTuple):
    error_code: int
    topic_id: int  # 63 bits of the topic's UUID, which changes if it is recreated; 0 if the cluster assigns none
    partition_count: int
    replication_factor: int  # the minimum over the partitions


class ClusterMetadata(NamedTuple):
    topics: dict[str, TopicMetadata]
    live_broker_count: int


class GroupMaxSizeReachedError(errors.KafkaError):  # type: ignore[misc]
    """A protocol error for which aiokafka has no class."""

    errno = 81


def create_producer(connection: ConnectionConfig, topics: list[str], **options: Any) -> AIOKafkaProducer:
    """Create a producer that tracks the metadata of `topics`. `options` are passed to AIOKafkaProducer."""
    producer = AIOKafkaProducer(
        **connection.get_client_options(),
        **options,
        metadata_max_age_ms=_METADATA_MAX_AGE_MS,
        # A long timeout is safe: the partition's next owner ends an open transaction when it starts.
        transaction_timeout_ms=int(1000 * _OUTAGE_TIMEOUT_S),
    )
    # By default a batch expires once its partition has had no leader for one request timeout.
    producer._request_timeout_ms = 1000 * _OUTAGE_TIMEOUT_S
    producer._message_accumulator._batch_ttl = _OUTAGE_TIMEOUT_S
    if producer._txn_manager:
        producer._txn_manager.__class__ = _PatchedTransactionManager
    _patch_client(producer.client, connection, topics)
    return producer


def create_consumer(connection: ConnectionConfig, topics: list[str], **options: Any) -> AIOKafkaConsumer:
    """Create a read_committed consumer without auto-commit. It tracks `topics`, but does not subscribe."""
    consumer = AIOKafkaConsumer(
        **connection.get_client_options(),
        **options,
        isolation_level="read_committed",
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        metadata_max_age_ms=_METADATA_MAX_AGE_MS,
    )
    _patch_client(consumer._client, connection, topics)
    return consumer


def create_admin_client(connection: ConnectionConfig, **options: Any) -> AIOKafkaAdminClient:
    admin = AIOKafkaAdminClient(**connection.get_client_options(), **options, metadata_max_age_ms=_METADATA_MAX_AGE_MS)
    _patch_client(admin._client, connection, [])
    return admin


def check_group_errors(consumer: AIOKafkaConsumer) -> None:
    """Raise a permanent error of the group coordinator, such as a refused join. A transient one is retried.

    aiokafka reports these errors only from a fetch, and does not try to join again until it has reported them.
    """
    try:
        if consumer._coordinator:  # None until the consumer has started
            consumer._coordinator.check_errors()
    except errors.KafkaError as error:
        # aiokafka raises a bare KafkaError for the two codes below, so only the response identifies them.
        error_code = consumer._client.join_error_code
        if error_code == GroupMaxSizeReachedError.errno:
            raise GroupMaxSizeReachedError() from None
        if not error.retriable and error_code != errors.RebalanceInProgressError.errno:
            raise


async def fetch_cluster_metadata(admin: AIOKafkaAdminClient, topic_names: list[str]) -> ClusterMetadata:
    """Fetch the metadata of `topic_names`, without triggering automatic topic creation.

    A topic that does not exist has an error code and no partitions.
    """
    response = await admin._send_request(_MetadataRequest(topic_names))
    topics = {}
    for error_code, name, topic_uuid, _, partitions, *_ in response.topics:
        replication_factor = min((len(replicas) for _, _, _, _, replicas, *_ in partitions), default=0)
        topics[name] = TopicMetadata(error_code, topic_uuid >> 65, len(partitions), replication_factor)
    return ClusterMetadata(topics, len(response.brokers))


class _PatchedTransactionManager(TransactionManager):  # type: ignore[misc]
    def increment_sequence_number(self, tp: TopicPartition, increment: int) -> None:
        """Wrap from 2^31 - 1 to 0, as Kafka's DefaultRecordBatch.incrementSequence does. aiokafka wraps to -2^31."""
        self._sequence_numbers[tp] = (self._sequence_numbers[tp] + increment) % 2**31


def _patch_client(client: Any, connection: ConnectionConfig, topics: list[str]) -> None:
    client.__class__ = _PatchedClient  # aiokafka's producer, consumer and admin client accept no client argument
    client.connection_config = connection
    client._topics = set(topics)
    client.cluster.add_listener(client.on_metadata_update)


class _PatchedClient(AIOKafkaClient):  # type: ignore[misc]
    connection_config: ConnectionConfig
    join_error_code = 0  # of the last JoinGroup response

    def on_metadata_update(self, cluster: Any) -> None:
        """Record the addresses of the live brokers, and close the connections to all other brokers."""
        addresses = {broker.nodeId: f"[{broker.host}]:{broker.port}" for broker in cluster.brokers()}
        self.connection_config.live_brokers[:] = addresses.values()
        for (node_id, _), connection in list(self._conns.items()):
            if node_id not in addresses:
                connection.close()  # fails its in-flight requests, which are then retried on the new leaders

    async def close(self) -> None:
        """Abort the connections: a graceful TLS shutdown waits 30 s for a close_notify that the broker may not send.

        Producers and consumers call this only after their last request has been answered.
        """
        for connection in list(self._conns.values()):
            if connection._writer is not None:
                connection._writer.transport.abort()
        await super().close()

    async def bootstrap(self) -> None:
        await self._connect_to_any_broker()
        if self._topics:
            await self.force_metadata_update()

    async def _connect_to_any_broker(self) -> None:
        """Bootstrap from the last known live brokers in random order, and then from the configured addresses.

        The first client of a ConnectionConfig fails fast, because the address may be wrong. Once the cluster has
        responded, clients retry for up to _OUTAGE_TIMEOUT_S.
        """
        async with asyncio.timeout(_OUTAGE_TIMEOUT_S):
            for attempt in itertools.count(1):
                live_brokers = list(self.connection_config.live_brokers)
                configured_brokers = self.connection_config.brokers.split(",")
                for address in [*random.sample(live_brokers, len(live_brokers)), *configured_brokers]:
                    self._bootstrap_servers = address
                    with suppress(errors.KafkaConnectionError, *_CONNECTION_ERRORS):
                        async with asyncio.timeout(_RESPONSE_TIMEOUT_S):
                            await super().bootstrap()
                            return
                if not live_brokers and attempt == _INITIAL_BOOTSTRAP_ATTEMPTS:
                    raise errors.KafkaConnectionError(f"no broker responded in {attempt} attempts")
                await asyncio.sleep(0.2)

    async def _get_conn(self, node_id: int, **options: Any) -> Any:
        connection = self._conns.get((node_id, options.get("group", 0)))
        if connection and connection.connected():
            if not connection._writer.is_closing():
                return connection
            connection.close()  # the broker has reset it, and aiokafka has not detected that yet
        with suppress(*_CONNECTION_ERRORS):
            async with asyncio.timeout(_RESPONSE_TIMEOUT_S):
                return await super()._get_conn(node_id, **options)
        self.force_metadata_update()
        return None

    async def _metadata_update(self, cluster: Any, topics: Any) -> bool:
        for _ in range(_METADATA_UPDATE_ATTEMPTS):  # each attempt starts with a random broker
            with suppress(*_CONNECTION_ERRORS):
                async with asyncio.timeout(_RESPONSE_TIMEOUT_S):
                    if await super()._metadata_update(cluster, topics or _EmptyTopicList()):
                        return True
                await asyncio.sleep(0.1)  # back off here, because the callers retry immediately
                break
        return False

    async def _wait_on_metadata(self, topic: str) -> Any:
        """Wait for a successful metadata update first, so that an outage is not reported as a missing topic."""
        while self.cluster.partitions_for_topic(topic) is None and not await self.force_metadata_update():
            pass
        return await super()._wait_on_metadata(topic)

    async def coordinator_lookup(self, *arguments: Any) -> Any:
        try:
            return await super().coordinator_lookup(*arguments)
        except errors.KafkaError as error:
            # A producer treats a connection error from this call as fatal, but retries after NodeNotReadyError.
            raise errors.NodeNotReadyError() if error.retriable else error from None

    async def send(self, node_id: int, request: Any, **options: Any) -> Any:
        response = await super().send(node_id, request, **options)
        if isinstance(request, JoinGroupRequest):
            self.join_error_code = response.error_code
        # aiokafka ignores this error code, and so reports a coordinator change as a group without committed offsets.
        if isinstance(request, OffsetFetchRequest) and (error_code := getattr(response, "error_code", 0)):
            raise errors.for_code(error_code)()
        return response


class _EmptyTopicList(list[str]):
    """A list that is truthy even when empty. Given a falsy one, aiokafka fetches the metadata of every topic."""

    def __bool__(self) -> bool:
        return True


# Version 10 of the Metadata API, which introduced topic ids. aiokafka implements only versions up to 5.


class _Uuid(types.AbstractType[int]):  # type: ignore[misc]
    @classmethod
    def encode(cls, value: int) -> bytes:
        return value.to_bytes(16)

    @classmethod
    def decode(cls, data: BytesIO) -> int:
        return int.from_bytes(data.read(16))


_STRING = types.CompactString("utf-8")
_NODE_IDS = types.CompactArray(types.Int32)
_build_array = partial(types.CompactArray, tagged_fields=())
_build_schema = partial(types.Schema, tagged_fields=())


class _MetadataResponseV10(api.Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    _BROKER_FIELDS = (("id", types.Int32), ("host", _STRING), ("port", types.Int32), ("rack", _STRING))
    _PARTITION_FIELDS = (
        ("error_code", types.Int16),
        ("index", types.Int32),
        ("leader", types.Int32),
        ("epoch", types.Int32),
        ("replicas", _NODE_IDS),
        ("in_sync", _NODE_IDS),
        ("offline", _NODE_IDS),
    )
    _TOPIC_FIELDS = (
        ("error_code", types.Int16),
        ("name", _STRING),
        ("id", _Uuid),
        ("internal", types.Boolean),
        ("partitions", _build_array(*_PARTITION_FIELDS)),
        ("operations", types.Int32),
    )
    SCHEMA = _build_schema(
        ("throttle_ms", types.Int32),
        ("brokers", _build_array(*_BROKER_FIELDS)),
        ("cluster_id", _STRING),
        ("controller", types.Int32),
        ("topics", _build_array(*_TOPIC_FIELDS)),
        ("operations", types.Int32),
    )


class _MetadataRequestV10(api.RequestStruct):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _MetadataResponseV10
    SCHEMA = _build_schema(
        ("topics", _build_array(("id", _Uuid), ("name", _STRING))),
        ("create", types.Boolean),
        ("cluster_operations", types.Boolean),
        ("topic_operations", types.Boolean),
    )


class _MetadataRequest(api.Request[_MetadataRequestV10]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topic_names: list[str]) -> None:
        self._names = topic_names

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class([(0, name) for name in self._names], False, False, False)
