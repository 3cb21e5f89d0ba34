"""Shows which faults of a feed the drift check detects, and how often it warns about a correct feed.

    ./run python -m benchmarks.drift DIRECTORY... [--models DIR]

Each directory has pois.*, train.parquet and test.parquet. A model is trained without labels, unless DIR contains it.
"""

import argparse
import logging
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import h3
import numpy as np
import polars as pl

import poiformer
from benchmarks.tables import print_table
from tests.feed_faults import FAULTS, TIME_COLUMNS, add_position_noise, shift_positions

type Fault = Callable[[pl.DataFrame], pl.DataFrame]

_USER_HASH = pl.col("user_id").hash(0)
_DWELL = pl.col("departure") - pl.col("arrival")
_SAMPLE_COUNT = 10
_NO_WARNING = "none"


def _snap_to_h3_cells(stays: pl.DataFrame) -> pl.DataFrame:
    centres = [h3.cell_to_latlng(h3.latlng_to_cell(lat, lon, 10)) for lat, lon in stays["lat", "lon"].iter_rows()]
    lats, lons = zip(*centres, strict=True)
    return stays.with_columns(lat=pl.Series(lats), lon=pl.Series(lons))


def _shift_each_user(stays: pl.DataFrame) -> pl.DataFrame:
    angle = stays.select(_USER_HASH % 360).to_series().radians()
    return shift_positions(stays, 200 * angle.cos(), 200 * angle.sin())


def _apply_where(stays: pl.DataFrame, fault: Fault, condition: pl.Expr) -> pl.DataFrame:
    return pl.concat([fault(stays.filter(condition)), stays.filter(~condition)])


def _convert_pm_to_am(stays: pl.DataFrame) -> pl.DataFrame:
    local_hour = (pl.col("arrival").dt.hour() + (pl.col("lon") / 15).round()) % 24
    return stays.with_columns(TIME_COLUMNS - pl.duration(hours=12 * (local_hour >= 12)))


# The drift thresholds were tuned on training users and on FAULTS, before any of these faults was evaluated.
HOLDOUT_FAULTS: dict[str, Fault] = {
    "snapped to H3 cells of 65 m": _snap_to_h3_cells,
    "a datum's shift of 130 m": lambda stays: shift_positions(stays, -90, 95),
    "shifted by 3 km": lambda stays: shift_positions(stays, 3000, 0),
    "an offset of 200 m for each user": _shift_each_user,
    "a third of the stays from cell towers": lambda stays: _apply_where(
        stays, lambda subset: add_position_noise(subset, 400), pl.col("stay_id").hash(0) % 3 == 0
    ),
    "an hour late": lambda stays: stays.with_columns(TIME_COLUMNS + timedelta(hours=1)),
    "half of the users eight hours early": lambda stays: _apply_where(
        stays, lambda subset: subset.with_columns(TIME_COLUMNS - timedelta(hours=8)), _USER_HASH % 2 == 0
    ),
    "a 12-hour clock without PM": _convert_pm_to_am,
    "times cut to dates": lambda stays: stays.with_columns(TIME_COLUMNS.dt.truncate("1d")),
    "seconds read as minutes": lambda stays: stays.with_columns(departure=pl.col("arrival") + 60 * _DWELL),
    "departures dropped": lambda stays: stays.drop("departure"),
    "accuracy in centimetres": lambda stays: stays.with_columns(pl.col("accuracy_m") * 100),
    "ids shuffled between rows": lambda stays: stays.with_columns(
        pl.col("user_id").shuffle(0), stay_id=pl.int_range(pl.len())
    ),
}
_ROW_NAMES = ["sound", "sound, 8 to 44 users", "sound, single days", *FAULTS, *HOLDOUT_FAULTS]


def _find_warning_codes(model: poiformer.Model, stays: pl.DataFrame) -> str:
    warnings = poiformer.evaluate(model, stays, on_rejected=lambda row: None).warnings
    return ", ".join(warning.code for warning in warnings) or _NO_WARNING


def _summarize_false_alarms(model: poiformer.Model, samples: list[pl.DataFrame]) -> str:
    alarms = [codes for stays in samples if (codes := _find_warning_codes(model, stays)) != _NO_WARNING]
    return f"{len(alarms)} of {len(samples)} {', '.join(set(alarms))}".strip()


def _read_unlabelled_stays(path: Path) -> pl.DataFrame:
    return pl.read_parquet(path).drop("^confirmed_.*$")


def _load_or_train_model(city_directory: Path, models_directory: Path | None) -> poiformer.Model:
    model_directory = models_directory and models_directory / f"{city_directory.name}-none"
    if model_directory and model_directory.exists():
        return poiformer.load(model_directory)
    stays = _read_unlabelled_stays(city_directory / "train.parquet")
    return poiformer.train(next(city_directory.glob("pois.*")), stays, model_directory, on_rejected=lambda row: None)


def _evaluate_city(city_directory: Path, models_directory: Path | None) -> list[str]:
    """Return the city's table column, which has a cell for each of `_ROW_NAMES`."""
    model = _load_or_train_model(city_directory, models_directory)
    stays = _read_unlabelled_stays(city_directory / "test.parquet")
    stays = stays.select(column for column in stays if column.count())  # drops the columns that are entirely null
    user_ids = stays["user_id"].unique().sort()
    user_samples = [
        stays.filter(pl.col("user_id").is_in(user_ids.sample(min(len(user_ids), 8 + 4 * index), seed=index).implode()))
        for index in range(_SAMPLE_COUNT)
    ]
    dates = stays["arrival"].dt.date().unique().sort()
    day_samples = [
        stays.with_columns(history=pl.col("arrival").dt.date() != dates[index])
        for index in np.random.default_rng(0).choice(len(dates), _SAMPLE_COUNT).tolist()
    ]
    cells = [
        _find_warning_codes(model, stays),
        _summarize_false_alarms(model, user_samples),
        _summarize_false_alarms(model, day_samples),
    ]
    for apply_fault in (*(fault for fault, _ in FAULTS.values()), *HOLDOUT_FAULTS.values()):
        try:
            cells.append(_find_warning_codes(model, apply_fault(stays)))
        except pl.exceptions.ColumnNotFoundError:  # the city's stays lack the field that the fault changes
            cells.append("")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cities", nargs="+", type=Path, metavar="DIRECTORY")
    parser.add_argument("--models", type=Path, help="a directory of models, as benchmarks.accuracy saves them")
    options = parser.parse_args()
    logging.disable()
    columns = [_evaluate_city(directory, options.models) for directory in options.cities]
    print_table(["feed", *(directory.name for directory in options.cities)], zip(_ROW_NAMES, *columns, strict=True))


if __name__ == "__main__":
    main()
