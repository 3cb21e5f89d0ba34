"""Measures the accuracy that daily batches lose, and the error of the counts of `traffic`.

    ./run python -m benchmarks.counts MODEL STAYS.parquet

The stays must have labels, which are hidden from the model.
"""

import sys
from datetime import timedelta

import polars as pl

import poiformer
from benchmarks.tables import print_table

_STAY_KEY = ["user_id", "stay_id"]
_ARRIVAL_DATE = pl.col("arrival").dt.date()
# How far the history extends beyond the attributed day. None means no history.
_HISTORY_LOOKAHEADS = {
    "by day": None,
    "by day, with history": timedelta(0),
    "and the next day's stays": timedelta(days=1),
}


def select_labels(stays: pl.DataFrame, model: poiformer.Model) -> pl.DataFrame:
    """Return the labels of `stays`. As in `evaluate`, a POI that is not in the catalogue is not a label."""
    poi_ids = stays["confirmed_poi_id"]
    is_in_catalogue = pl.Series(model._artifact.catalogue.find_ids(poi_ids.to_list()) >= 0)
    return stays.filter(is_in_catalogue | poi_ids.is_null()).select(*_STAY_KEY, "confirmed_poi_id")


def attribute_by_day(model: poiformer.Model, stays: pl.DataFrame, history_lookahead: timedelta | None) -> pl.DataFrame:
    daily_visits = []
    for date in stays.select(_ARRIVAL_DATE.unique()).to_series():
        history = None if history_lookahead is None else stays.filter(_ARRIVAL_DATE.le(date + history_lookahead))
        daily_visits.append(model.attribute(stays.filter(_ARRIVAL_DATE.eq(date)), history=history))
    return pl.concat(daily_visits)


def compute_top_1(visits: pl.DataFrame, labels: pl.DataFrame) -> float:
    joined = visits.join(labels, on=_STAY_KEY)
    return joined["poi_id"].eq_missing(joined["confirmed_poi_id"]).sum() / joined.height


def compute_count_error(counts: pl.DataFrame, labels: pl.DataFrame) -> float:
    """Return the sum of the absolute errors of the POIs' `counts`, divided by the true number of visits."""
    true_counts = labels.drop_nulls().group_by(id="confirmed_poi_id").len()
    joined = counts.group_by("id").agg(pl.col("visits").sum()).join(true_counts, on="id", how="full").fill_null(0)
    return (joined["visits"] - joined["len"]).abs().sum() / true_counts["len"].sum()


def main() -> None:
    model = poiformer.load(sys.argv[1])
    labelled_stays = pl.read_parquet(sys.argv[2])
    labels = select_labels(labelled_stays, model)
    stays = labelled_stays.drop("^confirmed_.*$")

    visits = model.attribute(stays)
    top_1_by_input = {"one file": compute_top_1(visits, labels)}
    for name, history_lookahead in _HISTORY_LOOKAHEADS.items():
        top_1_by_input[name] = compute_top_1(attribute_by_day(model, stays, history_lookahead), labels)
    print_table(["input", "top-1"], ([name, f"{top_1:.3f}"] for name, top_1 in top_1_by_input.items()))

    labelled_visits = visits.join(labels, on=_STAY_KEY, how="semi")
    candidates = labelled_visits["candidates"].explode().drop_nulls().struct.unnest()
    counts_by_method = {
        "traffic": poiformer.traffic(labelled_visits, min_visitors=1, everyone=True).filter(level="poi"),
        "summed probabilities": candidates.select(id="poi_id", visits="probability"),
    }
    rows = ([name, f"{compute_count_error(counts, labels):.3f}"] for name, counts in counts_by_method.items())
    print_table(["counts", "count error"], rows)


if __name__ == "__main__":
    main()
