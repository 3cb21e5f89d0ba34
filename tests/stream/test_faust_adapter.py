"""Detects a release of Faust or aiokafka that removes a private name which the worker overrides or calls."""

import inspect

import faust
import pytest
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.producer.message_accumulator import MessageAccumulator
from faust.tables import TableManager
from faust.transport.consumer import Fetcher
from faust.transport.drivers import aiokafka as driver

# Each private name, with the library class or function whose source must still refer to it.
PRIVATE_NAMES = [
    ("_drain_messages", Fetcher),
    ("_new_consumer_thread", driver.Consumer.__mro__[1].__init__),
    ("_create_worker_consumer", driver.AIOKafkaConsumerThread._create_consumer),
    ("_ensure_consumer", driver.AIOKafkaConsumerThread),
    ("_new_consumer", faust.App),
    ("_update_channels", TableManager.on_start),
    ("_on_partitions_revoked", faust.App._new_consumer),
    ("_on_partitions_assigned", faust.App._new_consumer),
    *((name, AIOKafkaAdminClient) for name in ("_send_request", "_client")),
    *((name, AIOKafkaProducer) for name in ("_request_timeout_ms", "_message_accumulator", "_txn_manager")),
    *((name, AIOKafkaClient) for name in ("_topics", "_conns", "_bootstrap_servers", "_get_conn", "_metadata_update")),
    ("_wait_on_metadata", AIOKafkaProducer.send_batch),
    ("_batch_ttl", MessageAccumulator),
    ("_client", AIOKafkaConsumer),
    ("_coordinator.check_errors", AIOKafkaConsumer.getmany),
    ("increment_sequence_number", MessageAccumulator),
]


@pytest.mark.parametrize(("name", "library_object"), PRIVATE_NAMES, ids=[name for name, _ in PRIVATE_NAMES])
def test_library_still_uses_private_name(name, library_object):
    assert f".{name}" in inspect.getsource(library_object)
