"""Compares this checkout with another one, such as an earlier release. They alternate on the same stays."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.city import prepare_city
from benchmarks.files import run_module, write_stays
from benchmarks.harness import create_service, run_broker, start_worker
from benchmarks.tables import print_table
from poiformer.devtools.broker import Broker

_CURRENT_CHECKOUT = Path(__file__).parents[1]

# Takes a checkout's model directory, and returns the elapsed seconds and the peak memory in MB.
type Measurement = Callable[[Path], tuple[float, float]]


def compare_checkouts(city_directory: Path, size: float, other_checkout: Path) -> None:
    """Print the median time and memory of each command. Each checkout trains its own model."""
    prepare_city(city_directory)
    large_stay_count = int(10**6 * size)
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch = Path(temporary_directory)
        model_directories = {_CURRENT_CHECKOUT: scratch / "current", other_checkout: scratch / "other"}
        compare = partial(_compare_measurement, model_directories)
        train = partial(_measure_training, city_directory / "pois.parquet")
        labelled_path = write_stays(city_directory, scratch / "labelled.parquet", 200_000, labelled=True)
        warm_up_path = write_stays(city_directory, scratch / "warm-up.parquet", 2000, labelled=True)
        small_path = write_stays(city_directory, scratch / "small.parquet", 1000, labelled=False)
        large_path = write_stays(city_directory, scratch / "large.parquet", large_stay_count, labelled=False)

        # These two runs compile the kernels of both checkouts.
        compare("warm-up", 1, partial(train, ["--stays", warm_up_path, "--effort", 0.01]))
        compare("warm-up", 1, partial(_measure_attribution, small_path))
        rows = [
            compare("train, catalogue alone", 1, partial(train, [])),
            compare("train, 200,000 labelled stays", 1, partial(train, ["--stays", labelled_path])),
            compare("attribute, 1,000 stays, one core", 5, partial(_measure_attribution, small_path)),
            compare(f"attribute, {large_stay_count:,} stays, one core", 3, partial(_measure_attribution, large_path)),
        ]
        with run_broker() as broker:
            rows.append(compare("a worker's start", 5, partial(_measure_worker_startup, broker)))
    print_table(["", "seconds", "the other's", "lead", "peak MB", "the other's"], rows)


def _compare_measurement(
    model_directories: dict[Path, Path], label: str, round_count: int, measure: Measurement
) -> list[str]:
    """Return a table row. `model_directories` is keyed by checkout, with the current one first."""
    samples: dict[Path, list[tuple[float, float]]] = {checkout: [] for checkout in model_directories}
    for _, checkout in product(range(round_count), model_directories):
        with _use_checkout(checkout):
            samples[checkout].append(measure(model_directories[checkout]))
    (current_s, current_mb), (other_s, other_mb) = (np.median(values, axis=0) for values in samples.values())
    time_cells = [f"{current_s:.1f}", f"{other_s:.1f}", f"{other_s / current_s:.2f}×"]
    return [label, *time_cells, f"{current_mb:,.0f}", f"{other_mb:,.0f}"]


@contextmanager
def _use_checkout(checkout: Path) -> Iterator[None]:
    """Make subprocesses import poiformer from `checkout`."""
    with patch.dict(os.environ, PYTHONPATH=str(checkout.resolve()), PYTHONSAFEPATH="1"):
        yield


def _measure_training(pois_path: Path, options: list[object], model_directory: Path) -> tuple[float, float]:
    usage = run_module("poiformer", "train", "--pois", pois_path, "--out", model_directory, *options)
    return usage.elapsed_s, usage.peak_memory_mb


def _measure_attribution(stays_path: Path, model_directory: Path) -> tuple[float, float]:
    options = ["--model", model_directory, "--stays", stays_path, "--out", model_directory.with_suffix(".parquet")]
    usage = run_module("poiformer", "attribute", *options, core_count=1)
    return usage.elapsed_s, usage.peak_memory_mb


def _measure_worker_startup(broker: Broker, model_directory: Path) -> tuple[float, float]:
    with start_worker(create_service(broker, model_directory), population=None) as worker:
        return worker.wait_until_ready(), worker.read_peak_memory_mb()
