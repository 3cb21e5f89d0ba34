"""Top-k selection for Numba kernels. Of two equal scores, the earlier entry ranks first."""

from poiformer.utils.arrays import Floats, Ints
from poiformer.utils.jit import inlined

_MAX_RANK_COUNTING_SIZE = 96  # a longer input is first reduced to k entries by insertion


@inlined
def insert_top_k(ids: Ints, scores: Floats, count: int, new_id: int, new_score: float) -> int:
    """Insert an entry into the first `count` of `ids` and `scores`, which are sorted by descending score.

    Return the new count. If the arrays are full, the entry with the lowest score is dropped.
    """
    if count == len(ids) and new_score <= scores[count - 1]:
        return count
    index = min(count, len(ids) - 1)
    while index and scores[index - 1] < new_score:
        ids[index] = ids[index - 1]
        scores[index] = scores[index - 1]
        index -= 1
    ids[index] = new_id
    scores[index] = new_score
    return min(count + 1, len(ids))


@inlined
def select_top_k(ids: Ints, scores: Floats, top_ids: Ints) -> int:
    """Fill `top_ids` with the `ids` of the highest `scores`, in descending order, and return how many were written.

    `ids` and `scores` may be overwritten. Each entry's rank is found by counting the entries that outrank it. This
    takes more comparisons than sorting, but they vectorize and have no branch to mispredict.
    """
    count = len(ids)
    if count > _MAX_RANK_COUNTING_SIZE:
        count = 0
        for i in range(len(ids)):  # in place: no entry is written before it has been read
            count = insert_top_k(ids[: len(top_ids)], scores[: len(top_ids)], count, ids[i], scores[i])
    for i in range(count):
        rank = 0
        for j in range(count):
            rank += (scores[j] > scores[i]) | ((scores[j] == scores[i]) & (j < i))
        if rank < len(top_ids):
            top_ids[rank] = ids[i]
    return min(count, len(top_ids))
