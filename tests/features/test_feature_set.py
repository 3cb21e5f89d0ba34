"""A model is served the features that its manifest names, regardless of the current definitions."""

import json
from dataclasses import replace
from pathlib import Path
from typing import get_args

import msgspec
import pytest

import poiformer
from poiformer.errors import NewerFormatError
from poiformer.features import feature_set
from poiformer.features.definitions.feature import Feature, Signal
from poiformer.features.feature_set import FeatureSet
from poiformer.features.params import FeatureParams
from poiformer.features.slots import FIRST_CANDIDATE_SLOT
from poiformer.training import train
from tests.factories import make_featurizer, make_shop_catalogue, make_stay_at, make_window
from tests.inference.comparison import assert_equal_visits

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def patch_pair_features(monkeypatch):
    """Simulate a later release, which adds the feature "is_venue" as the first column and retires "doubt"."""
    definitions = {
        "is_venue": Feature(lambda m: m.outcomes["radius_m"] > 0, "distance"),
        **feature_set._DEFINITIONS_BY_LEVEL["pair"],
    }
    definitions["doubt"] = replace(definitions["doubt"], retired=True)
    monkeypatch.setitem(feature_set._DEFINITIONS_BY_LEVEL, "pair", definitions)


@pytest.mark.parametrize("model_format", ["format-1", "format-6"])
def test_stored_model_gives_same_visits_after_definitions_change(monkeypatch, model_format):
    directory = FIXTURE_DIRECTORY / model_format
    expected = poiformer.load(directory / "model", "cpu").attribute(directory / "stays.csv")
    assert len(expected) > 0
    patch_pair_features(monkeypatch)
    assert_equal_visits(poiformer.load(directory / "model", "cpu").attribute(directory / "stays.csv"), expected)


def test_model_trained_with_new_feature_is_rejected_by_earlier_release(monkeypatch, city, tmp_path):
    patch_pair_features(monkeypatch)
    monkeypatch.setattr(
        train, "load_pretrained_weights", lambda settings: None
    )  # that release would ship other weights
    poiformer.train(city.pois, city.train.head(2000), tmp_path, effort=0.01, device="cpu")
    names = json.loads((tmp_path / "manifest.json").read_text())["settings"]["features"]["pair"]
    assert names[0] == "is_venue"
    assert "doubt" not in names
    model = poiformer.load(tmp_path, "cpu")
    assert model.explain(city.unlabelled, "u3", "s20").outcomes[0].probability > 0
    monkeypatch.undo()
    with pytest.raises(NewerFormatError, match="is_venue"):
        poiformer.load(tmp_path, "cpu")


def test_stored_params_override_defaults():
    catalogue = make_shop_catalogue(**{f"p{index}": (5 * index, 0) for index in range(12)})
    defaults = FeatureSet.create_default()

    def count_candidates(stored_params):
        features = msgspec.structs.replace(defaults, params=defaults.params | stored_params)
        featurizer = make_featurizer(catalogue, features)
        return len(featurizer.build_batch(make_window(featurizer, [make_stay_at(0, 0)])).pairs) - FIRST_CANDIDATE_SLOT

    assert count_candidates({}) > 5
    assert count_candidates({"always_kept": 2, "hopeless": 0.01}) == 2


def test_params_round_trip_under_released_manifest_keys():
    released_keys = [
        *("negligible_weight", "nearby_share", "em_rounds", "novelty_per_stay", "mean_shift_steps"),
        *("time_evidence_stays", "run_pause_ms", "run_reach", "always_kept", "hopeless", "least_log_probability"),
        *("closed_nats", "cluster_blend", "own_noise_power", "brief_odds", "check_in_odds", "cluster_pause_ms"),
        *("cluster_rim", "rough_share", "familiar_stays", "familiar_m"),
        *("resident_prior_share", "spot_count", "earlier_token_count", "later_token_count"),
    ]
    params = FeatureParams(*range(len(FeatureParams._fields)))
    features = FeatureSet.create_default(**params._asdict())
    assert features.params == {key: index for index, key in enumerate(released_keys)}
    assert features.build_params() == params


def test_unknown_param_and_different_shape_are_unsupported():
    defaults = FeatureSet.create_default()
    other = msgspec.structs.replace(defaults, shapes=defaults.shapes | {"later_stays": 8}, params={"new": 1})
    assert other.list_unsupported() == ["new", "later_stays"]
    assert defaults.list_unsupported() == []


def test_pair_and_lookup_features_all_have_a_signal():
    signals = {feature.signal for feature in FeatureSet.create_default().get_definitions("pair", "lookup")}
    assert signals == set(get_args(Signal)) - {"sequence"}  # that signal comes from the transformer
