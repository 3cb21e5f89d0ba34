"""Counts visits and distinct visitors, and averages dwell time, for each POI, venue and brand."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import polars as pl

from poiformer.errors import InvalidOptionError
from poiformer.foot_traffic.suppression import Level, Period, select_counted_visitors
from poiformer.io.paths import check_output
from poiformer.io.rejections import RejectionHandler, raise_rejection
from poiformer.io.sources import ReadOptions, Source
from poiformer.io.visits import read_current_visits
from poiformer.io.writers import OutputKind, write_output
from poiformer.utils.progress import ProgressReporter, ignore_progress
from poiformer.utils.temporary_directory import create_temporary_directory
from poiformer.utils.time_units import MINUTE_MS

_TRAFFIC_SCHEMA = pl.Schema(
    {
        "level": pl.String,
        "id": pl.String,
        "name": pl.String,
        "date": pl.Date,
        "visits": pl.Int64,
        "visitors": pl.Int64,
        "mean_dwell_min": pl.Float64,
    }
)
_BATCH_ENTRY_COUNT = 500_000  # the approximate number of (user, POI, day) entries that are in memory at a time


def traffic(
    visits: Source,
    out: str | PathLike[str] | None = None,
    *,
    by: Period = "day",
    min_visitors: int = 5,
    everyone: bool = False,
    on_rejected: RejectionHandler = raise_rejection,
    progress: ProgressReporter = ignore_progress,
) -> Any:
    """Return one row for each POI, venue or brand and each local day or week (`by`).

    Groups of fewer than `min_visitors` users are suppressed. Residents and staff are counted only with `everyone`.
    The result is a pandas frame if `visits` is one, and otherwise a Polars frame. With `out`, write the rows to that
    file instead, and return their number.
    """
    if by not in get_args(Period):
        raise InvalidOptionError(f"--by must be day or week, not {by!r}")
    if min_visitors < 1:
        raise InvalidOptionError(f"--min-visitors must be at least 1, not {min_visitors}")

    def generate_table() -> Iterator[pl.DataFrame]:
        """Yield the whole table once. As a generator, it reads nothing until the output path has been checked."""
        with create_temporary_directory() as directory:
            spill_paths: list[Path] = []
            for frame in read_current_visits(visits, ReadOptions(on_rejected=on_rejected), progress):
                spill_paths.append(directory / f"{len(spill_paths)}.parquet")
                _aggregate_by_visitor(frame, everyone).write_parquet(spill_paths[-1], compression="lz4")
            if spill_paths:
                yield _build_table(pl.scan_parquet(spill_paths, glob=False), by, min_visitors)
            else:
                yield _TRAFFIC_SCHEMA.to_frame()

    if out is not None:
        output_kind = OutputKind("a file of traffic", _TRAFFIC_SCHEMA, "mean_dwell_min")
        return write_output(generate_table(), check_output(out, visits), output_kind)
    [table] = generate_table()
    return table.to_pandas() if hasattr(visits, "iloc") else table


def _aggregate_by_visitor(visits: pl.DataFrame, include_residents_and_staff: bool) -> pl.DataFrame:
    """Return one entry for each user, POI and day, with its visit count and total dwell.

    A visit counts fully for its top POI, because weighting the candidates by probability gives larger errors.
    """
    visits = visits.drop_nulls("poi_id")
    if not include_residents_and_staff:
        # A role is inferred only after several days, so it is applied to all of that user's visits to the POI.
        is_home_or_work = pl.col("role").is_in(["home", "work"]).any().over("user_id", "poi_id")
        visits = visits.filter(~is_home_or_work)  # "passing" visits have no poi_id and were dropped above
    dwell_ms = pl.col("departure_ms") - pl.col("arrival_ms")
    visitors = visits.group_by("user_id", "poi_id", pl.col("day").cast(pl.Date)).agg(
        pl.col("poi_name", "parent_poi_id", "brand").max(),
        visits=pl.len(),
        dwell_count=dwell_ms.count(),
        dwell_ms=dwell_ms.sum(),
    )
    return visitors.with_columns(week=pl.col("day").dt.truncate("1w")).sort("week")


def _build_table(visitors: pl.LazyFrame, period: Period, min_visitors: int) -> pl.DataFrame:
    """Return the sorted traffic table. No block spans two weeks, so `visitors` is loaded in batches of whole weeks."""
    poi_names, venue_ids, week_sizes = pl.collect_all(
        [
            visitors.group_by(id="poi_id").agg(name=pl.col("poi_name").max()),
            visitors.select("parent_poi_id").drop_nulls().unique(),
            visitors.group_by("week").len().sort("week"),
        ],
        engine="streaming",
    )
    visitors = visitors.drop("poi_name").with_columns(is_venue=pl.col("poi_id").is_in(venue_ids.to_series().implode()))
    tables = [_TRAFFIC_SCHEMA.to_frame()]
    for _, batch_weeks in week_sizes.group_by(batch=pl.col("len").cast(pl.Int64).cum_sum() // _BATCH_ENTRY_COUNT):
        batch = visitors.filter(pl.col("week").is_between(batch_weeks["week"][0], batch_weeks["week"][-1])).collect()
        for level, members in select_counted_visitors(batch, period, min_visitors):
            rows = _aggregate_members(members, min_visitors).with_columns(level=pl.lit(level))
            rows = rows.with_columns(name="id") if level == "brand" else rows.join(poi_names, on="id", how="left")
            tables.append(rows.select(pl.col(name).cast(dtype) for name, dtype in _TRAFFIC_SCHEMA.items()))
    return pl.concat(tables).sort(pl.col("level").cast(pl.Enum(get_args(Level))), "id", "date")


def _aggregate_members(members: pl.DataFrame, min_visitors: int) -> pl.DataFrame:
    """Aggregate `members` into one row for each `id` and `date`.

    A block contributes to the mean dwell only if at least `min_visitors` of its users have a departure.
    """
    includes_dwell = pl.col("user_id").filter(pl.col("dwell_count") > 0).n_unique().over("block", "id") >= min_visitors
    dwell_count = pl.col("dwell_count").filter("includes_dwell").sum()
    mean_dwell_min = pl.col("dwell_ms").filter("includes_dwell").sum() / dwell_count / MINUTE_MS
    return (
        members.with_columns(includes_dwell=includes_dwell)
        .group_by("id", "date")
        .agg(
            pl.col("visits").sum(),
            visitors=pl.col("user_id").n_unique(),
            mean_dwell_min=pl.when(dwell_count > 0).then(mean_dwell_min.round(1)),
        )
    )
