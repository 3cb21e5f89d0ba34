"""Measures the fraction of visits that `traffic` publishes after it suppresses small counts.

    ./run python -m benchmarks.suppression MODEL STAYS.parquet

The baseline is a threshold on each row alone, whose suppressed counts can be recovered by subtraction.
"""

import sys
from collections.abc import Iterator

import polars as pl

import poiformer
from benchmarks.tables import print_table

MIN_VISITORS = 5


def compare_tables(visits: pl.DataFrame) -> Iterator[list[str]]:
    for period in ("day", "week"):
        complete = poiformer.traffic(visits, by=period, min_visitors=1)
        thresholded = complete.filter(pl.col("visitors") >= MIN_VISITORS)
        published = poiformer.traffic(visits, by=period, min_visitors=MIN_VISITORS)
        for level in complete["level"].unique(maintain_order=True):
            visit_count = complete.filter(level=level)["visits"].sum()
            tables = [table.filter(level=level) for table in (thresholded, published)]
            shares = [f"{table['visits'].sum() / visit_count:.3f}" for table in tables]
            yield [period, level, *shares, *(f"{table.height:,}" for table in tables)]


def main() -> None:
    header = ["by", "level", "visits, threshold alone", "visits, published", "rows, threshold alone", "rows, published"]
    print_table(header, compare_tables(poiformer.load(sys.argv[1]).attribute(sys.argv[2])))


if __name__ == "__main__":
    main()
