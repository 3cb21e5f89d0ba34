"""Decides which visits each row of a traffic table counts, so that no subtraction of rows isolates a small group.

Visits are partitioned into blocks of at least `min_visitors` users. The partition is the same for every period and
level, and a row counts a block entirely or not at all. Any sum or difference of rows therefore consists of whole
blocks.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import polars as pl

Period = Literal["day", "week"]  # each is also a column of `visitors`, which holds the first day of that period
Level = Literal["poi", "parent", "brand"]


class Scope(NamedTuple):
    level: Level
    period: Period


# Each scope forms blocks from the visits that are not yet in a block, so earlier scopes have more complete counts.
_SCOPES = (
    Scope("poi", "day"),
    Scope("poi", "week"),
    Scope("parent", "day"),
    Scope("brand", "day"),
    Scope("parent", "week"),
    Scope("brand", "week"),
)
# The ids of the rows that a visit belongs to. A venue counts its own visits and its tenants', and can be a tenant.
_ROW_IDS = {
    "poi": [pl.col("poi_id")],
    "parent": [pl.when("is_venue").then("poi_id"), pl.col("parent_poi_id")],
    "brand": [pl.col("brand")],
}
_ROW_KEY = ("id", "date")


def select_counted_visitors(
    visitors: pl.DataFrame, period: Period, min_visitors: int
) -> Iterator[tuple[Level, pl.DataFrame]]:
    """Yield for each level the entries of `visitors` that its rows count, with the row's `id` and `date`, and `block`.

    `visitors` has one entry for each user, POI and day, and holds whole weeks.
    """
    # A POI whose brand or venue changes between catalogues keeps one for the week, so that its blocks stay whole.
    visitors = visitors.with_columns(pl.col("parent_poi_id", "brand").max().over("poi_id", "week"))
    visitors = visitors.with_row_index("entry")
    assigned_entries = visitors.clear().with_columns(block=pl.col("entry"))
    for scope in _SCOPES:
        members = _select_whole_blocks(assigned_entries, scope)
        new_blocks = _build_blocks(visitors, members, scope, min_visitors)
        if scope.period == period:
            yield scope.level, pl.concat([members, new_blocks.select(members.columns)])
        assigned_entries = pl.concat([assigned_entries, new_blocks.select(assigned_entries.columns)])
        visitors = visitors.join(new_blocks, on="entry", how="anti")


def _select_whole_blocks(assigned_entries: pl.DataFrame, scope: Scope) -> pl.DataFrame:
    """Return the entries of `assigned_entries` with each row of `scope` that contains their whole block."""
    entries = assigned_entries.with_columns(block_size=pl.len().over("block"), date=scope.period)
    members = pl.concat(entries.with_columns(id=row_id) for row_id in _ROW_IDS[scope.level]).drop_nulls("id")
    return members.filter(pl.len().over("block", *_ROW_KEY) == pl.col("block_size")).drop("block_size")


def _build_blocks(visitors: pl.DataFrame, members: pl.DataFrame, scope: Scope, min_visitors: int) -> pl.DataFrame:
    """Pool `visitors` by row of `scope`, and return the pools of `min_visitors` users as blocks.

    `members` are the entries that those rows already count. A block adds to a row either no distinct user or at
    least `min_visitors`, since the difference between two rows' visitor counts reveals that number.
    """
    pools = visitors.with_columns(id=pl.coalesce(_ROW_IDS[scope.level]), date=scope.period).drop_nulls("id")
    has_enough_users = pl.col("user_id").n_unique().over(_ROW_KEY) >= min_visitors
    user_key = [*_ROW_KEY, "user_id"]
    counted_users = pools.join(members, on=user_key, how="semi")
    new_users = pools.join(members, on=user_key, how="anti").filter(has_enough_users)
    blocks = pl.concat([counted_users, new_users]).filter(has_enough_users)
    return blocks.with_columns(block=pl.col("entry").min().over(_ROW_KEY))
