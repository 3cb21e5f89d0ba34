import numpy as np
import polars as pl

import poiformer
from poiformer.evaluation.rules import HOME_RULE, NEAREST_OUTLINE, NEAREST_OUTLINE_IN_RANGE, NEAREST_POI, rank_by_rules
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.schema.row_layout import encode_rows
from tests.factories import make_box, make_poi_frame, make_stay_at


def test_rules_differ_by_outlines_range_dwell_and_home(city, model):
    added_pois = make_poi_frame(
        hall={"at": make_box(0, 0, 100, 20), "name": "Hall"},
        kiosk={"at": (-20, 10), "name": "Kiosk"},
        car_park={"at": make_box(-4, 22, 10, 40)},
        shop={"at": (900, 0), "name": "Shop"},
    )
    artifact = poiformer.refresh(model, pois=pl.concat([city.pois, added_pois], how="diagonal_relaxed"))._artifact
    rows = encode_rows(
        [
            make_stay_at(-3, 5, 0, 1),  # at the hall's edge, and nearer to the kiosk than to the hall's centre
            make_stay_at(2, 30, 2, 1),  # in the nameless car park
            make_stay_at(50, -20, 4, 1),  # 20 m from the hall
            make_stay_at(50, 9, 6, 0.05),  # three minutes in the hall
            make_stay_at(905, 0, 10, 9),  # overnight, which makes this the home
            make_stay_at(900, 5, 24, 1),  # near the home, by day
        ]
    )
    rankings = rank_by_rules(artifact, LabelledStays.from_rows(rows, np.zeros(len(rows), int), artifact.catalogue))
    poi_ids = {
        method: artifact.catalogue.ids.take(ranking.get_predictions()[0]) for method, ranking in rankings.items()
    }
    assert poi_ids == {
        NEAREST_POI: ["kiosk", "car_park", "hall", "hall", "shop", "shop"],
        NEAREST_OUTLINE: ["hall", "hall", "hall", "hall", "shop", "shop"],
        NEAREST_OUTLINE_IN_RANGE: ["hall", "hall", None, "hall", "shop", "shop"],
        HOME_RULE: ["hall", "hall", "hall", None, None, None],
    }
