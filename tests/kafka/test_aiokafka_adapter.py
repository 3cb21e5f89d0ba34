"""The patches of aiokafka's clients, against a real broker."""

import asyncio
import secrets
from contextlib import nullcontext

import pytest
import uvloop
from aiokafka import TopicPartition

from poiformer.kafka.aiokafka_adapter import create_admin_client, fetch_cluster_metadata
from poiformer.kafka.config import ConnectionConfig
from poiformer.kafka.producer import BatchProducer
from tests.kafka_harness import Service


def test_metadata_update_succeeds_after_undetected_connection_reset(broker):
    async def update_metadata_after_reset():
        admin = create_admin_client(ConnectionConfig.from_options(broker.address))
        await admin.start()
        await fetch_cluster_metadata(admin, [])
        [connection] = admin._client._conns.values()
        connection._read_task.cancel()  # so that aiokafka does not detect the reset before the next write
        connection._writer.transport.set_protocol(asyncio.Protocol())
        connection._writer.transport.abort()
        is_updated = await asyncio.wait_for(admin._client.force_metadata_update(), 30)
        await admin.close()
        return is_updated

    assert uvloop.run(update_metadata_after_reset())


@pytest.mark.parametrize("first_sequence", [2**31 - 4, 2**31 - 3], ids=["between batches", "within a batch"])
@pytest.mark.parametrize("is_transactional", [False, True])
def test_broker_accepts_records_after_sequence_number_wraps(broker, tmp_path, first_sequence, is_transactional):
    service = Service(broker.address, None, tmp_path)
    topic = service.topics.visits
    service.create_topic(topic, partition_count=1)

    async def send_batches():
        transactional_id = secrets.token_hex(4) if is_transactional else None
        producer = BatchProducer(ConnectionConfig.from_options(broker.address), [topic], transactional_id)
        async with producer.client as client:
            # A broker accepts any first sequence number from a producer id that it has no state for.
            client._txn_manager._sequence_numbers[TopicPartition(topic, 0)] = first_sequence
            for value in range(0, 8, 2):
                async with client.transaction() if is_transactional else nullcontext():
                    await producer.send(topic, 0, [(None, b"%d" % value), (None, b"%d" % (value + 1))])
                    await producer.flush()

    uvloop.run(send_batches())
    assert service.read_records(topic) == list(range(8))
