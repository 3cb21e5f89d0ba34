"""A Kafka cluster with production settings: three replicas of each partition, and min.insync.replicas=2."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from confluent_kafka.admin import AdminClient

from poiformer.devtools.broker import Broker
from poiformer.devtools.processes import find_free_port
from tests.kafka_harness import wait_until

BROKER_COUNT = 3
_CLUSTER_ID = "three-brokers-of-testA"


class ThreeBrokerCluster:
    """A context manager that runs the brokers. A broker's node id is its index in `brokers`."""

    def __init__(self, directory):
        controller_ports = [find_free_port() for _ in range(BROKER_COUNT)]
        voters = [f"{node_id}@127.0.0.1:{port}" for node_id, port in enumerate(controller_ports)]
        settings = {
            "controller.quorum.voters": ",".join(voters),
            "default.replication.factor": 3,
            "min.insync.replicas": 2,
            "offsets.topic.num.partitions": 3,
            "offsets.topic.replication.factor": 3,
            "transaction.state.log.num.partitions": 3,
            "transaction.state.log.replication.factor": 3,
            "transaction.state.log.min.isr": 2,
            "leader.imbalance.check.interval.seconds": 5,  # so that a restarted broker soon regains its leaderships
        }
        self.brokers = [
            Broker(directory / f"kafka-{node_id}", None, settings | {"node.id": node_id}, (), port, _CLUSTER_ID)
            for node_id, port in enumerate(controller_ports)
        ]
        self.address = self.get_bootstrap_servers()

    def __enter__(self):
        try:
            self.start_brokers()
        except BaseException:
            self.kill_brokers()
            raise
        return self

    def __exit__(self, *exc_info):
        self.kill_brokers()

    def start_brokers(self):
        # They start concurrently, because none becomes ready before the controllers have a quorum.
        with ThreadPoolExecutor() as executor:
            list(executor.map(Broker.start, self.brokers))

    def kill_brokers(self):
        for broker in self.brokers:
            broker.stop(0)

    @contextmanager
    def fail_broker(self, node_id, failure_mode):
        """Make a broker unavailable during the block. `failure_mode` is "hung" (SIGSTOP) or "killed" (SIGKILL)."""
        broker = self.brokers[node_id]
        if failure_mode == "hung":
            os.kill(broker.process.pid, signal.SIGSTOP)
        else:
            broker.stop(0)
        try:
            yield
        finally:
            if failure_mode == "hung":
                os.kill(broker.process.pid, signal.SIGCONT)
            else:
                broker.start()
        self._wait_until_replicas_are_in_sync()

    def get_bootstrap_servers(self, excluded_node_id=None):
        return ",".join(broker.address for node_id, broker in enumerate(self.brokers) if node_id != excluded_node_id)

    def create_admin_client(self, excluded_node_id=None):
        return AdminClient({"bootstrap.servers": self.get_bootstrap_servers(excluded_node_id), "log_level": 0})

    def find_coordinator(self, group):
        """Return the node id of the coordinator of the consumer group `group`."""
        admin = self.create_admin_client()  # must stay referenced until the future completes
        return admin.describe_consumer_groups([group])[group].result().coordinator.id

    def _wait_until_replicas_are_in_sync(self):
        admin = self.create_admin_client()

        def is_in_sync():
            return all(
                len(partition.isrs) == len(partition.replicas)
                for topic in admin.list_topics(timeout=30).topics.values()
                for partition in topic.partitions.values()
            )

        wait_until(is_in_sync, "all replicas to be in sync", 180)
