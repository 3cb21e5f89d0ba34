"""Scores stays with their labels hidden, and compares the predictions with the labels.

The fields of the dataclasses and the method names are the keys and values of `evaluate --json`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.evaluation.baselines import rank_by_nearest_labels, rank_with_boosted_trees, rank_with_nishida
from poiformer.evaluation.metrics import (
    Bin,
    Estimate,
    Result,
    compute_bins,
    compute_calibration_error,
    compute_count_error,
    compute_f1,
    compute_reliability_bins,
    estimate_mean,
    evaluate_ranking,
)
from poiformer.evaluation.rules import NEAREST_POI, rank_by_rules
from poiformer.features.nearest import find_nearest_pois
from poiformer.features.windows import Windows
from poiformer.inference.labelled_stays import UNLABELLED, LabelledStays
from poiformer.inference.parallel import rank_parallel
from poiformer.inference.predictor import Predictor
from poiformer.inference.ranking import Ranking
from poiformer.model.artifact import ModelArtifact
from poiformer.model.config import Ablation
from poiformer.monitoring.drift.rules import FeedWarning, check_catalogue, detect_drift
from poiformer.schema.row_layout import LOOKAHEAD_STAYS, MAX_LOOKAHEAD_STAYS
from poiformer.training.thread_limits import limit_blas_threads
from poiformer.training.train import TrainOptions, train_model
from poiformer.utils.arrays import Bools, Ints, Structs
from poiformer.utils.progress import ProgressReporter

FINAL_METHOD = "final"
RANKING_SIZE = 10
_PROVISIONAL_METHOD = "provisional"
_ABLATION_METHODS: dict[Ablation, str] = {
    "kde": "final, without the KDE",
    "transformer": "final, without the transformer prior",
    "history": "final, without personal history",
}
_DENSITY_RADIUS_M = 50
_DENSITY_BIN_EDGES = (2, 4, 8, 16, 32)  # POIs within that radius
_MAX_CATEGORY_BINS = 15


@dataclass(frozen=True)
class Accuracy:
    """The metrics over the labelled stays. All but `results` are of the final pass."""

    stays: int
    results: list[Result]
    delayed_gain: Estimate  # top-1 accuracy of the final pass minus that of the provisional pass
    calibration_error: float
    expected_count_error: float  # the count error when each candidate is counted with its probability
    no_poi_f1: float | None  # None if every label is a POI
    reliability: list[Bin]
    by_density: list[Bin]
    by_category: list[Bin]


@dataclass(frozen=True)
class Evaluation:
    model_version: str
    stays: int
    users: int
    coverage: float  # the share of stays that are attributed to a POI
    confidence: float  # the mean probability of the predictions
    agreement_with_nearest: float  # the share of predictions that are the nearest POI
    changed_by_delay: float  # the share of stays whose final and provisional predictions differ
    warnings: list[FeedWarning]  # from drift detection
    accuracy: Accuracy | None = None  # None if no stay has a label

    def top_1(self, method: str = FINAL_METHOD) -> float:
        """Return the top-1 accuracy of `method`. Raise KeyError if `accuracy` has no result for it."""
        results = self.accuracy.results if self.accuracy else []
        return {result.method: result.top_1.value for result in results}[method]


@limit_blas_threads()
def evaluate_predictor(
    predictor: Predictor,
    stays: LabelledStays,
    is_evaluated: Bools,
    rows: Structs,
    final: Ranking,
    training: LabelledStays | None,
    finalize_after_ms: int,
    progress: ProgressReporter,
) -> Evaluation:
    """Evaluate `predictor` on the `stays` for which `is_evaluated` holds. The others serve only as context.

    `rows` is the result of `assign_initial_pois` for `stays`, and `final` is their ranking in the final pass.
    If `training` is given, the learned baselines, the paper's method and the ablations are fitted on it and included.
    """
    artifact = predictor.artifact
    is_labelled = is_evaluated & (stays.labels != UNLABELLED)
    advance = progress("Scoring", 4 if is_labelled.any() else 1)

    def rank_windows(windows: Windows) -> Ranking:
        ranking = rank_parallel(predictor, windows, RANKING_SIZE)
        advance(1)
        return ranking

    rankings = rank_by_rules(artifact, stays)
    provisional = rank_windows(stays.build_windows(rows, 0))
    predictions, probabilities = final.get_predictions()
    nearest_pois, _ = rankings[NEAREST_POI].get_predictions()
    provisional_predictions, _ = provisional.get_predictions()
    evaluation = Evaluation(
        model_version=artifact.version,
        stays=int(is_evaluated.sum()),
        users=len(np.unique(stays.user_index[is_evaluated])),
        coverage=float(np.mean(predictions >= 0, where=is_evaluated)),
        confidence=float(probabilities.mean(where=is_evaluated)),
        agreement_with_nearest=float(np.mean(predictions == nearest_pois, where=is_evaluated)),
        changed_by_delay=float(np.mean(predictions != provisional_predictions, where=is_evaluated)),
        warnings=detect_drift(predictor, stays, is_evaluated).warnings + check_catalogue(artifact.settings),
    )
    if not is_labelled.any():
        return evaluation

    if training:
        rankings.update(_iter_comparison_rankings(predictor, training, stays, progress))
    rankings[_PROVISIONAL_METHOD] = provisional
    timely_counts = _count_lookahead_before_timeout(stays.rows, finalize_after_ms)
    rankings["final, later stays cut at the timeout"] = rank_windows(stays.build_windows(rows, timely_counts))
    rankings[FINAL_METHOD] = final
    rankings["final, all later stays"] = rank_windows(stays.build_windows(rows, MAX_LOOKAHEAD_STAYS))
    confirmed_rows = predictor.assign_initial_pois(stays.apply_labels(artifact.catalogue))
    confirmed_windows = stays.build_windows(rows, LOOKAHEAD_STAYS)._replace(earlier_rows=confirmed_rows)
    rankings["final, earlier stays confirmed"] = rank_windows(confirmed_windows)
    rankings = {method: ranking.select(is_labelled) for method, ranking in rankings.items()}
    return replace(evaluation, accuracy=_compute_accuracy(artifact, stays[is_labelled], rankings))


def _count_lookahead_before_timeout(rows: Structs, finalize_after_ms: int) -> Ints:
    """Return how many later stays a worker would receive within `finalize_after_ms`, if each is sent when it ends."""
    send_time_ms = np.maximum(rows["arrival_ms"], rows["departure_ms"])
    counts = np.zeros(len(rows), np.int64)
    for lag in range(1, LOOKAHEAD_STAYS + 1):
        counts[:-lag] += (counts[:-lag] == lag - 1) & (send_time_ms[lag:] - send_time_ms[:-lag] <= finalize_after_ms)
    return counts


def _iter_comparison_rankings(
    predictor: Predictor, training: LabelledStays, stays: LabelledStays, progress: ProgressReporter
) -> Iterator[tuple[str, Ranking]]:
    """Fit each learned baseline, the paper's method and each ablation, and yield its name and ranking of `stays`."""
    artifact = predictor.artifact
    if (training.labels >= 0).any():
        yield "vote of the 15 nearest labelled stays", rank_by_nearest_labels(training, stays)
        advance = progress("Fitting baselines", 2)
        yield "Nishida-style Bayesian model (our reading)", rank_with_nishida(artifact, training, stays)
        advance(1)
        yield "SafeGraph-style ranker, no polygons (our reading)", rank_with_boosted_trees(artifact, training, stays)
        advance(1)

    def train_predictor(options: TrainOptions) -> Predictor:
        return Predictor(train_model(artifact.catalogue, training, options, progress), options.device)

    def rank_rows(variant: Predictor, rows: Structs) -> Ranking:
        windows = stays.build_windows(variant.assign_initial_pois(rows), LOOKAHEAD_STAYS)
        return variant.rank_candidates(windows, RANKING_SIZE)

    options = TrainOptions(effort=artifact.settings.effort, device=predictor.device)
    paper_predictor = train_predictor(replace(options, method="paper"))
    yield "equation 6, true context", rank_rows(paper_predictor, stays.apply_labels(artifact.catalogue))
    yield "equation 6, guessed context", rank_rows(paper_predictor, stays.rows)
    for ablation, method in _ABLATION_METHODS.items():
        yield method, rank_rows(train_predictor(replace(options, ablation=ablation)), stays.rows)


def _compute_accuracy(artifact: ModelArtifact, stays: LabelledStays, rankings: dict[str, Ranking]) -> Accuracy:
    """Compare `rankings`, by method, with the labels of `stays`, all of which must have one."""
    labels = stays.labels
    final = rankings[FINAL_METHOD]
    predictions, probabilities = final.get_predictions()
    is_correct = predictions == labels
    is_nearest_correct = rankings[NEAREST_POI].get_predictions()[0] == labels
    is_provisional_correct = rankings[_PROVISIONAL_METHOD].get_predictions()[0] == labels
    reliability = compute_reliability_bins(probabilities, is_correct)
    return Accuracy(
        stays=len(labels),
        results=[evaluate_ranking(method, ranking, labels, stays.user_index) for method, ranking in rankings.items()],
        delayed_gain=estimate_mean(is_correct.astype(float) - is_provisional_correct, stays.user_index),
        calibration_error=compute_calibration_error(reliability),
        expected_count_error=compute_count_error(final.pois, final.probabilities.ravel(), labels),
        no_poi_f1=compute_f1(predictions < 0, labels < 0),
        reliability=reliability,
        by_density=compute_bins(*_group_by_density(artifact, stays.rows), is_correct, is_nearest_correct),
        by_category=compute_bins(*_group_by_category(artifact.catalogue, labels), is_correct, is_nearest_correct),
    )


def _group_by_density(artifact: ModelArtifact, rows: Structs) -> tuple[Ints, list[str]]:
    """Return each stay's bin by the number of POIs within _DENSITY_RADIUS_M, and the names of the bins."""
    max_count = _DENSITY_BIN_EDGES[-1]
    pois, _ = find_nearest_pois(artifact.catalogue, artifact.index, rows, _DENSITY_RADIUS_M, max_count)
    names = [f"{low} to {high - 1}" for low, high in pairwise((0, *_DENSITY_BIN_EDGES))]
    return np.digitize((pois >= 0).sum(axis=1), _DENSITY_BIN_EDGES), [*names, f"{max_count} or more"]


def _group_by_category(catalogue: Catalogue, labels: Ints) -> tuple[Ints, list[str]]:
    """Return the frequency rank of each label's first category, and the names of the most frequent categories."""
    category_by_set = catalogue.category_sets.list.first().fill_null("no category").to_numpy()
    poi_categories = category_by_set[catalogue.arrays.detail["category_set"][labels]]
    categories = np.where(labels >= 0, poi_categories, "no catalogued place").astype(str)
    names, name_index, counts = np.unique(categories, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return np.argsort(order)[name_index], names[order[:_MAX_CATEGORY_BINS]].tolist()
