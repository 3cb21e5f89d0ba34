"""Label leakage: no feature of a training stay may derive from the labels of its own user."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from poiformer.inference.labelled_stays import LabelledStays
from poiformer.model.artifact import ModelArtifact
from poiformer.priors.counts import VISITORS_COLUMN
from poiformer.schema.row_layout import encode_rows
from poiformer.training.example_store import Examples, ExampleStore
from poiformer.training.examples import FOLD_COUNT
from poiformer.training.train import TrainOptions, train_model
from tests.factories import make_shop_catalogue, make_stay_at

USER_COUNT = 20
DAY_COUNT = 10
HOMES = {f"home{user}": (1000 * user, 2000) for user in range(USER_COUNT)}


class TrainingRun(NamedTuple):
    artifact: ModelArtifact
    examples: Examples  # all that the network was trained on


@pytest.fixture(scope="module")
def training_run():
    """Each user has a home that nobody else visits, and all users share one office."""
    catalogue = make_shop_catalogue(office=(0, 0), **HOMES)
    records = []
    for home_id, position in HOMES.items():
        for day in range(DAY_COUNT):
            records.append(make_stay_at(0, 0, 24 * day, confirmed_poi_id="office"))
            records.append(make_stay_at(*position, 24 * day + 9, confirmed_poi_id=home_id))
    stays = LabelledStays.from_rows(encode_rows(records), np.repeat(np.arange(USER_COUNT), 2 * DAY_COUNT), catalogue)
    recorded = []
    original_add = ExampleStore.add

    def record_and_add(store, examples):
        recorded.append(examples)
        original_add(store, examples)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExampleStore, "add", record_and_add)
        artifact = train_model(catalogue, stays, TrainOptions(effort=0.01, device="cpu"))
    return TrainingRun(artifact, Examples.concat(recorded))


def get_visitor_features(training_run, poi_ids):
    """Return the number of visitors that the features show, for each pair whose POI is among `poi_ids`."""
    artifact, examples = training_run
    is_selected = np.isin(examples.batch.pair_poi, artifact.catalogue.find_ids(poi_ids))
    assert is_selected.sum() > 100
    column = artifact.settings.features.lookup.index("log_visitors")
    return np.exp(examples.lookup_features[is_selected, column], dtype=float) - 0.2


def test_home_has_no_visitors_in_features_of_its_resident(training_run):
    np.testing.assert_allclose(get_visitor_features(training_run, list(HOMES)), 0, atol=1e-3)


def test_shared_poi_has_visitors_of_other_folds(training_run):
    expected = USER_COUNT - USER_COUNT / FOLD_COUNT
    np.testing.assert_allclose(get_visitor_features(training_run, ["office"]), expected, rtol=0.01)


def test_stored_model_counts_all_users(training_run):
    visitors = training_run.artifact.counts.by_poi[:, VISITORS_COLUMN]
    assert sorted(visitors.round(3).tolist()) == [1] * USER_COUNT + [USER_COUNT]


def test_store_epoch_yields_each_example_once_with_its_pairs(training_run):
    examples = replace(training_run.examples, weight=np.arange(len(training_run.examples)))  # the weight is an id
    with closing(ExampleStore(100_000, np.random.default_rng(0))) as store:
        for indices in np.array_split(np.arange(len(examples)), 3):
            store.add(examples.select(indices))
        shuffled = Examples.concat(list(store.iter_batches(100)))
    assert (np.diff(shuffled.weight) != 1).mean() > 0.9
    restored = shuffled.select(np.argsort(shuffled.weight))
    np.testing.assert_equal(restored.batch._asdict(), examples.batch._asdict())
    np.testing.assert_array_equal(restored.lookup_features, examples.lookup_features)
    np.testing.assert_array_equal(restored.target_slot, examples.target_slot)
