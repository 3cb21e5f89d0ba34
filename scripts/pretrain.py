"""Fits poiformer/training/pretrained.safetensors. Run it after any change to the features, the network or the classes.

    ./run python scripts/pretrain.py

The cities and their stays are synthetic, so the weights contain no data of any real catalogue or person.
"""

from itertools import product

import polars as pl
import safetensors.numpy

from benchmarks.city import rescale_catalogue
from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadOptions
from poiformer.simulation.city import simulate_pois
from poiformer.training.pretrained import PRETRAINED_PATH, build_layout_metadata
from poiformer.training.train import TrainOptions, train_model

# There is one city for each combination of these two.
SPREAD_FACTORS = (0.7, 1, 2, 4)
OPTIONAL_COLUMN_SETS = (("categories", "geometry", "opening_hours"), ("categories", "geometry"), ("categories",), ())


def main() -> None:
    cities = []
    for city_index, (spread, columns) in enumerate(product(SPREAD_FACTORS, OPTIONAL_COLUMN_SETS)):
        outline_degrees = 0 if "opening_hours" in columns else 5e-5
        pois = rescale_catalogue(simulate_pois(3000, city_index + 100), spread, city_index / 2, outline_degrees)
        cities.append(pois.select(pl.col("poi_id") + f"-{city_index}", "name", "lat", "lon", *columns))
    catalogue = read_catalogue(pl.concat(cities, how="diagonal"), ReadOptions())
    artifact = train_model(catalogue, None, TrainOptions(effort=2, device="cpu", from_scratch=True))
    safetensors.numpy.save_file(artifact.weights, PRETRAINED_PATH, build_layout_metadata(artifact.settings))


if __name__ == "__main__":
    main()
