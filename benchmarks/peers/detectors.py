"""Other libraries' stay detectors, called as their documentation shows. They return poiformer's field names.

As a program, this module runs trackintel on a file:  python -m benchmarks.peers.detectors PINGS STAYS
"""

import sys
import warnings
from datetime import timedelta
from typing import Any

import geopandas
import pandas as pd

warnings.simplefilter("ignore")


def _to_geodataframe(pings: pd.DataFrame) -> geopandas.GeoDataFrame:
    return geopandas.GeoDataFrame(pings, geometry=geopandas.points_from_xy(pings["lon"], pings["lat"]), crs=4326)


def _to_stays_frame(stays: Any, user_column: str, arrival_column: str, departure_column: str) -> pd.DataFrame:
    times = {"arrival": stays[arrival_column], "departure": stays[departure_column]}
    times = {name: pd.to_datetime(column, utc=True) for name, column in times.items()}
    return pd.DataFrame({"user_id": stays[user_column], "lat": stays.geometry.y, "lon": stays.geometry.x} | times)


def detect_with_trackintel(pings: pd.DataFrame, **settings: Any) -> pd.DataFrame:
    import trackintel

    fixes = trackintel.Positionfixes(_to_geodataframe(pings.rename(columns={"time": "tracked_at"})))
    _, staypoints = fixes.generate_staypoints(**settings)
    return _to_stays_frame(staypoints, "user_id", "started_at", "finished_at")


def detect_with_movingpandas(pings: pd.DataFrame, diameter_m: float) -> pd.DataFrame:
    """Detect stops of at least five minutes within `diameter_m`. MovingPandas has no default for either limit."""
    import movingpandas

    tracks = movingpandas.TrajectoryCollection(_to_geodataframe(pings), "user_id", t="time")
    stops = movingpandas.TrajectoryStopDetector(tracks).get_stop_points(diameter_m, timedelta(minutes=5))
    return _to_stays_frame(stops, "traj_id", "start_time", "end_time")


def main() -> None:
    pings_path, stays_path = sys.argv[1:]
    pings = (
        pd.read_csv(pings_path, parse_dates=["time"]) if pings_path.endswith(".csv") else pd.read_parquet(pings_path)
    )
    detect_with_trackintel(pings).to_parquet(stays_path)


if __name__ == "__main__":
    main()
