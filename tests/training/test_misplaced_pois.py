"""Catalogues whose positions are wrong. Unlabelled stays reveal that, and labels or confirmations correct it."""

import numpy as np
import polars as pl
import pytest

import poiformer
from poiformer.batch.training_input import read_labelled_stays
from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadOptions
from poiformer.priors.noise import NoiseModel
from poiformer.priors.visitor_density import VisitorKernel
from poiformer.schema.earth import METRES_PER_DEGREE
from poiformer.training.hot_spots import estimate_catalogue_error_m, find_hot_spots
from poiformer.utils.progress import ignore_progress

SHOP_COUNT = 100


def to_position_columns(offsets_m):
    """Near the equator, so that a degree has the same length along both axes."""
    return {"lat": 1 + offsets_m[:, 0] / METRES_PER_DEGREE, "lon": 30 + offsets_m[:, 1] / METRES_PER_DEGREE}


def make_mall(catalogue_error_m=30):
    """Return a catalogue of dense, misplaced shops, and training and test stays with one per user and 2 m of noise."""
    rng = np.random.default_rng(0)
    shops_m = rng.uniform(0, 250, (SHOP_COUNT, 2))
    catalogue_m = shops_m + rng.normal(0, catalogue_error_m, shops_m.shape)
    pois = pl.DataFrame({"poi_id": map(str, range(SHOP_COUNT)), **to_position_columns(catalogue_m)})
    shops = rng.integers(SHOP_COUNT, size=2500)
    stays = pl.DataFrame(
        {
            "user_id": range(len(shops)),
            "arrival": 1_715_000_000 + rng.integers(86_400 * 30, size=len(shops)),
            "confirmed_poi_id": shops.astype(str),
            **to_position_columns(shops_m[shops] + rng.normal(0, 2, (len(shops), 2))),
        }
    )
    return pois, stays.head(2000), stays.tail(500)


@pytest.mark.parametrize(("label_count", "min_top_1"), [(2000, 0.9), (600, 0.8)])
def test_labels_locate_misplaced_shops(label_count, min_top_1):
    pois, training, test = make_mall()
    training = training.with_columns(pl.when(pl.int_range(pl.len()) < label_count).then("confirmed_poi_id"))
    evaluation = poiformer.evaluate(poiformer.train(pois, training, effort=0.02, device="cpu"), test)
    assert evaluation.top_1("nearest POI") < 0.2
    assert evaluation.top_1() > min_top_1


def test_unlabelled_stays_reveal_misplaced_shops_and_lower_the_probabilities(tmp_path):
    pois, training, test = make_mall()
    model = poiformer.train(pois, training.drop("confirmed_poi_id"), tmp_path, effort=0.02, device="cpu")
    assert "inaccurate_catalogue" in [warning.code for warning in model.warnings]
    assert 20 < model._artifact.settings.catalogue_error_m < 50
    evaluation = poiformer.evaluate(tmp_path, test)
    assert "inaccurate_catalogue" in [warning.code for warning in evaluation.warnings]
    assert evaluation.accuracy.calibration_error < 0.15

    # Three confirmations restore the certainty at their spot.
    stay = test.head(1).select("user_id", "lat", "lon", arrival=1_720_000_000)
    stay = stay.with_columns(confirmed_poi_id=model.attribute(stay)["poi_id"])
    earlier_stays = pl.concat(stay.with_columns(pl.col("arrival") - day * 86_400) for day in (1, 2, 3))
    visit = model.attribute(stay.drop("confirmed_poi_id"), history=earlier_stays)
    assert visit["probability"].item() > 0.8


@pytest.mark.parametrize("catalogued_count", [SHOP_COUNT, 10])
def test_accurate_catalogue_passes_hot_spot_test_even_if_it_lacks_most_shops(catalogued_count):
    pois, training, _ = make_mall(catalogue_error_m=2)
    catalogue = read_catalogue(pois.head(catalogued_count), ReadOptions())
    [stays] = read_labelled_stays(training.drop("confirmed_poi_id"), ReadOptions(), catalogue, ignore_progress)
    assert len(find_hot_spots(stays, 3.0)) > SHOP_COUNT / 2
    assert estimate_catalogue_error_m(catalogue, stays, NoiseModel.from_sigma(6.0)) is None


def test_accurate_catalogue_is_scored_without_positions(model):
    assert len(model._artifact.positions) > 0
    assert model._artifact.settings.visitor_kernel == VisitorKernel()


def test_confirmations_of_three_users_move_a_poi_from_beyond_the_search_radius(city, model, tmp_path):
    cafes = pl.DataFrame(
        {"poi_id": ["misplaced", "neighbour"], "lat": [41.008, 41.0002], "lon": -75.0, "categories": [["cafe"]] * 2}
    )
    pois = pl.concat([city.pois, cafes], how="diagonal")
    extended = poiformer.refresh(model, pois=pois)
    stays = pl.DataFrame(
        {"user_id": range(4), "stay_id": "s", "lat": [41.00003, 40.99997, 41.00001, 41.0], "lon": -75.0}
    ).with_columns(arrival=pl.lit("2024-05-06T16:00:00Z"))
    new_stay = stays.tail(1)

    def refresh_with_confirmations(user_count):
        confirmed = stays.head(user_count).with_columns(confirmed_poi_id=pl.lit("misplaced"))
        poiformer.refresh(extended, stays=confirmed, out=tmp_path / str(user_count))
        return poiformer.load(tmp_path / str(user_count), "cpu")

    assert refresh_with_confirmations(2).attribute(new_stay)["poi_id"].item() != "misplaced"
    corrected = refresh_with_confirmations(3)
    assert corrected.attribute(new_stay)["poi_id"].item() == "misplaced"
    best, *others = corrected.explain(new_stay, "3", "s").outcomes
    assert best.poi_id == "misplaced"
    assert best.parts["visitors"] > 1 > max(other.parts["visitors"] for other in others)

    # A new catalogue keeps the positions if it only reorders the POIs, and drops them if it moves that POI far.
    assert poiformer.refresh(corrected, pois=pois.reverse()).attribute(new_stay)["poi_id"].item() == "misplaced"
    moved = pois.with_columns(lat=pl.col("lat") + 0.002 * (pl.col("poi_id") == "misplaced"))
    assert poiformer.refresh(corrected, pois=moved).attribute(new_stay)["poi_id"].item() != "misplaced"
