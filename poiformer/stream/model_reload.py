"""Loads the worker's model, and reloads it when the model directory changes."""

import asyncio
import fcntl
import logging
from collections.abc import Callable

import numpy as np

from poiformer.features.windows import Windows
from poiformer.inference.predictor import Predictor
from poiformer.inference.visit_builder import VisitBuilder
from poiformer.ingest.timestamps import MIN_TIMESTAMP_MS
from poiformer.model import persistence
from poiformer.monitoring.metrics import Metrics
from poiformer.schema.row_layout import encode_rows
from poiformer.schema.stays import Stay
from poiformer.serialization.visit_encoding import encode_visits_json
from poiformer.stream.config import WorkerOptions

log = logging.getLogger(__name__)
_POLL_INTERVAL_S = 2

type ModelFingerprint = list[tuple[str, int, int]]  # the name, size and modification time of each file


def load_model(options: WorkerOptions, metrics: Metrics) -> VisitBuilder:
    """Load `options.model` from a memory-mapped copy in the data directory, and warm it up."""
    copy_directory = options.data_dir / options.topics.group / "model"
    copy_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    with (copy_directory / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        artifact = persistence.load_mapped_copy(options.model, copy_directory)
    predictor = Predictor(artifact, options.device)
    visit_builder = VisitBuilder(predictor, options.visits)
    _run_warmup(visit_builder)
    metrics.model_info.clear()
    metrics.model_info.labels(predictor.artifact.version, predictor.device).set(1)
    log.info("Serving model %s on %s", predictor.artifact.version, predictor.device)
    return visit_builder


def get_model_fingerprint(options: WorkerOptions) -> ModelFingerprint:
    """Return a value that changes with any file in `options.model`, except hidden lock and temporary files."""
    try:
        paths = [path for path in options.model.iterdir() if not path.name.startswith(".")]
        return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
    except OSError:
        return []


async def watch_model(
    options: WorkerOptions,
    metrics: Metrics,
    loaded_fingerprint: ModelFingerprint,
    on_reload: Callable[[VisitBuilder], None],
) -> None:
    """Poll the model directory indefinitely, and pass each new model that loads successfully to `on_reload`."""
    previous_fingerprint = loaded_fingerprint
    while True:
        await asyncio.sleep(_POLL_INTERVAL_S)
        fingerprint = get_model_fingerprint(options)
        # Two equal fingerprints in succession indicate that the writer has finished.
        if fingerprint == previous_fingerprint != loaded_fingerprint:
            loaded_fingerprint = fingerprint
            try:
                on_reload(await asyncio.to_thread(load_model, options, metrics))
            except Exception as error:
                metrics.model_reload_failures.inc()
                log.error("Keeping the current model, because the new one failed to load: %s", error)
        previous_fingerprint = fingerprint


def _run_warmup(visit_builder: VisitBuilder) -> None:
    """Score and encode one dummy stay, so that no record has to wait for kernel compilation."""
    rows = visit_builder.predictor.assign_initial_pois(encode_rows([Stay("", "", 1.0, 1.0, MIN_TIMESTAMP_MS)]))
    zeros = np.zeros(1, np.int64)
    windows = Windows.from_targets(rows, zeros, zeros, zeros + 1, 0)
    encode_visits_json(visit_builder.build(windows, [""], [""], zeros).columns)
