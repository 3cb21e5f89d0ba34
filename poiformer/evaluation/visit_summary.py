"""Attributed visits by POI and by category. Someone who knows the area can check these without labels."""

from typing import NamedTuple

import polars as pl

from poiformer.catalogue.catalogue import Catalogue
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.priors.local_time import get_dwell_ms, get_local_hour
from poiformer.utils.arrays import Ints
from poiformer.utils.time_units import MINUTE_MS

MIN_VISITORS = 5  # a row with fewer could reveal an individual's behaviour
_MAX_ROWS = 15


class VisitSummary(NamedTuple):
    """The POIs and the categories with the most visitors."""

    pois: pl.DataFrame  # name, category, visits, visitors, dwell_min
    categories: pl.DataFrame  # category, visits, visitors, dwell_min, and the list `arrival_hours`


def summarize_visits(catalogue: Catalogue, stays: LabelledStays, predictions: Ints) -> VisitSummary:
    """Aggregate `stays` by `predictions`, which has a POI index for each, or a negative value to exclude it."""
    has_poi = predictions >= 0
    pois = predictions[has_poi]
    rows = stays.rows[has_poi]
    category_by_set = catalogue.category_sets.list.first().fill_null("no category")
    visits = pl.DataFrame(
        {
            "poi": pois,
            "category": category_by_set.gather(catalogue.arrays.detail["category_set"][pois]),
            "user": stays.user_index[has_poi],
            "hour": get_local_hour(rows).astype(int),
            "dwell_ms": get_dwell_ms(rows),
        }
    )
    top_pois = _aggregate_top_groups(visits, "poi", "category")
    names = pl.Series(catalogue.names.take(top_pois["poi"].to_numpy()), dtype=pl.String)
    ids = pl.Series(catalogue.ids.take(top_pois["poi"].to_numpy()), dtype=pl.String)
    top_categories = _aggregate_top_groups(visits, "category", arrival_hours=pl.col("hour"))
    return VisitSummary(top_pois.with_columns(name=names.fill_null(ids)), top_categories)


def _aggregate_top_groups(visits: pl.DataFrame, *keys: str, **extra_aggregates: pl.Expr) -> pl.DataFrame:
    return (
        visits.group_by(keys)
        .agg(
            visits=pl.len(),
            visitors=pl.col("user").n_unique(),
            dwell_min=pl.col("dwell_ms").filter(pl.col("dwell_ms") >= 0).median() / MINUTE_MS,
            **extra_aggregates,
        )
        .filter(pl.col("visitors") >= MIN_VISITORS)
        .sort("visitors", "visits", *keys, descending=True)
        .head(_MAX_ROWS)
    )
