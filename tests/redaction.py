"""Catalogues and stays for the tests of --redact. Positions are metres east and north, as in tests.factories."""

from functools import cache

import numpy as np
import polars as pl

import poiformer
from poiformer.simulation.city import simulate_pois
from tests.factories import make_box, make_poi_frame, make_stay_at

KIOSK_EAST_M = 30
CAFE_EAST_M = 1000


@cache
def _train_base_model():
    return poiformer.train(simulate_pois(200), effort=0.05, device="cpu")


def build_model(pois, output_directory=None):
    """Return a model of `pois` that has seen no stays. It refreshes a cached model, which is faster than training."""
    return poiformer.refresh(_train_base_model(), pois, out=output_directory, allow_loss=True, device="cpu")


def find_withheld_ids(pois, terms, poi_ids=None):
    """Confirm one distant stay at each POI, and return the ids that the visits do not publish."""
    poi_ids = pl.Series(poi_ids or pois["poi_id"])
    stays = pl.DataFrame({"user_id": poi_ids, "confirmed_poi_id": poi_ids, "lat": 1.0, "lon": 1.0, "arrival": 1.7e9})
    catalogue_model = build_model(pois)
    assert catalogue_model.attribute(stays)["confirmed"].all()
    return set(catalogue_model.attribute(stays, redact=terms).filter(outcome="no_poi")["user_id"])


def build_workplace_model(output_directory=None):
    """Return a model of a clinic with an adjacent kiosk, a distant café, and a prison with an adjacent bakery."""
    pois = make_poi_frame(
        clinic={"at": (0, 0), "categories": "clinic"},
        kiosk={"at": (KIOSK_EAST_M, 0), "categories": "office"},
        cafe={"at": (CAFE_EAST_M, 0), "categories": "cafe"},
        prison={"at": make_box(2 * CAFE_EAST_M - 200, -100, 2 * CAFE_EAST_M, 100), "categories": "prison"},
        bakery={"at": (2 * CAFE_EAST_M + 3, 0), "categories": "bakery"},
    )
    return build_model(pois, output_directory)


def build_stays(entries, prefix=""):
    """Return one user's stays. An entry is (east_m, north_m, arrival in hours after noon on a Monday, dwell_h)."""
    stays = [make_stay_at(*entry) for entry in entries]
    rows = [
        (f"{prefix}{index}", stay.lat, stay.lon, stay.arrival_ms, stay.departure_ms) for index, stay in enumerate(stays)
    ]
    frame = pl.DataFrame(rows, ["stay_id", "lat", "lon", "arrival", "departure"], orient="row")
    return frame.with_columns(pl.col("arrival", "departure").cast(pl.Datetime("ms", "UTC")), user_id=pl.lit("worker"))


def simulate_clinic_worker():
    """Return 30 workdays at the clinic, each followed by a café stay. Every fourth is mislocated at the kiosk."""
    noise_m = np.random.default_rng(0).normal(0, 5, (30, 2))
    work_entries = [
        (east_m + (KIOSK_EAST_M + 5) * (day % 4 == 0 and day > 0), north_m, 24 * day - 3, 8)
        for day, (east_m, north_m) in enumerate(noise_m)
    ]
    cafe_entries = [(CAFE_EAST_M, 0, 24 * day + 5.5, 0.4) for day in range(30)]
    return pl.concat([build_stays(work_entries, "work-"), build_stays(cafe_entries, "cafe-")]).sort("arrival")
