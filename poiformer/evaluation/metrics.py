"""Metrics of a ranking against true labels. The fields of the dataclasses are keys of `evaluate --json`."""

from dataclasses import dataclass

import numpy as np

from poiformer.inference.ranking import Ranking
from poiformer.utils.arrays import Bools, Floats, Ints

NOT_RANKED = 99  # the rank of a label that a ranking does not contain
_BOOTSTRAP_RESAMPLES = 1000
_BOOTSTRAP_BATCH_SIZE = 20
_RELIABILITY_BIN_COUNT = 15


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval: bootstrapped over users and, for a proportion, at least as wide as Wilson's."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Bin:
    label: str
    stays: int
    accuracy: float
    reference: float  # the value to compare `accuracy` with: the mean probability, or the nearest POI's accuracy


@dataclass(frozen=True)
class Result:
    method: str
    top_1: Estimate
    top_3: Estimate
    top_5: Estimate
    count_error: float  # see `compute_count_error`
    at_pois: float | None  # top-1 accuracy over the stays whose label is a POI
    precision: float | None  # top-1 accuracy over the stays whose prediction is a POI


def evaluate_ranking(method: str, ranking: Ranking, labels: Ints, user_index: Ints) -> Result:
    ranks = compute_label_ranks(ranking, labels)
    predictions, _ = ranking.get_predictions()
    is_correct = predictions == labels

    def compute_accuracy(mask: Bools) -> float | None:
        return float(is_correct[mask].mean()) if mask.any() else None

    return Result(
        method=method,
        top_1=estimate_mean(ranks < 1, user_index),
        top_3=estimate_mean(ranks < 3, user_index),
        top_5=estimate_mean(ranks < 5, user_index),
        count_error=compute_count_error(predictions, None, labels),
        at_pois=compute_accuracy(labels >= 0),
        precision=compute_accuracy(predictions >= 0),
    )


def compute_label_ranks(ranking: Ranking, labels: Ints) -> Ints:
    """Return the 0-based rank of each of `labels`, or NOT_RANKED. No POI is ranked by probability, like a candidate."""
    precedes_no_poi = (ranking.pois >= 0) & (ranking.probabilities >= ranking.no_poi_probability[:, None])
    is_match = ranking.pois == labels[:, None]
    column = is_match.argmax(axis=1)
    poi_ranks = np.where(is_match.any(axis=1), column + ~precedes_no_poi[np.arange(len(column)), column], NOT_RANKED)
    is_no_poi_ranked = (ranking.no_poi_probability > 0) | (ranking.pois[:, 0] < 0)
    no_poi_ranks = np.where(is_no_poi_ranked, precedes_no_poi.sum(axis=1), NOT_RANKED)
    return np.where(labels >= 0, poi_ranks, no_poi_ranks)


def estimate_mean(values: Floats | Bools, user_index: Ints) -> Estimate:
    """Return the mean of `values` over stays. The bootstrap resamples users, since a user's stays are correlated."""
    from scipy.stats import binomtest, bootstrap  # slow to import

    _, user_index = np.unique(user_index, return_inverse=True)
    user_sums = np.bincount(user_index, values)
    user_stay_counts = np.bincount(user_index)
    mean = float(values.mean())
    low = mean
    high = mean
    if values.dtype == bool:  # the bootstrap interval has zero width if all values are equal, or there is one user
        low, high = binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")
    if len(user_sums) > 1:
        interval = bootstrap(
            (user_sums, user_stay_counts),
            lambda sums, stay_counts, axis: sums.sum(axis) / stay_counts.sum(axis),
            n_resamples=_BOOTSTRAP_RESAMPLES,
            batch=_BOOTSTRAP_BATCH_SIZE,
            paired=True,
            method="percentile",
            rng=0,
        ).confidence_interval
        low = min(low, interval.low)
        high = max(high, interval.high)
    return Estimate(mean, float(low), float(high))


def compute_count_error(pois: Ints, weights: Floats | None, labels: Ints) -> float:
    """Return the absolute error of the visit counts, summed over POIs and divided by the true number of visits.

    Each entry of `pois` counts with its entry in the flat `weights`, or else as 1. An entry of -1 is ignored.
    """
    bin_count = max(pois.max(), labels.max()) + 2
    predicted_counts = np.bincount(pois.ravel() + 1, weights, bin_count)[1:]
    true_counts = np.bincount(labels + 1, minlength=bin_count)[1:]
    return float(np.abs(predicted_counts - true_counts).sum() / max(true_counts.sum(), 1))


def compute_reliability_bins(probabilities: Floats, is_correct: Bools) -> list[Bin]:
    """Return the accuracy in equal-width bins of `probabilities`, each named by its lower edge."""
    bin_index = np.minimum(probabilities * _RELIABILITY_BIN_COUNT, _RELIABILITY_BIN_COUNT - 1).astype(np.int64)
    names = [f"{index / _RELIABILITY_BIN_COUNT:.2f}" for index in range(_RELIABILITY_BIN_COUNT)]
    return compute_bins(bin_index, names, is_correct, probabilities)


def compute_calibration_error(bins: list[Bin]) -> float:
    """Return the expected calibration error of the reliability `bins`."""
    total_error = sum(bin_.stays * abs(bin_.accuracy - bin_.reference) for bin_ in bins)
    return total_error / sum(bin_.stays for bin_ in bins)


def compute_bins(bin_index: Ints, names: list[str], is_correct: Bools, reference: Floats | Bools) -> list[Bin]:
    """Return a bin for each of `names` that has stays. A stay whose `bin_index` is beyond `names` is ignored."""
    bins = []
    for index, name in enumerate(names):
        mask = bin_index == index
        if mask.any():
            bins.append(Bin(name, int(mask.sum()), float(is_correct[mask].mean()), float(reference[mask].mean())))
    return bins


def compute_f1(predicted: Bools, actual: Bools) -> float | None:
    """Return the F1 score, or None if `actual` has no positives."""
    from sklearn.metrics import f1_score  # takes seconds to import

    return float(f1_score(actual, predicted)) if actual.any() else None
