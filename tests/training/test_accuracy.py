"""Accuracy on the simulated city, whose noise has heavy tails and an offset for each place."""

import numpy as np
import polars as pl
import pytest

import poiformer
from poiformer.batch.training_input import read_labelled_stays
from poiformer.evaluation.rules import NEAREST_POI
from poiformer.io.sources import ReadOptions
from poiformer.schema.row_layout import LOOKAHEAD_STAYS
from poiformer.utils.progress import ignore_progress

LABEL_COLUMNS = ("confirmed_poi_id", "confirmed_no_poi")


@pytest.fixture(scope="module")
def reference(city, model):
    """The evaluation of the fully supervised model on the unmodified test stays."""
    return poiformer.evaluate(model, city.test)


def train_on_city(city, stays):
    return poiformer.train(city.pois, stays, effort=0.1, device="cpu")


def rank_stays(model, frame):
    predictor = model._predictor
    [stays] = read_labelled_stays(frame, ReadOptions(), model._artifact.catalogue, ignore_progress)
    return predictor.rank_candidates(stays.build_windows(predictor.assign_initial_pois(stays.rows), LOOKAHEAD_STAYS), 5)


def test_supervised_model_is_calibrated_and_beats_nearest_poi(model, reference):
    assert model.labels == "complete"
    assert reference.top_1() > reference.top_1(NEAREST_POI) + 0.35
    assert reference.accuracy.calibration_error < 0.04
    assert reference.accuracy.no_poi_f1 > 0.88


def test_lookahead_and_confirmations_each_raise_accuracy(reference):
    assert reference.top_1("provisional") + 0.005 < reference.top_1("final, all later stays")
    assert reference.top_1() < reference.top_1("final, earlier stays confirmed") - 0.03


def test_unsupervised_model_detects_no_poi_and_improves_with_few_labels(city, reference):
    keeps_label = pl.Series(np.random.default_rng(0).random(city.train.height) < 0.05)
    unsupervised_model = train_on_city(city, city.train.drop(LABEL_COLUMNS))
    partial_model = train_on_city(city, city.train.with_columns(pl.when(keeps_label).then(pl.col(LABEL_COLUMNS))))
    assert unsupervised_model.labels == "absent"
    assert partial_model.labels == "partial"
    unsupervised = poiformer.evaluate(unsupervised_model, city.test)
    partial = poiformer.evaluate(partial_model, city.test)
    assert reference.top_1(NEAREST_POI) + 0.25 < unsupervised.top_1() < partial.top_1()
    assert unsupervised.accuracy.no_poi_f1 > 0.88


def test_model_without_stays_beats_nearest_poi(city):
    model = train_on_city(city, None)
    evaluation = poiformer.evaluate(model, city.test.filter(~pl.col("confirmed_no_poi")))
    assert model.labels == "no stays"
    assert evaluation.top_1() > evaluation.top_1(NEAREST_POI) + 0.03


def test_shuffled_labels_do_not_change_predictions(city, model, reference):
    shuffled_stays = city.test.with_columns(pl.col(LABEL_COLUMNS).shuffle(seed=1))
    for actual, expected in zip(rank_stays(model, shuffled_stays), rank_stays(model, city.test), strict=True):
        assert len(expected) == city.test.height
        np.testing.assert_array_equal(actual, expected)
    shuffled = poiformer.evaluate(model, shuffled_stays)
    assert shuffled.confidence == reference.confidence
    assert shuffled.coverage == reference.coverage
    assert shuffled.top_1() < 0.1


def test_evaluate_reports_the_accuracy_of_attribute(city, model, reference):
    visits = model.attribute(city.unlabelled).join(city.test, on=["user_id", "stay_id"])
    assert visits["poi_id"].eq_missing(visits["confirmed_poi_id"]).mean() == pytest.approx(reference.top_1())


@pytest.mark.parametrize("field", ["accuracy_m", "departure"])
def test_missing_optional_field_lowers_accuracy_moderately(city, model, reference, field):
    evaluation = poiformer.evaluate(model, city.test.drop(field))
    assert evaluation.top_1(NEAREST_POI) + 0.25 < evaluation.top_1() < reference.top_1()
    assert evaluation.accuracy.calibration_error < 0.09  # without departures it is 0.01 to 0.06, depending on the seed


@pytest.mark.parametrize("noise_factor", [0.5, 2])
def test_model_beats_nearest_poi_at_unreported_noise_level(city, model, noise_factor):
    poi_positions = city.pois.select(confirmed_poi_id="poi_id", poi_lat="lat", poi_lon="lon")
    stays = city.test.join(poi_positions, on="confirmed_poi_id").drop("accuracy_m")
    scaled = [pl.col(axis) + (noise_factor - 1) * (pl.col(axis) - pl.col(f"poi_{axis}")) for axis in ("lat", "lon")]
    evaluation = poiformer.evaluate(model, stays.with_columns(scaled))
    assert evaluation.top_1() > evaluation.top_1(NEAREST_POI) + 0.2
    assert evaluation.accuracy.calibration_error < 0.15


def test_training_recovers_scale_and_anisotropy_of_noise(city):
    poi_positions = city.pois.select(confirmed_poi_id="poi_id", poi_lat="lat", poi_lon="lon")
    stays = city.train.join(poi_positions, on="confirmed_poi_id").drop("accuracy_m")
    north_m, east_m = np.random.default_rng(0).normal(0, [[40], [25]], (2, stays.height))
    stays = stays.with_columns(lat=pl.col("poi_lat") + north_m / 111_195, lon=pl.col("poi_lon") + east_m / 85_240)
    noise = poiformer.train(city.pois, stays, effort=0.01)._artifact.settings.observation.noise
    assert noise.stretch**2 == pytest.approx(40 / 25, rel=0.1)
    assert noise.compute_radius_m(0.68) == pytest.approx(1.51 * np.sqrt(40 * 25), rel=0.08)


def test_same_seed_gives_same_model_version(city, tmp_path):
    stays = city.train.head(600).drop(LABEL_COLUMNS)
    first = poiformer.train(city.pois, stays, tmp_path / "first", effort=0.01, device="cpu")
    second = poiformer.train(city.pois, stays, tmp_path / "second", effort=0.01, device="cpu")
    assert first.version == second.version != "unsaved"


def test_training_on_one_stay_gives_valid_probabilities(city):
    model = poiformer.train(city.pois, city.train.head(1), effort=0.01)
    assert model.attribute(city.unlabelled.head(20))["probability"].is_between(0, 1).sum() == 20


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"method": "best"}, "--method must be full or paper, got 'best'"),
        ({"effort": 21}, "--effort must be between 0.01 and 20, got 21"),
        ({"seed": -1}, "--seed must be at least 0, got -1"),
    ],
)
def test_invalid_option_is_rejected_with_its_value(city, option, message):
    with pytest.raises(poiformer.PoiformerError, match=message):
        poiformer.train(city.pois, **option)
