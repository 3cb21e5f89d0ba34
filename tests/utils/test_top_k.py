import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from poiformer.utils.top_k import insert_top_k, select_top_k


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 9)), st.integers(1, 6))
def test_insert_top_k_matches_stable_sort(scores, k):
    top_ids = np.empty(k, np.int64)
    top_scores = np.empty(k)
    count = 0
    for index, score in enumerate(scores):
        count = insert_top_k(top_ids, top_scores, count, index, float(score))
    assert top_ids[:count].tolist() == sorted(range(len(scores)), key=lambda index: -scores[index])[:k]


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([0, 5, 40, 200]), st.integers(1, 32), st.integers(0, 99))
def test_select_top_k_matches_stable_sort(score_count, k, seed):
    scores = np.random.default_rng(seed).integers(30, size=score_count).astype(float)
    top_ids = np.empty(k, np.int64)
    selected_count = select_top_k(np.arange(score_count), scores.copy(), top_ids)
    assert top_ids[:selected_count].tolist() == np.argsort(-scores, kind="stable")[:k].tolist()
