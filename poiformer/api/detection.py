"""The public function `find_stays`. It needs no model and does not import torch."""

from os import PathLike
from typing import Any, Unpack

import polars as pl

from poiformer.io.paths import check_output
from poiformer.io.pings import read_detected_stays
from poiformer.io.sources import ReadKwargs, ReadOptions, Source, unwrap_pings
from poiformer.io.writers import DETECTED_STAY_OUTPUT, write_output
from poiformer.utils.progress import ProgressReporter, ignore_progress


def find_stays(
    pings: Source,
    out: str | PathLike[str] | None = None,
    *,
    progress: ProgressReporter = ignore_progress,
    **read_kwargs: Unpack[ReadKwargs],
) -> Any:
    """Detect the stays in `pings`, and return them sorted by user and arrival.

    The result is a pandas frame if `pings` is one, and otherwise a Polars frame. If `out` is set, the stays are
    written to that file in bounded memory instead, and the result is their count.
    """
    pings = unwrap_pings(pings)
    schema = DETECTED_STAY_OUTPUT.schema
    frames = (
        stays.drop_nulls("stay_id")
        .with_columns(arrival="arrival_ms", departure="departure_ms", source=pl.lit("poiformer stays"))
        .select(pl.col(name).cast(dtype) for name, dtype in schema.items())
        for stays in read_detected_stays(pings, ReadOptions(**read_kwargs), progress)
    )
    if out is not None:
        return write_output(frames, check_output(out, pings), DETECTED_STAY_OUTPUT)
    stays = pl.concat([schema.to_frame(), *frames]).sort("user_id", "arrival")
    return stays.to_pandas() if hasattr(pings, "iloc") else stays
