"""Workers survive brokers that hang or are killed, in a cluster of three."""

import shutil
import time

import pytest
from confluent_kafka.admin import ConfigResource

from tests.faults import fault_injection
from tests.faults.three_brokers import ThreeBrokerCluster
from tests.faults.verifier import verify
from tests.kafka_harness import Service, to_records, wait_until

pytestmark = pytest.mark.xdist_group("three brokers")
DEFAULT_SESSION_TIMEOUT = ("--session-timeout", "30s")  # the product's default, which the harness overrides
MAX_RECOVERY_S = 60
# Longer than aiokafka's default request timeout (40 s) plus the pause of `delay_restore` (3 s). In a shorter outage,
# aiokafka's own retries would let the test pass.
CLUSTER_OUTAGE_S = 45


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ThreeBrokerCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def service(cluster, model_directory, tmp_path):
    with Service(cluster.address, model_directory, tmp_path, partition_count=8) as service:
        service.create_stays_topic(3)
        yield service


@pytest.fixture
def records(city):
    return to_records(city.unlabelled)[:3000]


def send_after_failover(cluster, failed_node_id, service, records):
    """Send `records` once the cluster has fenced the failed broker, so that the test's producer is not affected."""
    admin = cluster.create_admin_client(failed_node_id)
    wait_until(lambda: failed_node_id not in admin.list_topics(timeout=30).brokers, "the leader elections")
    service.send_records(records, producer=service.create_producer(cluster.get_bootstrap_servers(failed_node_id)))


def count_provisional_visits(*workers):
    return sum(worker.read_metric("visits_total", status="provisional") for worker in workers)


def test_worker_recovers_and_new_worker_starts_while_coordinator_hangs(cluster, service, records):
    first_worker = service.start_worker(*DEFAULT_SESSION_TIMEOUT).wait_until_ready()
    service.send_records(records[:1000])
    wait_until(lambda: count_provisional_visits(first_worker), first_worker.read_log)
    node_id = cluster.find_coordinator(service.topics.group)
    healthy_servers = cluster.get_bootstrap_servers(excluded_node_id=node_id)
    with cluster.fail_broker(node_id, "hung"):
        deadline = time.monotonic() + MAX_RECOVERY_S
        send_after_failover(cluster, node_id, service, records[1000:2000])
        remaining_s = deadline - time.monotonic()
        wait_until(lambda: count_provisional_visits(first_worker) == 2000, first_worker.read_log, remaining_s)
        # Visits are sent before their checkpoint, whose producers may still be waiting for the hung broker.
        service.client_config = service.client_config | {"bootstrap.servers": healthy_servers}
        service.wait_until_committed()
        first_worker.stop()
        shutil.rmtree(service.data_directory)

        hung_broker_first = f"{cluster.brokers[node_id].address},{healthy_servers}"
        second_worker = service.start_worker(*DEFAULT_SESSION_TIMEOUT, "--broker", hung_broker_first).wait_until_ready()
        send_after_failover(cluster, node_id, service, records[2000:])
        wait_until(lambda: count_provisional_visits(second_worker) == 1000, second_worker.read_log)
    service.drain_and_finalize()
    assert verify(service)["repeats"] == 0


def test_workers_survive_killed_coordinator_and_apply_each_stay_once(cluster, service, records):
    workers = [service.start_worker(*DEFAULT_SESSION_TIMEOUT) for _ in range(2)]
    service.send_records(records[:1000])
    wait_until(
        lambda: all(map(count_provisional_visits, workers)) or count_provisional_visits(*workers) == 1000,
        service.read_logs,
    )
    node_id = cluster.find_coordinator(service.topics.group)
    service.send_records(records[1000:2000])
    with cluster.fail_broker(node_id, "killed"):
        send_after_failover(cluster, node_id, service, records[2000:2500])
        wait_until(lambda: count_provisional_visits(*workers) == 2500, service.read_logs)
        assert_new_topics_have_three_replicas(cluster.get_bootstrap_servers(excluded_node_id=node_id), service)
    service.send_records(records[2500:])
    service.wait_until_committed()
    assert all(worker.process.is_alive() for worker in workers), service.read_logs()
    assert sum(worker.read_metric("records_total", result="stay") for worker in workers) == len(records)
    # A commit can fail during a rebalance. The records that were routed since the previous commit are then redelivered.
    assert sum(worker.read_metric("records_total", result="repeat") for worker in workers) < 2000
    service.drain_and_finalize()
    verify(service)


def assert_new_topics_have_three_replicas(bootstrap_servers, service):
    """Start a worker of a new group, whose topics must also get a replica on the broker that is down."""
    with Service(bootstrap_servers, service.model_directory, service.directory / "other") as new_service:
        new_service.directory.mkdir()
        new_service.start_worker().wait_until_ready().stop()
        metadata = new_service.admin.list_topics(timeout=30).topics
        replica_counts = {
            len(partition.replicas)
            for topic in new_service.topics.build_configs()
            for partition in metadata[topic].partitions.values()
        }
        assert replica_counts == {3}
        changelog = ConfigResource("topic", new_service.topics.changelog)
        [config_future] = new_service.admin.describe_configs([changelog]).values()
        assert not config_future.result()["min.insync.replicas"].is_default


def test_restoring_worker_survives_outage_of_whole_cluster(cluster, service, records):
    service.send_records(records[:1500])
    first_worker = service.start_worker().wait_until_ready()
    service.wait_until_committed()
    first_worker.stop()
    shutil.rmtree(service.data_directory)

    worker = service.start_worker(fault=fault_injection.delay_restore)
    wait_until(lambda: "restoring" in worker.read_log(), worker.read_log)
    cluster.kill_brokers()
    time.sleep(CLUSTER_OUTAGE_S)
    cluster.start_brokers()
    worker.wait_until_ready()
    service.send_records(records[1500:])
    service.drain_and_finalize()
    assert worker.wait_for_exit() == 0
    assert verify(service)["repeats"] == 0
