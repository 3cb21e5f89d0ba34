"""Measures accuracy on the test users of each city, for each training case, with the default settings.

    ./run python -m benchmarks.accuracy DIRECTORY...

Each directory has a catalogue named pois.*, train.parquet and test.parquet, as `poiformer simulate` writes them.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import poiformer
from benchmarks.city import LABEL_COLUMNS
from benchmarks.tables import print_table
from poiformer.evaluation.evaluate import FINAL_METHOD, Evaluation
from poiformer.geo.coordinates import to_lat_lon
from poiformer.schema.earth import METRES_PER_DEGREE

_HEADER = [
    *("city", "training", "method", "top-1", "top-3", "top-5"),
    *("at POIs", "precision", "count error", "changed", "ECE", "no-POI F1"),
]
_POI_BIAS_M = 8


def format_results(city_name: str, case: str, evaluation: Evaluation) -> Iterator[list[str]]:
    """Yield a table row for each method of `evaluation`."""
    accuracy = evaluation.accuracy
    assert accuracy, "test.parquet has no labels"
    final_metrics = [evaluation.changed_by_delay, accuracy.calibration_error, accuracy.no_poi_f1]
    for result in accuracy.results:
        metrics = [
            *(result.top_1.value, result.top_3.value, result.top_5.value),
            *(result.at_pois, result.precision, result.count_error),
            *(final_metrics if result.method == FINAL_METHOD else [None] * len(final_metrics)),
        ]
        yield [city_name, case, result.method, *("" if metric is None else f"{metric:.4f}" for metric in metrics)]


def generate_noise_variants(stays: pl.DataFrame, model: poiformer.Model) -> dict[str, pl.DataFrame]:
    """Return, by name, copies of the `stays` at POIs with position noise that differs from that of training.

    The copies have no accuracy_m. The noise is measured from the POI's position, so the catalogue must be of points.
    """
    rng = np.random.default_rng(0)
    catalogue = model._artifact.catalogue
    lat, lon = to_lat_lon(catalogue.get_xyz_m())
    bias_lat, bias_lon = rng.normal(0, _POI_BIAS_M / METRES_PER_DEGREE, (2, len(catalogue)))
    pois = pl.DataFrame({"confirmed_poi_id": catalogue.ids.take(np.arange(len(catalogue)))})
    pois = pois.with_columns(true_lat=lat, true_lon=lon, bias_lat=bias_lat, bias_lon=bias_lon)
    stays = stays.join(pois, on="confirmed_poi_id", maintain_order="left").drop("accuracy_m", strict=False)

    def rescale_noise(noise_factor: float | pl.Series, bias_factor: int = 0) -> pl.DataFrame:
        coordinates = {}
        for axis in ("lat", "lon"):
            true_position = pl.col(f"true_{axis}")
            noise = pl.col(axis) - true_position
            coordinates[axis] = true_position + noise * noise_factor + bias_factor * pl.col(f"bias_{axis}")
        return stays.with_columns(**coordinates)

    # These factors turn Gaussian noise into Student's t with three degrees of freedom.
    student_t_factors = pl.Series(rng.gamma(1.5, 1 / 1.5, stays.height) ** -0.5)
    return {
        "half the noise": rescale_noise(0.5),
        "twice the noise": rescale_noise(2),
        f"heavy tails, {_POI_BIAS_M} m bias": rescale_noise(student_t_factors, bias_factor=1),
    }


def evaluate_city(city_directory: Path, options: argparse.Namespace) -> Iterator[list[str]]:
    """Train a model for each of `options.cases`, and yield its table rows."""
    [pois_path] = city_directory.glob("pois.*")
    training_stays = pl.read_parquet(city_directory / "train.parquet")
    test_stays = pl.read_parquet(city_directory / "test.parquet")
    label_columns = [name for name in LABEL_COLUMNS if name in training_stays]
    keeps_label = pl.Series(np.random.default_rng(0).random(training_stays.height) < 0.05)
    stays_by_case = {
        "labels": training_stays,
        "5%": training_stays.with_columns(pl.when(keeps_label).then(pl.col(label_columns))),
        "none": training_stays.drop(label_columns),
        "catalogue": None,
    }
    city_name = city_directory.name
    for case in options.cases.split(","):
        model_directory = options.models and options.models / f"{city_name}-{case}"
        # An OpenStreetMap extract has invalid outlines, so rejected rows are expected.
        model = poiformer.train(
            pois_path, stays_by_case[case], model_directory, seed=options.seed, on_rejected=lambda row: None
        )
        comparison_stays = training_stays if case == "labels" and options.compare else None
        yield from format_results(city_name, case, poiformer.evaluate(model, test_stays, compare=comparison_stays))
        if case == "labels" and options.other_noises:
            for noise_name, stays in generate_noise_variants(test_stays, model).items():
                yield from format_results(city_name, f"labels; served {noise_name}", poiformer.evaluate(model, stays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cities", nargs="+", type=Path, metavar="DIRECTORY")
    parser.add_argument("--cases", default="labels,5%,none,catalogue", help="the training cases, separated by commas")
    parser.add_argument("--compare", action="store_true", help="with labels, also fit the baselines and the ablations")
    parser.add_argument("--other-noises", action="store_true", help="with labels, also test under other position noise")
    parser.add_argument("--seed", type=int, default=0, help="the training seed")
    parser.add_argument("--models", type=Path, help="a directory in which to save the models")
    options = parser.parse_args()
    print_table(_HEADER, (row for directory in options.cities for row in evaluate_city(directory, options)))


if __name__ == "__main__":
    main()
