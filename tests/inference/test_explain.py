import numpy as np
import polars as pl
import pytest

import poiformer
from poiformer.schema.earth import METRES_PER_DEGREE


def make_cafes(north_offsets_m):
    lat = [41 + north_m / METRES_PER_DEGREE for north_m in north_offsets_m]
    return pl.DataFrame({"poi_id": ["a", "b"], "lat": lat, "lon": -75.0, "categories": [["cafe"]] * 2})


def make_morning_stays(user_ids, days, **fields):
    rows = [
        {"user_id": user_id, "stay_id": str(day), "arrival": 1_715_000_400 + 86_400 * day, "lat": 41.0, "lon": -75.0}
        for user_id in user_ids
        for day in days
    ]
    return pl.DataFrame([row | fields for row in rows])


def test_explanation_matches_visit_and_its_parts_sum_to_log_odds(city, model):
    visit = model.attribute(city.unlabelled).filter(user_id="u3", stay_id="s20").row(0, named=True)
    outcomes = model.explain(city.unlabelled, "u3", "s20").outcomes
    assert len(outcomes) > 1
    assert outcomes[0].poi_id == visit["poi_id"]
    assert outcomes[0].probability == pytest.approx(visit["probability"], abs=1e-4)
    log_probabilities = np.log([outcome.probability for outcome in outcomes])
    part_sums = [sum(outcome.parts.values()) for outcome in outcomes]
    np.testing.assert_allclose(part_sums, log_probabilities - log_probabilities.mean(), atol=0.15)


@pytest.mark.parametrize("signal", ["distance", "popularity", "history"])
def test_only_signal_that_differs_between_two_pois_dominates_their_log_odds(city, model, signal):
    cafes = make_cafes((0, 35) if signal == "distance" else (0, 0))
    stays = make_morning_stays(["ann"], [9])
    model = poiformer.refresh(model, pois=pl.concat([city.pois, cafes], how="diagonal"))
    if signal == "popularity":
        model = poiformer.refresh(model, stays=make_morning_stays(range(30), [0], confirmed_poi_id="a"))
    if signal == "history":
        stays = pl.concat([make_morning_stays(["ann"], range(5), confirmed_poi_id="a"), stays], how="diagonal")
    parts = {outcome.poi_id: outcome.parts for outcome in model.explain(stays, "ann", "9").outcomes}
    differences = {name: parts["a"][name] - parts["b"][name] for name in parts["a"]}
    signal_difference = differences.pop(signal)
    assert signal_difference > 1
    assert signal_difference > 2 * max(map(abs, differences.values()))
