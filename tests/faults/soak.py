"""Injects random faults into workers and brokers under load, and then verifies the topics. To start the long run:

./run python -m tests.faults.soak
"""

import argparse
import math
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl

import poiformer
from poiformer.simulation.city import simulate_pois, simulate_stays
from tests.faults.fault_injection import CRASH_POINTS, inject_signal
from tests.faults.three_brokers import BROKER_COUNT, ThreeBrokerCluster
from tests.faults.verifier import verify
from tests.faults.workload import RecordGenerator, generate_unordered_pings, split_records
from tests.kafka_harness import Service, wait_until

WORKER_FAULT_WEIGHTS = {
    "kill": 36,
    "kill and wipe": 15,
    "kill at a step": 16,
    "SIGTERM": 12,
    "freeze": 7,
    "rewind": 4,
    "model overwritten": 6,
}
BROKER_FAULT_WEIGHTS = {"broker hung": 2, "broker killed": 2}
_WORKER_COUNT = 2
_PRODUCER_CLOCK_SKEWS_MS = (0, 0, 0, 50 * 60_000, -30 * 86_400_000)
_OUTAGE_RANGE_S = (5, 30)
_TIMEOUT_S = 180


class SoakTest:
    """Runs two workers, and injects faults while records are being sent.

    After every fourth fault, a user is erased during the rebalance. Broker faults require `cluster`.
    """

    def __init__(self, service, stays, seed, cluster=None):
        self.fault_counts = Counter()
        self._service = service
        self._cluster = cluster
        self._fault_rng = random.Random(seed)
        self._clock_rng = random.Random(seed)
        self._generator = RecordGenerator(stays, random.Random(seed))
        self._stay_count = stays.height
        self._outage_executor = ThreadPoolExecutor(1)
        self._outage_future = None
        self._original_model_directory = service.model_directory
        service.model_directory = shutil.copytree(service.model_directory, service.directory / "served")
        service.add_pings_topic().create_stays_topic(3)
        ping_user_ids = stays["user_id"].unique().sort().head(3 + stays.height // 10_000)
        ping_user_stays = stays.filter(pl.col("user_id").is_in(ping_user_ids.implode()))
        self._pings = generate_unordered_pings(ping_user_stays, random.Random(seed), interval_s=900)
        self._producer = service.create_producer()
        self._workers = [self._start_worker(index) for index in range(_WORKER_COUNT)]

    def run(self, faults, report_progress=lambda fault_counts: None):
        """Inject each of `faults` in turn, finalize all stays, and return the verifier's counts."""
        stays_per_fault = math.ceil(self._stay_count / len(faults))
        ping_chunks = split_records(self._pings, len(faults))
        with ThreadPoolExecutor(1) as send_executor, self._outage_executor:
            for fault_index, (fault, pings) in enumerate(zip(faults, ping_chunks, strict=True)):
                worker_index = fault_index % _WORKER_COUNT
                self._wait_until_ready(worker_index)
                records = self._generator.generate_records(stays_per_fault)
                if fault_index == len(faults) // 2:
                    erasure = {"user_id": pings[0]["user_id"], "erase": True}
                    self._service.send_records([erasure], topic=self._service.topics.pings)
                send_future = send_executor.submit(self._send_input, records, pings)
                time.sleep(self._fault_rng.uniform(0.05, 0.5))
                self._inject_fault(fault, worker_index)
                send_future.result()
                if fault_index % 4 == 3:
                    self._send_input(self._generator.generate_erasure())
                self.fault_counts[fault] += 1
                report_progress(self.fault_counts)
            self._wait_for_outage_end()
        for worker_index in range(_WORKER_COUNT):
            self._wait_until_ready(worker_index)
        self._service.drain_and_finalize(timeout_s=600)
        return verify(self._service)

    def count_worker_errors(self):
        """Count the last log lines of the workers that exited with an error."""
        return Counter(
            worker.read_log().splitlines()[-1]
            for worker in self._service.workers
            if worker.process.exitcode not in (0, -signal.SIGKILL)
        )

    def _inject_fault(self, fault, worker_index):
        worker = self._workers[worker_index]
        if fault in BROKER_FAULT_WEIGHTS:
            # An outage overlaps with the next worker faults, but not with another outage, which would stop any client.
            self._wait_for_outage_end()
            node_id = self._fault_rng.randrange(BROKER_COUNT)
            duration_s = self._fault_rng.uniform(*_OUTAGE_RANGE_S)
            failure_mode = fault.removeprefix("broker ")
            self._outage_future = self._outage_executor.submit(self._run_outage, node_id, failure_mode, duration_s)
        elif fault == "freeze":
            if worker.process.is_alive():
                worker.send_signal(signal.SIGSTOP)
                time.sleep(self._fault_rng.uniform(1, 4))  # the session timeout is 2 s
                worker.send_signal(signal.SIGCONT)
        elif fault == "model overwritten":
            self._wait_until_ready(1 - worker_index)
            shutil.copytree(self._original_model_directory, self._service.model_directory, dirs_exist_ok=True)
        elif fault == "rewind":
            for worker in self._workers:
                worker.kill()
            self._service.rewind_offsets(self._fault_rng.choice([10, 500, 5000]))
            self._workers = [self._start_worker(index) for index in range(_WORKER_COUNT)]
        else:
            if fault == "SIGTERM":
                worker.process.terminate()
                worker.wait_for_exit()
            worker.kill()
            if fault == "kill and wipe":
                shutil.rmtree(self._get_data_directory(worker_index))
            if fault == "kill at a step":
                self._run_worker_until_crash_point(worker_index)
            self._workers[worker_index] = self._start_worker(worker_index)

    def _run_worker_until_crash_point(self, worker_index):
        fault = inject_signal(self._fault_rng.choice(list(CRASH_POINTS)), self._fault_rng.randint(1, 2))
        worker = self._start_worker(worker_index, fault)

        def has_exited():
            # A worker reaches a crash point only while it has input.
            self._service.send_records(self._generator.generate_probe_stays(), producer=self._producer)
            worker.process.join(0.3)
            return not worker.process.is_alive()

        wait_until(has_exited, self._service.read_logs, _TIMEOUT_S)

    def _run_outage(self, node_id, failure_mode, duration_s):
        with self._cluster.fail_broker(node_id, failure_mode):
            time.sleep(duration_s)

    def _wait_for_outage_end(self):
        if self._outage_future:
            self._outage_future.result()

    def _get_data_directory(self, worker_index):
        return self._service.data_directory / str(worker_index)

    def _start_worker(self, worker_index, fault=None):
        return self._service.start_worker("--data-dir", self._get_data_directory(worker_index), fault=fault)

    def _wait_until_ready(self, worker_index):
        """Wait for the worker at `worker_index`. Restart it whenever it has exited, as a supervisor would."""

        def is_ready():
            if not self._workers[worker_index].process.is_alive():
                self._workers[worker_index] = self._start_worker(worker_index)
            return self._workers[worker_index].fetch_endpoint("/readyz")[0] == 200

        wait_until(is_ready, self._service.read_logs, _TIMEOUT_S)

    def _send_input(self, records, pings=()):
        """Send `pings`, and then `records` in up to eight batches, each with a random skew of the producer's clock."""
        self._service.send_records(pings, producer=self._producer)
        batch_size = len(records) // 8 + 1
        for start in range(0, len(records), batch_size):
            batch = records[start : start + batch_size]
            timestamp_ms = int(time.time() * 1000) + self._clock_rng.choice(_PRODUCER_CLOCK_SKEWS_MS)
            self._service.send_records(batch, producer=self._producer, timestamp=timestamp_ms)
            if len(records) > 8:
                time.sleep(0.06)  # so that sending lasts until the fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="the number of faults to inject")
    parser.add_argument("--stays", type=int, default=300_000, help="the number of simulated stays")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the faults and the extra records")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a directory in which to keep the logs and topics")
    options = parser.parse_args()

    pois = simulate_pois(3000)
    start_time = time.monotonic()
    # Each user has about 700 stays, so that the buffers are full for most of the run.
    stays = simulate_stays(pois, options.stays // 650 + 1, 72).sort("arrival").head(options.stays)
    weights = WORKER_FAULT_WEIGHTS | BROKER_FAULT_WEIGHTS
    faults = random.Random(options.seed).choices(list(weights), list(weights.values()), k=options.faults)

    def print_progress(fault_counts):
        if fault_counts.total() % 25 == 0:
            print(f"{fault_counts.total()} faults after {time.monotonic() - start_time:.0f} s", flush=True)

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        with ThreeBrokerCluster(directory) as cluster:
            poiformer.train(pois, simulate_stays(pois, 300, 10, first_user=10**6), directory / "model", effort=0.15)
            with Service(cluster.address, directory / "model", directory, partition_count=8) as service:
                soak_test = SoakTest(service, stays, options.seed, cluster)
                output_counts = soak_test.run(faults, print_progress)
                error_counts = soak_test.count_worker_errors()
    print(f"Verified in {time.monotonic() - start_time:.0f} s.")
    sections = {"Faults": soak_test.fault_counts, "Output": output_counts, "Workers that ended": error_counts}
    for title, counts in sections.items():
        print(f"{title}:", *(f"\n  {count:,} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
