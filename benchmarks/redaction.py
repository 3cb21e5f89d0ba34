"""Counts the stays at redacted POIs that `--redact sensitive` publishes as another POI, and the correct visits lost.

    ./run python -m benchmarks.redaction MODEL STAYS.parquet

The stays must have labels, which are hidden from the model.
"""

import sys

import polars as pl

import poiformer
from benchmarks.tables import print_table


def count_redaction_errors(model: poiformer.Model, labelled_stays: pl.DataFrame) -> dict[str, float]:
    # A confirmed visit is published unless its POI is redacted, which identifies the stays at redacted POIs.
    true_visits = model.attribute(labelled_stays)
    is_confirmed = true_visits["confirmed"]
    is_label_redacted = model.attribute(labelled_stays, redact="sensitive")["poi_id"].is_null()
    is_at_redacted_poi = is_confirmed & true_visits["poi_id"].is_not_null() & is_label_redacted

    unlabelled_stays = labelled_stays.drop("^confirmed_.*$")
    unredacted_visits = model.attribute(unlabelled_stays)
    redacted_visits = model.attribute(unlabelled_stays, redact="sensitive")
    has_true_poi = (unredacted_visits["poi_id"] == true_visits["poi_id"]).fill_null(False)
    is_correct = has_true_poi & is_confirmed & ~is_at_redacted_poi
    is_published = redacted_visits["poi_id"].is_not_null()
    return {
        "stays at withheld POIs": is_at_redacted_poi.sum(),
        "of those, published as another POI": (is_at_redacted_poi & is_published).sum(),
        "of those, with a role": (is_at_redacted_poi & is_published & redacted_visits["role"].is_not_null()).sum(),
        "right visits to other POIs": is_correct.sum(),
        "of those, withheld": (is_correct & ~is_published).sum(),
    }


def main() -> None:
    counts = count_redaction_errors(poiformer.load(sys.argv[1]), pl.read_parquet(sys.argv[2]))
    print_table(["stays", "count"], [[name, f"{count:,}"] for name, count in counts.items()])


if __name__ == "__main__":
    main()
