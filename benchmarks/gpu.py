"""Compares the results and times of training, `attribute`, a worker and a model reload on a GPU and on the CPU."""

import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

import poiformer
from benchmarks.city import Population, Record, prepare_city, read_pois
from benchmarks.files import compile_attribution_kernels, run_module, write_stays
from benchmarks.harness import Pipeline, Throughput, create_service, run_broker, start_worker
from benchmarks.stream import PIPELINE_HEADER, format_throughput_cells, measure_latency_cells
from benchmarks.tables import print_table
from poiformer.batch.training_input import read_labelled_stays
from poiformer.features.windows import Windows
from poiformer.inference.predictor import Predictor
from poiformer.io.sources import ReadOptions
from poiformer.model.device import TOLERANCE
from poiformer.model.manifest import MANIFEST_FILE
from poiformer.schema.row_layout import LOOKAHEAD_STAYS
from poiformer.simulation.city import simulate_stays
from poiformer.utils.progress import ignore_progress

type VisitsByKey = dict[tuple[str, str, str], Record]

DEVICES = ("cpu", "cuda")
_ROUND_COUNT = 5
_RELOAD_COUNT = 6
_TOP_K = 5
_MODEL_LOADED_MESSAGE = "Serving model"


def benchmark_training(city_directory: Path, size: float) -> None:
    prepare_city(city_directory)
    pois = read_pois(city_directory)
    test_stays = simulate_stays(pois, 500, 14)
    poiformer.train(pois, test_stays.head(2000), effort=0.01, device=DEVICES[1])  # compiles kernels and starts CUDA
    rows = []
    for device in DEVICES:
        start_time = time.perf_counter()
        model = poiformer.train(pois, city_directory / "train.parquet", device=device)
        elapsed_s = time.perf_counter() - start_time
        rows.append([device, f"{elapsed_s:.0f}", f"{poiformer.evaluate(model, test_stays).top_1():.4f}"])
    print_table(["train on", "seconds", "top-1"], rows)


def benchmark_batches(city_directory: Path, size: float) -> None:
    """Time the features, network and ranking for each batch size, and then scoring during model reloads."""
    model_directory = prepare_city(city_directory)
    cpu_predictor, gpu_predictor = (poiformer.load(model_directory, device)._predictor for device in DEVICES)
    catalogue = cpu_predictor.artifact.catalogue
    stays = next(read_labelled_stays(city_directory / "train.parquet", ReadOptions(), catalogue, ignore_progress))
    windows = stays.build_windows(cpu_predictor.assign_initial_pois(stays.rows), LOOKAHEAD_STAYS)
    rows = (
        _measure_batch([cpu_predictor, gpu_predictor], windows.select(slice(batch_size)))
        for batch_size in (1, 16, 128, 1024, 8000)
    )
    print_table(["batch", "largest difference", *(f"{device}, µs a stay" for device in DEVICES)], rows)
    _measure_scoring_during_reloads(cpu_predictor, gpu_predictor, windows)


def _measure_batch(predictors: list[Predictor], windows: Windows) -> list[str]:
    """Return the table row for scoring `windows` as one batch. `predictors` are in the order of DEVICES."""
    cpu_output, gpu_output = (
        predictor.engine.submit(predictor.featurizer.build_batch(windows))() for predictor in predictors
    )
    difference = np.abs(cpu_output - gpu_output).max()
    assert difference <= TOLERANCE, f"the GPU's output differs from the CPU's by {difference}; the limit is {TOLERANCE}"
    batch_size = len(windows.target)
    row = [f"{batch_size:,}", f"{difference:.0e}"]
    for predictor in predictors:
        predictor.rank_candidates(windows, _TOP_K)  # warm-up
        stay_count = 0
        start_time = time.perf_counter()
        while time.perf_counter() < start_time + 1:
            predictor.rank_candidates(windows, _TOP_K)
            stay_count += batch_size
        row.append(f"{1e6 * (time.perf_counter() - start_time) / stay_count:,.0f}")
    return row


def _measure_scoring_during_reloads(cpu_predictor: Predictor, gpu_predictor: Predictor, windows: Windows) -> None:
    """Score batches of random sizes while another thread loads the model onto the GPU, and check each result."""
    import torch

    rng = np.random.default_rng(0)
    latencies_ms = []
    reserved_memory_mb = []
    with ThreadPoolExecutor(1) as executor:
        for _ in range(_RELOAD_COUNT):
            load_future = executor.submit(Predictor, gpu_predictor.artifact, DEVICES[1])
            min_end_time = time.perf_counter() + 1
            while not load_future.done() or time.perf_counter() < min_end_time:
                batch_size = int(2 ** rng.uniform(0, 10))
                batch = gpu_predictor.featurizer.build_batch(windows.select(slice(batch_size)))
                start_time = time.perf_counter()
                gpu_output = gpu_predictor.engine.submit(batch)()
                latencies_ms.append(1000 * (time.perf_counter() - start_time))
                np.testing.assert_allclose(gpu_output, cpu_predictor.engine.submit(batch)(), atol=TOLERANCE)
            gpu_predictor = load_future.result()
            reserved_memory_mb.append(torch.cuda.memory_reserved() >> 20)
    print(
        f"{_RELOAD_COUNT} reloads: a batch took {np.median(latencies_ms):.1f} ms, at most {max(latencies_ms):.0f}; "
        f"GPU MB: {reserved_memory_mb}"
    )


def benchmark_attribute(city_directory: Path, size: float) -> None:
    model_directory = prepare_city(city_directory)
    compile_attribution_kernels(city_directory, model_directory)
    rows = []
    for stay_count in (1000, int(2_000_000 * size)):
        with tempfile.TemporaryDirectory() as scratch:
            stays_path = write_stays(city_directory, Path(scratch, "stays.parquet"), stay_count, labelled=False)
            output_paths = {device: Path(scratch, f"{device}.parquet") for device in DEVICES}
            for job_count in (1, 4, os.process_cpu_count()) if stay_count > 1000 else (1,):
                options = ["--model", model_directory, "--stays", stays_path, "--jobs", job_count]
                row = [f"{stay_count:,}", f"{job_count}"]
                for device, output_path in output_paths.items():
                    usage = run_module("poiformer", "attribute", *options, "--device", device, "--out", output_path)
                    row += [f"{usage.elapsed_s:.1f}", f"{usage.peak_memory_mb:,.0f}"]
                cpu_poi_ids, gpu_poi_ids = (pl.read_parquet(path)["poi_id"] for path in output_paths.values())
                rows.append([*row, f"{cpu_poi_ids.ne_missing(gpu_poi_ids).sum()}"])
    print_table(["stays", "--jobs", "cpu, s", "peak MB", "cuda, s", "peak MB", "answers that differ"], rows)


def benchmark_workers(city_directory: Path, size: float) -> None:
    """Run a worker on each device. They alternate on the same stays, and then reload the model under load."""
    model_directory = prepare_city(city_directory)
    user_count = int(100_000 * size)
    warm_up_stay_count = user_count // 3
    stays_per_round = user_count // 2
    population = Population(read_pois(city_directory), model_directory, user_count)
    with run_broker() as broker, ExitStack() as stack:
        workers = {}
        startup_s = {}
        for device in DEVICES:
            service = create_service(broker, model_directory)
            population.write_changelog(service)
            workers[device] = stack.enter_context(start_worker(service, population, "--device", device))
            startup_s[device] = workers[device].wait_until_ready()
            workers[device].warm_up(warm_up_stay_count)
            assert workers[device].read_metric("model_info", device=device) == 1
        rounds: dict[str, list[Throughput]] = {device: [] for device in DEVICES}
        for _, device in product(range(_ROUND_COUNT), DEVICES):
            rounds[device].append(workers[device].measure_throughput(stays_per_round))

        # These are read before the latency rounds, in which the workers receive different numbers of stays.
        cpu_visits = _read_visits(workers["cpu"])
        gpu_visits = _read_visits(workers["cuda"])
        score_s = {device: workers[device].read_metric("stage_seconds_total", stage="score") for device in DEVICES}
        stay_count = warm_up_stay_count + _ROUND_COUNT * stays_per_round

        rows = [
            [
                device,
                *format_throughput_cells(rounds[device], rounds["cpu"]),
                *measure_latency_cells(worker, rounds[device]),
            ]
            for device, worker in workers.items()
        ]
        print_table(PIPELINE_HEADER, rows)
        _compare_visits(cpu_visits, gpu_visits)
        rows = [
            [
                device,
                f"{1e6 * score_s[device] / stay_count:.0f}",
                f"{startup_s[device]:.1f}",
                f"{_measure_max_latency_during_reload(worker, model_directory):.0f}",
            ]
            for device, worker in workers.items()
        ]
        header = ["device", "score, µs a stay", "start with an empty disk, s", "slowest visit during a swap, ms"]
        print_table(header, rows)


def _read_visits(worker: Pipeline) -> VisitsByKey:
    visits = (json.loads(message.value()) for message in worker.service.iter_messages(worker.service.topics.visits))
    return {(visit["user_id"], visit["stay_id"], visit["status"]): visit for visit in visits}


def _compare_visits(cpu_visits: VisitsByKey, gpu_visits: VisitsByKey) -> None:
    assert cpu_visits.keys() == gpu_visits.keys(), "the CPU and GPU workers emitted visits for different stays"
    pairs = [(visit, gpu_visits[key]) for key, visit in cpu_visits.items()]
    mismatch_count = sum(cpu_visit["poi_id"] != gpu_visit["poi_id"] for cpu_visit, gpu_visit in pairs)
    difference = max(abs(cpu_visit["probability"] - gpu_visit["probability"]) for cpu_visit, gpu_visit in pairs)
    print(f"poi_id differs in {mismatch_count} of {len(pairs):,} visits, and probability by up to {difference:.0e}.\n")


def _measure_max_latency_during_reload(worker: Pipeline, model_directory: Path) -> float:
    """Make `worker` reload its model while it receives 1,000 stays a second, and return the highest latency in ms."""
    load_count = worker.read_log().count(_MODEL_LOADED_MESSAGE)
    (model_directory / MANIFEST_FILE).touch()
    max_latency_ms = worker.measure_latencies_ms(stays_per_second=1000, duration_s=7).max()
    log = worker.read_log()
    assert log.count(_MODEL_LOADED_MESSAGE) > load_count, f"the worker did not reload its model:\n{log}"
    return float(max_latency_ms)
