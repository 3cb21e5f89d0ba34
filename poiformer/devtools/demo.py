"""Runs the whole pipeline on a synthetic city, from pings to visits, and then removes its processes and files."""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, aclosing
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import polars as pl

from poiformer.api import commands
from poiformer.api.detection import find_stays
from poiformer.devtools.broker import Broker
from poiformer.devtools.processes import stop_process
from poiformer.errors import ProcessFailedError
from poiformer.evaluation.rules import NEAREST_POI
from poiformer.io.pings import read_pings
from poiformer.io.sources import Pings, ReadOptions
from poiformer.kafka import client
from poiformer.kafka.config import ConnectionConfig
from poiformer.kafka.topics import Topics
from poiformer.schema.pings import MAX_USABLE_ACCURACY_M
from poiformer.schema.visits import Visit
from poiformer.simulation.city import simulate_pings, simulate_pois, simulate_stays
from poiformer.utils.progress import ProgressReporter

_PINGS_PER_SECOND = 12_000
_TOPICS = Topics(pings="pings")
_LIVE_USER_COUNT = 50
_STREAM_TIMEOUT_S = 120


class DemoListener(Protocol):
    def on_step(self, description: str) -> None: ...

    def on_visit(self, visit: Visit, provisional: Visit | None, is_correct: bool) -> None:
        """`provisional` is the earlier visit of the same stay if `visit` is final, and otherwise None."""

    def on_result(self, stay_count: int, changed_count: int, accuracy_by_method: dict[str, float]) -> None: ...


class _StreamResult(NamedTuple):
    changed_count: int  # final visits whose POI differs from that of the provisional visit
    accuracy_by_status: dict[str, float]


def run_demo(listener: DemoListener, show_progress: Callable[[], AbstractContextManager[ProgressReporter]]) -> None:
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="poiformer-demo-")))
        # The broker starts and the kernels compile in the background, while this thread trains the model.
        broker = Broker(directory / "kafka")
        cleanup.callback(broker.stop, 0)
        broker_start = cleanup.enter_context(ThreadPoolExecutor()).submit(broker.start)
        compile_command = [sys.executable, "-m", "poiformer.devtools.warm_jit_cache"]
        compiler = subprocess.Popen(compile_command, stderr=subprocess.DEVNULL, start_new_session=True)
        cleanup.callback(stop_process, compiler, 0)

        pois = simulate_pois(2000)
        training_pings = simulate_pings(simulate_stays(pois, 300, 10, first_user=100), interval_s=300)
        listener.on_step(
            f"A synthetic city: {pois.height:,} places, "
            f"and {training_pings.height:,} GPS pings to learn from, without labels."
        )
        key_file = directory / "digest.key"
        key_file.write_text(secrets.token_hex(32))
        with show_progress() as progress:
            source = Pings(_drop_coarse_pings(training_pings))
            model = commands.train(pois, source, directory / "model", effort=0.15, key_file=key_file, progress=progress)
        listener.on_step(model.describe())

        broker_start.result()
        worker_log_path = directory / "worker.log"
        worker = _start_worker(broker.address, directory, worker_log_path)
        cleanup.callback(stop_process, worker, 0)
        true_stays = simulate_stays(pois, _LIVE_USER_COUNT, 4)
        live_pings = _drop_coarse_pings(simulate_pings(true_stays, interval_s=150))
        labelled_stays = _label_detected_stays(find_stays(live_pings), true_stays)
        baseline_accuracy = commands.evaluate(model, labelled_stays).top_1(NEAREST_POI)
        listener.on_step(
            "Apache Kafka and a worker are running. "
            f"Streaming {live_pings.height:,} pings of {_LIVE_USER_COUNT} new people:"
        )

        def check_worker() -> None:
            if worker.poll() is not None:
                raise ProcessFailedError(f"the worker stopped: {worker_log_path.read_text().splitlines()[-1:]}")

        connection = ConnectionConfig.from_options(broker.address)
        result = asyncio.run(_stream_pings(connection, live_pings, labelled_stays, listener, check_worker))
        accuracy_by_method = {NEAREST_POI: baseline_accuracy, **result.accuracy_by_status}
        listener.on_result(labelled_stays.height, result.changed_count, accuracy_by_method)


def _start_worker(broker_address: str, directory: Path, log_path: Path) -> subprocess.Popen[bytes]:
    """Start a worker on the model in `directory`, ignoring the user's POIFORMER_* variables."""
    command = [sys.executable, "-m", "poiformer", "worker", "--model", "model", "--broker", broker_address]
    command += ["--metrics-port", "0", "--finalize-after", "3s", "--pings-topic", "pings"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("POIFORMER_")}
    with log_path.open("wb") as log_file:
        return subprocess.Popen(
            command, cwd=directory, env=environment, stdout=log_file, stderr=log_file, start_new_session=True
        )


def _drop_coarse_pings(pings: pl.DataFrame) -> pl.DataFrame:
    """Drop the simulated cell-tower fixes, about which every step of the demo would print a warning."""
    return pings.filter(pl.col("accuracy_m") <= MAX_USABLE_ACCURACY_M)


def _label_detected_stays(detected_stays: pl.DataFrame, true_stays: pl.DataFrame) -> pl.DataFrame:
    """Give each detected stay the labels of the user's true stay that overlaps it longest."""
    overlap = pl.min_horizontal("^departure.*$") - pl.max_horizontal("^arrival.*$")
    true_labels = true_stays.select("user_id", "arrival", "departure", "^confirmed_.*$")
    pairs = detected_stays.join(true_labels, on="user_id").sort(overlap)
    return pairs.unique(["user_id", "stay_id"], keep="last").drop("^.*_right$")


async def _stream_pings(
    connection: ConnectionConfig,
    pings: pl.DataFrame,
    labelled_stays: pl.DataFrame,
    listener: DemoListener,
    check_worker: Callable[[], None],
) -> _StreamResult:
    """Send `pings`, and consume visits until each of `labelled_stays` has a final one."""
    deadline = time.monotonic() + _STREAM_TIMEOUT_S
    label_rows = labelled_stays.select("user_id", "stay_id", "confirmed_poi_id").rows()
    true_poi_ids = {(user_id, stay_id): poi_id for user_id, stay_id, poi_id in label_rows}
    provisional_visits: dict[tuple[str, str | None], Visit] = {}
    final_visits: dict[tuple[str, str | None], Visit] = {}
    visits_by_status = {"provisional": provisional_visits, "final": final_visits}

    await client.create_topics(connection, _TOPICS)
    events = read_pings(pings, ReadOptions())
    send_task = asyncio.create_task(client.send_events(connection, _TOPICS, events, _PINGS_PER_SECOND))
    async with aclosing(client.tail_topic(connection, _TOPICS.visits)) as batches:
        async for records in batches:
            for visit in (msgspec.json.decode(record.value, type=Visit) for record in records):
                key = (visit.user_id, visit.stay_id)
                if key in true_poi_ids and visit.status in visits_by_status:
                    provisional = provisional_visits[key] if visit.status == "final" else None
                    listener.on_visit(visit, provisional, visit.poi_id == true_poi_ids[key])
                    visits_by_status[visit.status][key] = visit
            check_worker()
            if len(final_visits) == len(true_poi_ids) or (send_task.done() and send_task.exception()):
                break
            if time.monotonic() > deadline:
                raise ProcessFailedError(
                    f"only {len(final_visits)} of {len(true_poi_ids)} final visits arrived within {_STREAM_TIMEOUT_S} s"
                )
    await send_task

    changed_count = sum(visit.poi_id != provisional_visits[key].poi_id for key, visit in final_visits.items())
    accuracy_by_status = {
        status: sum(visit.poi_id == true_poi_ids[key] for key, visit in visits.items()) / len(true_poi_ids)
        for status, visits in visits_by_status.items()
    }
    return _StreamResult(changed_count, accuracy_by_status)
