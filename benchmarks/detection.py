"""Compares the accuracy of stay detection with that of trackintel and MovingPandas.

    ./run python -m benchmarks.detection [DIRECTORY]

Without a directory, the pings are simulated. A directory has pois.*, pings.parquet, and the true stays in train.parquet
and test.parquet. A model is trained on the training users' pings, and its visits are scored on both sets of users.
A cell gives the recall of the true stays' minutes, and the recall of whole stays.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

import poiformer
from benchmarks.detection_scores import score_detections
from benchmarks.peers.detectors import detect_with_movingpandas, detect_with_trackintel
from benchmarks.tables import print_table
from poiformer.batch.training_input import read_labelled_stays
from poiformer.evaluation.rules import NEAREST_OUTLINE, rank_by_rules
from poiformer.io.sources import ReadOptions
from poiformer.schema.pings import MAX_USABLE_ACCURACY_M
from poiformer.simulation.city import simulate_pois, simulate_stays
from poiformer.simulation.pings import simulate_pings
from poiformer.utils.progress import ignore_progress

_SEED = 11  # the detector's constants were tuned on other seeds
_DEVICE_PROFILES = ((1, 4), (15, 6), (60, 6), (60, 20), (300, 10), (1200, 10))  # (fix interval in s, noise in m)


def _run_peer_detector(detect: Callable[..., Any], pings: pl.DataFrame, **settings: object) -> pl.DataFrame:
    """Run `detect` on the usable `pings`. The peers ignore accuracy_m, so it is fair to filter for them."""
    usable_pings = pings.filter(pl.col("accuracy_m") <= MAX_USABLE_ACCURACY_M)
    return pl.from_pandas(detect(usable_pings.to_pandas(), **settings))


_DETECTORS: dict[str, Callable[[pl.DataFrame], pl.DataFrame]] = {
    "poiformer": poiformer.find_stays,
    "trackintel, defaults": partial(_run_peer_detector, detect_with_trackintel),
    "trackintel, 50 m, gaps of 12 h": partial(
        _run_peer_detector, detect_with_trackintel, dist_threshold=50, gap_threshold=720, include_last=True
    ),
    "MovingPandas, 100 m": partial(_run_peer_detector, detect_with_movingpandas, diameter_m=100),
}


def evaluate_simulated_pings() -> Iterator[list[str]]:
    """Yield a row for each device profile. A cell's third figure is the number of detected stays per true stay."""
    for interval_s, noise_m in _DEVICE_PROFILES:
        all_stays = simulate_stays(simulate_pois(2000, _SEED), min(4 + interval_s // 3, 40), 2, _SEED)
        pings = simulate_pings(all_stays, interval_s, noise_m, _SEED)
        true_stays = all_stays.filter(pl.col("departure") - pl.col("arrival") >= pl.duration(minutes=5))
        cells = []
        for detect in _DETECTORS.values():
            detected_stays = detect(pings)
            stay_ratio = detected_stays.height / true_stays.height
            cells.append(f"{_format_recalls(true_stays, detected_stays)} / {stay_ratio:.2f}")
        yield [f"{interval_s:,} s, {noise_m} m", f"{true_stays.height}", *cells]


def evaluate_recorded_pings(city_directory: Path, seed: int) -> Iterator[list[str]]:
    """Yield a row for each detector."""
    pings = pl.read_parquet(city_directory / "pings.parquet")
    training_stays = pl.read_parquet(city_directory / "train.parquet")
    test_stays = pl.read_parquet(city_directory / "test.parquet")
    training_pings = poiformer.Pings(pings.filter(pl.col("user_id").is_in(training_stays["user_id"].implode())))
    model = poiformer.train(next(city_directory.glob("pois.*")), training_pings, seed=seed)

    def format_row(name: str, visits: pl.DataFrame) -> list[str]:
        visits = visits.sort("user_id", "arrival")
        overlaps_previous = (pl.col("arrival") < pl.col("departure").shift()).over("user_id")
        overlap_count = visits.select(overlaps_previous.sum()).item()
        recall_cells = [_format_recalls(true_stays, visits) for true_stays in (test_stays, training_stays)]
        return [name, *recall_cells, f"{visits.height:,}", f"{overlap_count}"]

    for name, detect in _DETECTORS.items():
        yield format_row(name, model.attribute(detect(pings)))
    yield format_row("poiformer, then the nearest outline", _assign_nearest_outline(poiformer.find_stays(pings), model))


def _format_recalls(true_stays: pl.DataFrame, detected: pl.DataFrame) -> str:
    minute_recall, stay_recall = score_detections(true_stays, detected)
    return f"{minute_recall:.3f} / {stay_recall:.3f}"


def _assign_nearest_outline(stays: pl.DataFrame, model: poiformer.Model) -> pl.DataFrame:
    """Add the poi_id of the nearest outline to `stays`, which must be sorted by user and time."""
    artifact = model._artifact
    [labelled_stays] = read_labelled_stays(stays, ReadOptions(), artifact.catalogue, ignore_progress)
    poi_indices = rank_by_rules(artifact, labelled_stays)[NEAREST_OUTLINE].pois[:, 0]
    return stays.with_columns(poi_id=pl.Series(artifact.catalogue.ids.take(poi_indices), dtype=pl.String))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("city", type=Path, nargs="?", metavar="DIRECTORY")
    parser.add_argument("--seed", type=int, default=0, help="the training seed")
    options = parser.parse_args()
    if options.city:
        header = ["stays found by", "test users", "training users", "visits", "that overlap"]
        print_table(header, evaluate_recorded_pings(options.city, options.seed))
    else:
        print_table(["a fix every, noise", "known stays", *_DETECTORS], evaluate_simulated_pings())


if __name__ == "__main__":
    main()
