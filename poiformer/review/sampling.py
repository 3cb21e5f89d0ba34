"""Selection of the stays to review. Stays marked `history` are context only, and are never selected."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from poiformer.io.stays import TrajectoryGroup


class ReviewSelection(NamedTuple):
    trajectories: TrajectoryGroup  # all stays of the users who have a selected stay, with the column `is_selected`
    eligible_count: int  # the number of stays that could have been selected


def select_user_stays(groups: Iterable[TrajectoryGroup], user_id: str, max_count: int) -> ReviewSelection | None:
    """Select the latest `max_count` stays of `user_id`. Return None if the user has no eligible stay."""
    matches = [stays for group in groups if (stays := group.select_user(user_id).stays).height]
    eligible_count = _count_eligible(matches[0]) if matches else 0
    if not eligible_count:
        return None
    is_eligible = ~pl.col("history")
    is_selected = is_eligible & (is_eligible.cum_sum(reverse=True) <= max_count)
    return _build_selection(matches[0].with_columns(is_selected=is_selected), eligible_count)


def sample_review_stays(groups: Iterable[TrajectoryGroup], sample_size: int, seed: int) -> ReviewSelection | None:
    """Select `sample_size` stays by reservoir sampling. Return None if no stay is eligible.

    The sample is uniform over stays, not users, so that its accuracy estimates the accuracy on all stays.
    """
    rng = np.random.default_rng(seed)
    reservoir: pl.DataFrame | None = None
    eligible_count = 0
    is_selected = pl.col("sample_key").rank("ordinal") <= sample_size
    for group in groups:
        sample_keys = pl.when(~pl.col("history")).then(pl.Series(rng.random(group.stays.height)))
        stays = group.stays.with_columns(sample_key=sample_keys)
        if reservoir is not None:
            stays = pl.concat([reservoir, stays])
        reservoir = stays.filter(pl.col("user_id").is_in(stays.filter(is_selected)["user_id"].implode()))
        eligible_count += _count_eligible(group.stays)
    if reservoir is None or not eligible_count:
        return None
    return _build_selection(reservoir.with_columns(is_selected=is_selected.fill_null(False)), eligible_count)


def _count_eligible(stays: pl.DataFrame) -> int:
    return int((~stays["history"]).sum())


def _build_selection(stays: pl.DataFrame, eligible_count: int) -> ReviewSelection:
    return ReviewSelection(TrajectoryGroup(stays, [], stays.height, 0), eligible_count)
