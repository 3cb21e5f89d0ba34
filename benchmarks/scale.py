"""Measures a worker with millions of POIs, and a worker with a million users."""

import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import poiformer
from benchmarks.city import POI_COUNT, Population, prepare_city, read_pois
from benchmarks.harness import create_service, run_broker, start_worker, wait_for_rebalance
from benchmarks.tables import print_table
from poiformer.simulation.city import simulate_pois

_ROUND_COUNT = 8


def benchmark_large_catalogue(city_directory: Path, size: float) -> None:
    """Serve the same network with a small and a large catalogue of the same density. The two workers alternate."""
    base_model_directory = prepare_city(city_directory)
    user_count = int(30_000 * size)
    rows = []
    workers = []
    with run_broker() as broker, ExitStack() as stack:
        for poi_count in (POI_COUNT, int(5_000_000 * size)):
            pois = simulate_pois(poi_count)
            model_directory = city_directory / f"model-{poi_count}"
            start_time = time.monotonic()
            poiformer.refresh(base_model_directory, pois=pois, out=model_directory, allow_loss=True)
            refresh_s = time.monotonic() - start_time
            population = Population(pois, model_directory, user_count)
            service = create_service(broker, model_directory)
            with start_worker(create_service(broker, model_directory), population) as stateless_worker:
                startup_s = stateless_worker.wait_until_ready()
            population.write_changelog(service)
            worker = stack.enter_context(start_worker(service, population))
            worker.warm_up(user_count)
            workers.append(worker)
            model_mb = sum(path.stat().st_size for path in model_directory.iterdir()) / 2**20
            rows.append([f"{poi_count:,}", f"{refresh_s:.0f}", f"{startup_s:.1f}", f"{model_mb:,.0f}"])
        cpu_samples_us = [
            [worker.measure_throughput(user_count).cpu_us_per_stay for worker in workers] for _ in range(_ROUND_COUNT)
        ]
        for row, worker, mean_cpu_us in zip(rows, workers, np.mean(cpu_samples_us, axis=0), strict=True):
            row += [f"{mean_cpu_us:.0f}", f"{worker.read_private_memory_mb():,.0f}"]
    print_table(["POIs", "refresh, s", "start, s", "model MB", "CPU µs a stay", "worker's own MB"], rows)


def benchmark_many_users(city_directory: Path, size: float) -> None:
    """Measure restoring, restarting and rebalancing. The users have full buffers, which need about 30 GB of disk."""
    model_directory = prepare_city(city_directory)
    user_count = int(1_000_000 * size)
    backlog_sizes = {"a": user_count // 10, "another": user_count, "a third": 2 * user_count}
    population = Population(read_pois(city_directory), model_directory, user_count)
    with run_broker() as broker:
        service = create_service(broker, model_directory)
        population.write_changelog(service)
        with start_worker(service, population) as worker:
            restore_s = worker.wait_until_ready()
            private_memory_results = {}
            for label, stay_count in backlog_sizes.items():
                throughput = worker.measure_throughput(stay_count)
                name = f"own MB after {label} backlog of {stay_count:,}"
                private_memory_results[name] = worker.read_private_memory_mb()
            state_mb = worker.read_metric("state_bytes") / 2**20
            worker.process.terminate()
            worker.process.wait()
        with start_worker(service, population) as restarted_worker:
            restart_s = restarted_worker.wait_until_ready()
            with start_worker(service, population) as second_worker:
                second_worker.wait_until_ready()
                wait_for_rebalance([restarted_worker, second_worker], user_count)
                rebalance_s = time.monotonic() - second_worker.start_time
    results = {
        "state on disk, MB": state_mb,
        "start with an empty disk, s": restore_s,
        "start with its disk, s": restart_s,
        "a second worker starts and takes half, s": rebalance_s,
        **private_memory_results,
        "peak MB": throughput.peak_memory_mb,  # this and the CPU time are of the last backlog
        "CPU µs a stay": throughput.cpu_us_per_stay,
    }
    print_table([f"{user_count:,} users", ""], [[name, f"{value:,.0f}"] for name, value in results.items()])
