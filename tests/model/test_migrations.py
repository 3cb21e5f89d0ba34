"""Migrations of single values. `tests/fixtures/test_formats.py` loads whole models of earlier releases."""

import json
from pathlib import Path

from poiformer.features.feature_set import FeatureSet
from poiformer.model.manifest import MANIFEST_FILE, read_manifest
from poiformer.model.migrations import load_format_1_features

FORMAT_5_MANIFEST = Path(__file__).parents[1] / "fixtures" / "format-5" / "model" / MANIFEST_FILE


def test_every_feature_param_has_a_backward_compatible_value():
    assert load_format_1_features().params.keys() == FeatureSet.create_default().params.keys()


def test_missing_feature_param_gets_its_backward_compatible_value_and_not_the_default():
    stored_params = json.loads(FORMAT_5_MANIFEST.read_text())["settings"]["features"]["params"]
    params = read_manifest(FORMAT_5_MANIFEST).settings.features.params
    assert "familiar_stays" not in stored_params
    assert params["familiar_stays"] == 0 != FeatureSet.create_default().params["familiar_stays"]
    assert params.items() > stored_params.items()
