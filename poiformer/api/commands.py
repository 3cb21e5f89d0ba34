"""The public functions `train`, `refresh`, `rollback` and `evaluate`."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Unpack

import msgspec
import numpy as np

from poiformer.api.model import Model, StrPath, load
from poiformer.batch.training_input import read_evaluation_stays, read_labelled_stays, read_training_stays
from poiformer.catalogue.catalogue import Catalogue
from poiformer.errors import InvalidOptionError
from poiformer.evaluation.evaluate import RANKING_SIZE, Evaluation, evaluate_predictor
from poiformer.evaluation.report import is_report, render_report
from poiformer.evaluation.visit_summary import summarize_visits
from poiformer.features.windows import Windows
from poiformer.inference.explain import Explanation, explain_targets
from poiformer.inference.labelled_stays import NO_POI_LABEL, UNLABELLED, LabelledStays
from poiformer.inference.options import VisitOptions
from poiformer.inference.parallel import rank_parallel
from poiformer.inference.predictor import Predictor
from poiformer.inference.visit_builder import VisitBuilder
from poiformer.io.paths import check_output
from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadKwargs, ReadOptions, Source, unwrap_pings
from poiformer.model import persistence
from poiformer.model.config import Device, Method
from poiformer.model.digest_key import load_key, resolve_key_file
from poiformer.model.ledger import Ledger, apply_key
from poiformer.monitoring.drift.rules import FeedWarning, check_catalogue, detect_drift
from poiformer.schema.row_layout import LOOKAHEAD_STAYS
from poiformer.training.refresh import refresh_catalogue, refresh_statistics
from poiformer.training.train import TrainOptions, train_model, train_model_with_draws
from poiformer.training.visitors import list_visitors, update_visitors
from poiformer.utils.arrays import Bools
from poiformer.utils.atomic_write import check_replaceable, open_replacement
from poiformer.utils.progress import ProgressReporter, ignore_progress

log = logging.getLogger(__name__)

_REPORT_EXAMPLE_COUNT = 6


def train(
    pois: Source,
    stays: Source | None = None,
    out: StrPath | None = None,
    *,
    labels: Source | None = None,
    method: Method = "full",
    effort: float = 1.0,
    seed: int = 0,
    key_file: StrPath | None = None,
    device: Device = "auto",
    progress: ProgressReporter = ignore_progress,
    **read_kwargs: Unpack[ReadKwargs],
) -> Model:
    """Train a model on the catalogue `pois` and on `stays`, and save it to the directory `out` if that is set.

    All, some or none of `stays` may be labelled, and `labels` adds confirmations from a separate source. Without
    `stays`, the model is built from the catalogue alone. `effort` scales the network's training time.
    The model's digests of `stays` are keyed with `key_file`, which is created if it does not exist.
    """
    _check_labels_have_stays(labels, stays)
    train_options = TrainOptions(method, effort, seed, device)
    read_options = ReadOptions(**read_kwargs)
    if out is not None:
        persistence.prepare_directory(Path(out))
    catalogue = read_catalogue(pois, read_options, progress)
    warnings: list[FeedWarning] = []
    if stays is None:
        artifact = train_model(catalogue, None, train_options, progress)
    else:
        key = load_key(resolve_key_file(key_file, *_list_directories(out)))
        groups = list(read_training_stays(stays, labels, read_options, catalogue, progress))
        ledger_entries = np.concatenate(
            [apply_key(group.fingerprints, key) ^ group.compute_tags(catalogue) for group in groups]
        )
        user_ids = [user_id for group in groups for user_id in group.user_ids]
        training_stays = LabelledStays.concat(group.stays for group in groups)
        groups.clear()  # releases the second copy of the stays before training
        artifact, draws = train_model_with_draws(catalogue, training_stays, train_options, progress)
        visitors = list_visitors(catalogue, key, training_stays.user_index, user_ids, draws)
        ledger = update_visitors(Ledger(key.key_id, np.sort(ledger_entries)), [visitors])

        all_stays_mask = np.ones(len(training_stays.user_index), bool)
        drift_report = detect_drift(Predictor(artifact, "cpu"), training_stays, all_stays_mask)
        settings = msgspec.structs.replace(artifact.settings, feed_profile=drift_report.profile)
        warnings = drift_report.warnings + check_catalogue(settings)
        artifact = replace(artifact, settings=settings, ledger=ledger)
    for warning in warnings:
        log.warning("Warning: %s", warning.message)
    if out is not None:
        artifact = persistence.save_model(artifact, Path(out))
    return Model(artifact, device, warnings=warnings)


def refresh(
    model: Model | StrPath,
    pois: Source | None = None,
    stays: Source | None = None,
    out: StrPath | None = None,
    *,
    labels: Source | None = None,
    allow_loss: bool = False,
    key_file: StrPath | None = None,
    device: Device = "auto",
    progress: ProgressReporter = ignore_progress,
    **read_kwargs: Unpack[ReadKwargs],
) -> Model:
    """Return `model` with the new catalogue `pois`, with `stays` added to its POI statistics, or both.

    The network is not retrained. If `out` is set, the result is saved there, and the model that it replaces is kept
    for `rollback`. The call waits for any other refresh into `out`. To add `stays`, `key_file` must contain the key
    that the model was trained with. `allow_loss` accepts a catalogue that lacks over a quarter of the model's POIs.
    """
    _check_labels_have_stays(labels, stays)
    if pois is None and stays is None:
        raise InvalidOptionError("refresh has no input: pass --pois, --stays, --pings or --broker")
    read_options = ReadOptions(**read_kwargs)
    key_path = resolve_key_file(key_file, *_list_directories(model, out))
    with nullcontext() if out is None else persistence.begin_refresh(Path(out), key_path) as commit:
        artifact = model._artifact if isinstance(model, Model) else persistence.load_model(Path(model))
        changes = []
        if pois is not None:
            artifact, change = refresh_catalogue(artifact, read_catalogue(pois, read_options, progress), allow_loss)
            changes.append(change)
        if stays is not None:
            key = load_key(key_path, artifact.ledger.key_id)
            groups = read_training_stays(stays, labels, read_options, artifact.catalogue, progress)
            artifact, change = refresh_statistics(Predictor(artifact, device), groups, key, progress)
            changes.append(change)
        if commit is not None:
            artifact = commit(artifact)
    return Model(artifact, device, changes)


def rollback(model: StrPath, device: Device = "auto") -> Model:
    """Restore the model that the last refresh into the directory `model` replaced. A second call undoes the first."""
    return Model(persistence.roll_back_model(Path(model)), device)


def evaluate(
    model: Model | StrPath,
    stays: Source,
    *,
    labels: Source | None = None,
    compare: Source | None = None,
    report: StrPath | None = None,
    redact: Sequence[str] = (),
    finalize_after: timedelta = timedelta(hours=24),
    device: Device = "auto",
    progress: ProgressReporter = ignore_progress,
    **read_kwargs: Unpack[ReadKwargs],
) -> Evaluation:
    """Measure the accuracy of `model` on `stays`, whose labels are hidden from the model.

    `compare` is the training stays, on which the baselines, the paper's method and the ablations are then fitted.
    `report` is the path of an HTML report to write. `redact` excludes the matching POIs from that report.
    """
    if report is not None:
        check_replaceable(check_output(report, unwrap_pings(stays), labels, compare), is_report, "a report")
    predictor = _resolve_model(model, device)._predictor
    read_options = ReadOptions(**read_kwargs)
    catalogue = predictor.artifact.catalogue
    builder = VisitBuilder(predictor, VisitOptions(redact=redact))
    test_stays, eval_mask = read_evaluation_stays(stays, labels, read_options, catalogue, progress)
    training_stays = None
    if compare is not None:
        training_stays = LabelledStays.concat(read_labelled_stays(compare, read_options, catalogue, progress))

    windows = test_stays.build_windows(predictor.assign_initial_pois(test_stays.rows), LOOKAHEAD_STAYS)
    final_ranking = rank_parallel(predictor, windows, RANKING_SIZE)
    finalize_after_ms = finalize_after // timedelta(milliseconds=1)
    evaluation = evaluate_predictor(
        predictor, test_stays, eval_mask, windows.rows, final_ranking, training_stays, finalize_after_ms, progress
    )
    if report is not None:
        predicted_pois, _ = final_ranking.get_predictions()
        visible_pois = np.where(builder.is_redacted(predicted_pois), NO_POI_LABEL, predicted_pois)
        visit_summary = summarize_visits(catalogue, test_stays[eval_mask], visible_pois[eval_mask])
        examples = _sample_examples(builder, catalogue, test_stays, windows, eval_mask)
        with open_replacement(Path(report)) as file:
            file.write(render_report(evaluation, visit_summary, examples).encode())
    return evaluation


def _sample_examples(
    builder: VisitBuilder, catalogue: Catalogue, stays: LabelledStays, windows: Windows, eval_mask: Bools
) -> list[tuple[Explanation, str | None]]:
    """Explain a reproducible sample of the stays in `eval_mask` whose label is not redacted.

    Each explanation is paired with the id of the true POI: "" for no POI, and None for an unlabelled stay.
    """
    eligible_indexes = np.flatnonzero(eval_mask & ~builder.is_redacted(stays.labels))
    sample_indexes = np.random.default_rng(0).permutation(eligible_indexes)[:_REPORT_EXAMPLE_COUNT]
    labels = stays.labels[sample_indexes]
    true_poi_ids = [
        None if label == UNLABELLED else poi_id or ""
        for label, poi_id in zip(labels, catalogue.ids.take(labels), strict=True)
    ]
    return list(zip(explain_targets(builder, windows.select(sample_indexes)), true_poi_ids, strict=True))


def _check_labels_have_stays(labels: Source | None, stays: Source | None) -> None:
    if labels is not None and stays is None:
        raise InvalidOptionError("--labels needs the --stays or --pings that the labels refer to")


def _list_directories(*models: Model | StrPath | None) -> list[Path]:
    return [Path(model) for model in models if model is not None and not isinstance(model, Model)]


def _resolve_model(model: Model | StrPath, device: Device) -> Model:
    return model if isinstance(model, Model) else load(model, device)
