import numpy as np
import pytest

from poiformer.evaluation.metrics import (
    NOT_RANKED,
    compute_calibration_error,
    compute_count_error,
    compute_label_ranks,
    compute_reliability_bins,
    estimate_mean,
)
from poiformer.inference.ranking import Ranking


def test_no_poi_is_ranked_among_candidates_by_probability():
    ranking = Ranking(np.tile([7, 8, -1], (4, 1)), np.tile([0.5, 0.1, 0], (4, 1)), np.full(4, 0.4), np.zeros(4))
    assert compute_label_ranks(ranking, np.array([7, -1, 8, 9])).tolist() == [0, 1, 2, NOT_RANKED]


def test_count_error_is_zero_if_errors_cancel():
    assert compute_count_error(np.array([1, 0]), None, np.array([0, 1])) == 0
    assert compute_count_error(np.array([1, 1, -1]), None, np.array([0, 1, -1])) == 1


def test_calibration_error_is_mean_gap_between_probability_and_accuracy():
    bins = compute_reliability_bins(np.array([0.9, 0.9, 0.5, 0.5]), np.array([True, False, True, False]))
    assert compute_calibration_error(bins) == pytest.approx(0.2)


def test_interval_is_wider_if_stays_belong_to_few_users():
    values = np.repeat([0.0, 1.0, 0.0, 1.0], 100)
    few_users = estimate_mean(values, np.arange(400) // 100)
    many_users = estimate_mean(values, np.arange(400))
    assert few_users.high - few_users.low > 5 * (many_users.high - many_users.low) > 0
