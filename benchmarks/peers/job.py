"""The nearest-POI job that the peer pipelines share."""

import argparse
import math
from pathlib import Path
from typing import Any

import polars as pl
from scipy.spatial import cKDTree

type Record = dict[str, Any]
type History = list[list[Any]]  # a user's latest stays, each as [arrival, departure, lat, lon, poi_id]

HISTORY_LENGTH = 12  # about a kilobyte of state for each user
_METRES_PER_DEGREE = 111_195


def parse_arguments() -> argparse.Namespace:
    """Parse the options of `poiformer worker` that a peer needs, and --city and --paper. Ignore all others."""
    parser = argparse.ArgumentParser()
    for name in ("broker", "group", "stays-topic", "visits-topic", "data-dir"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--partitions", type=int)
    parser.add_argument("--city", type=Path)
    parser.add_argument("--paper", action="store_true")
    return parser.parse_known_args()[0]


class NearestPoiJob:
    def __init__(self, city_directory: Path) -> None:
        self.pois: list[Record] = pl.read_parquet(city_directory / "pois.parquet").to_dicts()
        self._metres_per_degree_east = _METRES_PER_DEGREE * math.cos(math.radians(self.pois[0]["lat"]))
        self.tree = cKDTree([self.project_to_metres(poi) for poi in self.pois])

    def project_to_metres(self, record: Record) -> tuple[float, float]:
        return record["lon"] * self._metres_per_degree_east, record["lat"] * _METRES_PER_DEGREE

    def select_poi(self, stay: Record, history: History) -> Record:
        _, poi_index = self.tree.query(self.project_to_metres(stay))
        return self.pois[poi_index]

    def process_stay(self, stay: Record, history: History) -> tuple[Record, History]:
        """Return the visit and the user's new history, which is padded to its full length at the first stay."""
        poi = self.select_poi(stay, history)
        visit = {name: stay[name] for name in ("user_id", "stay_id", "arrival", "departure")}
        visit |= {"status": "provisional", "poi_id": poi["poi_id"], "poi_name": poi["name"]}
        entry = [stay["arrival"], stay["departure"], stay["lat"], stay["lon"], poi["poi_id"]]
        return visit | {"categories": poi["categories"]}, [*(history or [entry] * HISTORY_LENGTH)[1:], entry]
