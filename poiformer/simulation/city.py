"""The simulator's entry points, for `poiformer simulate`, the demo, the tests and the benchmarks."""

from contextlib import ExitStack
from pathlib import Path

import polars as pl

from poiformer.simulation.pings import simulate_pings
from poiformer.simulation.pois import simulate_pois
from poiformer.simulation.stays import simulate_stays
from poiformer.utils.atomic_write import check_replaceable, open_replacement

__all__ = ["simulate_pings", "simulate_pois", "simulate_stays", "write_city"]

_PING_INTERVAL_S = 120
_MAX_PING_COUNT = 2_500_000
_FILE_METADATA = {"written_by": "poiformer simulate"}


def write_city(
    output_directory: Path, pois: pl.DataFrame, user_count: int, day_count: int, seed: int = 0, with_pois: bool = True
) -> list[Path]:
    """Simulate `user_count` users among `pois`, write the files to `output_directory`, and return their paths.

    test.parquet has the stays of a fifth of the users, and train.parquet those of the others. pings.parquet has the
    pings of as many test users as fit in _MAX_PING_COUNT. pois.parquet is written if `with_pois` is set.
    """
    test_user_count = user_count // 5
    frames = {"pois": pois} if with_pois else {}
    frames["train"] = simulate_stays(pois, user_count - test_user_count, day_count, seed, first_user=test_user_count)
    frames["test"] = simulate_stays(pois, test_user_count, day_count, seed)
    max_ping_users = _MAX_PING_COUNT * _PING_INTERVAL_S // (day_count * 86_400)
    ping_user_ids = frames["test"]["user_id"].unique(maintain_order=True).head(max_ping_users)
    ping_stays = frames["test"].filter(pl.col("user_id").is_in(ping_user_ids.implode()))
    frames["pings"] = simulate_pings(ping_stays, _PING_INTERVAL_S, seed=seed)

    paths = [output_directory / f"{name}.parquet" for name in frames]
    for path in paths:
        check_replaceable(path, _is_simulated, "a simulated file")
    with ExitStack() as replacements:  # the files form one data set, so none is replaced until all are written
        for path, frame in zip(paths, frames.values(), strict=True):
            frame.write_parquet(replacements.enter_context(open_replacement(path)), metadata=_FILE_METADATA)
    return paths


def _is_simulated(path: Path) -> bool:
    try:
        return _FILE_METADATA.items() <= pl.read_parquet_metadata(path).items()
    except pl.exceptions.PolarsError:
        return False
