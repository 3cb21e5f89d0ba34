"""Derives poiformer/priors/time_use.toml from time-use diaries.

    ./run python -m scripts.time_use DIARIES.parquet

Each row is an episode at one place: `diary`, `purpose`, and `start_min` and `end_min` since midnight. A diary runs from
04:00 to 04:00.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

from poiformer.priors import time_prior
from poiformer.priors.time_prior import PERIOD_COUNT, TIME_BIN_COUNT, compute_time_bin
from poiformer.utils.time_units import MINUTE_MS

_MINUTES_PER_DAY = 1440
_DIARY_START_MIN = 240
_HEADER = """# When people arrive, how long they stay, and what they do next. Written by scripts/time_use.py.
# Source: the American Time Use Survey of 2014, U.S. Bureau of Labor Statistics, public domain: {diaries:,} people's own
# diaries. The grouping of its codes into purposes is model-labelled. `night` is the stays at home that span 04:00.
#
# stays  Counts by the time prior's bins of known dwell: a row for each dwell class, a column for each period.
# next   Counts of the purpose that follows, in the order of this file.
"""


def render_time_use(episodes: pl.DataFrame) -> str:
    """Return the content of time_use.toml for `episodes`, which are sorted by diary and start."""
    is_first = pl.col("start_min") <= _DIARY_START_MIN
    is_last = pl.col("end_min") >= _DIARY_START_MIN + _MINUTES_PER_DAY
    # A diary's boundary splits the night, so the end of its first episode is used as the end of its last.
    wraps_around = is_last & ~is_first & (pl.col("purpose") == pl.col("purpose").first().over("diary"))
    wrapped_end_min = pl.col("end_min").first().over("diary") + _MINUTES_PER_DAY
    stays = episodes.with_columns(
        end_min=pl.when(wraps_around).then(wrapped_end_min).otherwise("end_min"),
        next=pl.col("purpose").shift(-1).over("diary"),
        is_night=wraps_around & (pl.col("purpose") == "home"),
    )
    complete = stays.filter(~is_first)
    complete = pl.concat([complete, complete.filter("is_night").with_columns(purpose=pl.lit("night"))])

    # Respondents round to five minutes, which is also the edge of a dwell class, so the dwell is dithered.
    dither_min = np.random.default_rng(0).uniform(-2.5, 2.5, complete.height)
    dwell_min = (complete["end_min"] - complete["start_min"]).to_numpy() + dither_min
    time_bins = compute_time_bin(complete["start_min"].to_numpy() * MINUTE_MS, dwell_min.clip(0) * MINUTE_MS)

    purposes = complete["purpose"].unique().sort().to_list()
    sections = [_HEADER.format(diaries=episodes["diary"].n_unique())]
    for purpose in purposes:
        bin_counts = np.bincount(time_bins[(complete["purpose"] == purpose).to_numpy()], minlength=TIME_BIN_COUNT)
        stay_counts = bin_counts.reshape(-1, PERIOD_COUNT)[1:]  # the first row is for unknown dwell
        next_purposes = stays.filter(purpose=purpose)["next"]
        next_counts = [(next_purposes == name).sum() for name in purposes]
        sections.append(f"[{purpose}]\nstays = {stay_counts.tolist()}\nnext = {next_counts}\n")
    return "\n".join(sections)


def main() -> None:
    episodes = pl.read_parquet(sys.argv[1]).sort("diary", "start_min")
    Path(time_prior.__file__).with_name("time_use.toml").write_text(render_time_use(episodes))


if __name__ == "__main__":
    main()
