from copy import replace

import pytest

import poiformer
from poiformer.evaluation.rules import HOME_RULE
from poiformer.training.pretrained import load_pretrained_weights


@pytest.fixture(scope="module")
def fine_tuned_model(city):
    """Trained without stays, for the minimum number of optimizer steps."""
    return poiformer.train(city.pois, effort=0.01, device="cpu")


def test_minimal_fine_tuning_beats_home_rule(fine_tuned_model, city):
    evaluation = poiformer.evaluate(fine_tuned_model, city.test)
    assert evaluation.top_1() > evaluation.top_1(HOME_RULE) + 0.03


def test_pretrained_weights_are_rejected_for_other_feature_order(fine_tuned_model):
    settings = fine_tuned_model._artifact.settings
    reordered = replace(settings.features, pair=settings.features.pair[::-1])
    with pytest.raises(ValueError, match="scripts/pretrain"):
        load_pretrained_weights(replace(settings, features=reordered))
