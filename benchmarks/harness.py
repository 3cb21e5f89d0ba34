"""Runs a pipeline as a subprocess against a broker, and measures its throughput, latency and memory from outside."""

import asyncio
import gc
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import psutil
from confluent_kafka import Consumer, KafkaException, TopicPartition

from benchmarks.city import Population, Record
from poiformer.devtools.broker import Broker
from poiformer.devtools.processes import find_free_port
from poiformer.kafka.client import create_topics
from poiformer.kafka.config import ConnectionConfig
from poiformer.kafka.producer import BatchProducer
from poiformer.kafka.topics import compute_partition
from tests.kafka_harness import EndpointClient, Service, wait_until

PARTITION_COUNT = 8
TIMEOUT_S = 900
_LINGER_S = 0.005  # the default of both librdkafka and the Java client


@contextmanager
def run_broker() -> Iterator[Broker]:
    """Yield a new broker. It uses LogAppendTime, so that a visit's timestamp is the time when it was stored."""
    settings = {"log.message.timestamp.type": "LogAppendTime", "log.cleaner.min.cleanable.ratio": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="poiformer-benchmark-") as scratch,
        Broker(Path(scratch) / "kafka", settings=settings) as broker,
    ):
        yield broker
        broker.stop(0)


def create_service(broker: Broker, model_directory: Path) -> Service:
    """Create the topics of a new consumer group on `broker`."""
    directory = tempfile.mkdtemp(dir=broker.data_directory.parent)
    service = Service(broker.address, model_directory, directory, PARTITION_COUNT)
    asyncio.run(create_topics(ConnectionConfig.from_options(broker.address), service.topics))
    return service


@dataclass(frozen=True)
class Throughput:
    cpu_us_per_stay: float  # of the whole process
    stays_per_second: float
    peak_memory_mb: float


class Pipeline(EndpointClient):
    """A subprocess that runs `python -m` with `arguments`. As a context manager, it kills the process on exit.

    `population` supplies the input stays, and may be None if none are sent. Each stay results in `visits_per_stay`.
    """

    def __init__(
        self, service: Service, population: Population | None, arguments: Sequence[object], visits_per_stay: int
    ) -> None:
        self.service = service
        self.port = find_free_port()
        self.start_time = time.monotonic()
        self._population = population
        self._visits_per_stay = visits_per_stay
        self._sent_count = 0
        self._log_path = service.directory / f"{self.port}.log"
        command = [sys.executable, "-m", *map(str, arguments), "--metrics-port", str(self.port)]
        with self._log_path.open("wb") as log_file:
            self.process = psutil.Popen(command, stdout=log_file, stderr=subprocess.STDOUT, cwd=service.directory)
        self._offset_consumer = Consumer(service.client_config | {"group.id": "unused"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._offset_consumer.close()
        if self.process.is_running():
            self.process.kill()
            self.process.wait()

    def read_log(self) -> str:
        return self._log_path.read_text()

    def wait_until_ready(self) -> float:
        """Wait for /readyz, and return the seconds since the process started."""
        wait_until(lambda: self.fetch_endpoint("/readyz")[0] == 200, self.read_log, TIMEOUT_S)
        return time.monotonic() - self.start_time

    def read_cpu_time_s(self) -> float:
        cpu_times = self.process.cpu_times()
        return cpu_times.user + cpu_times.system

    def read_peak_memory_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def read_private_memory_mb(self) -> float:
        """Return the anonymous memory. It excludes memory-mapped files, which the kernel can evict."""
        return sum(mapping.anonymous for mapping in self.process.memory_maps()) / 2**20

    def warm_up(self, stay_count: int) -> None:
        self.service.send_records(self._take_stays(stay_count))
        self._wait_for_visits()

    def measure_throughput(self, stay_count: int) -> Throughput:
        """Process a backlog of `stay_count` stays. The CPU time is measured until the input offsets are committed."""
        stays = self._take_stays(stay_count)
        self.process.suspend()
        self.service.send_records(stays)
        initial_cpu_s = self.read_cpu_time_s()
        start_time = time.monotonic()
        self.process.resume()
        self._wait_for_visits()
        elapsed_s = time.monotonic() - start_time
        wait_until(self._is_input_committed, self.read_log)
        cpu_s = self.read_cpu_time_s() - initial_cpu_s
        return Throughput(1e6 * cpu_s / stay_count, stay_count / elapsed_s, self.read_peak_memory_mb())

    def measure_latencies_ms(self, stays_per_second: float, duration_s: float) -> np.ndarray:
        """Return, for each stay, the time from its scheduled send until the broker has stored its provisional visit."""
        stays = self._take_stays(int(stays_per_second * duration_s))
        start_offsets = self._fetch_visit_end_offsets()
        gc.disable()  # a collection in this process would count as the pipeline's latency
        start_time_s = asyncio.run(self._send_at_rate(stays, stays_per_second))
        gc.enable()
        scheduled_times_ms = {
            (stay["user_id"], stay["stay_id"]): 1000 * (start_time_s + index / stays_per_second)
            for index, stay in enumerate(stays)
        }
        self._wait_for_visits()
        latencies_ms = []
        for message in self.service.iter_messages(self.service.topics.visits, start_offsets):
            visit = json.loads(message.value())
            if visit["status"] == "provisional":
                _, append_time_ms = message.timestamp()
                latencies_ms.append(append_time_ms - scheduled_times_ms[visit["user_id"], visit["stay_id"]])
        return np.array(latencies_ms)

    async def _send_at_rate(self, stays: list[Record], stays_per_second: float) -> float:
        """Send `stays` at a constant rate, and return the Unix time at which the schedule started.

        All partitions share a produce request, as in the Java client. librdkafka sends one for each partition,
        which would make the broker compete with the pipeline for the cores.
        """
        records = [(str(stay["user_id"]).encode(), json.dumps(stay).encode()) for stay in stays]
        topic = self.service.topics.stays
        producer = BatchProducer(ConnectionConfig.from_options(self.service.address), [topic])
        async with producer.client:
            await producer.client.partitions_for(topic)
            start_time_s = time.time()
            sent_count = 0
            while sent_count < len(records):
                await asyncio.sleep(max(start_time_s + sent_count / stays_per_second - time.time(), _LINGER_S))
                scheduled_count = int((time.time() - start_time_s) * stays_per_second) + 1
                records_by_partition = defaultdict(list)
                for key, value in records[sent_count:scheduled_count]:
                    records_by_partition[compute_partition(key, PARTITION_COUNT)].append((key, value))
                for partition, batch in records_by_partition.items():
                    await producer.send(topic, partition, batch)
                sent_count = scheduled_count
            await producer.flush()
        return start_time_s

    def _take_stays(self, stay_count: int) -> list[Record]:
        assert self._population, "a pipeline that receives stays needs a population"
        stays = self._population.generate_stays(self._sent_count, stay_count)
        self._sent_count += stay_count
        return stays

    def _is_input_committed(self) -> bool:
        return all(committed == end for _, committed, end in self.service.fetch_offsets(self.service.topics.stays))

    def _fetch_visit_end_offsets(self) -> list[int]:
        partitions = (TopicPartition(self.service.topics.visits, index) for index in range(PARTITION_COUNT))
        return [self._offset_consumer.get_watermark_offsets(partition, 30)[1] for partition in partitions]

    def _wait_for_visits(self) -> None:
        def has_all_visits() -> bool:
            assert self.process.poll() is None, self.read_log()
            try:
                return sum(self._fetch_visit_end_offsets()) >= self._visits_per_stay * self._sent_count
            except KafkaException:  # a new topic has no leader yet
                return False

        wait_until(has_all_visits, self.read_log, TIMEOUT_S)


def start_worker(service: Service, population: Population | None, *options: str) -> Pipeline:
    """Start `poiformer worker`. Each new stay results in its provisional visit and an earlier stay's final visit."""
    arguments = ["poiformer", "worker", *service.build_worker_arguments(*options)]
    return Pipeline(service, population, arguments, visits_per_stay=2)


def wait_for_rebalance(workers: Sequence[Pipeline], user_count: int) -> None:
    """Wait until `workers` together hold the state of exactly `user_count` users."""
    wait_until(lambda: sum(worker.read_metric("users") for worker in workers) == user_count, "a rebalance", TIMEOUT_S)
