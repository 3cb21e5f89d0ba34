"""Several writers of one model directory. A `progress` callback starts the second while the first is running."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import polars as pl
import pytest

import poiformer
from poiformer.errors import ModelNotFoundError, ModelReplacedError
from poiformer.utils.progress import ignore_progress


def make_stays(city, user_id_prefix):
    return city.test.head(100).with_columns(user_id=user_id_prefix + pl.col("user_id"))


def run_on_first_progress(action):
    pending_actions = [action]

    def report_progress(description, total):
        if pending_actions:
            pending_actions.pop()()
        return ignore_progress(description, total)

    return report_progress


def test_concurrent_refreshes_all_count_their_stays(city, directory):
    batches = [make_stays(city, user_id_prefix) for user_id_prefix in "abcd"]
    barrier = Barrier(len(batches))

    def refresh_after_barrier(stays):
        barrier.wait()
        return poiformer.refresh(directory, stays=stays, out=directory, device="cpu")

    with ThreadPoolExecutor(len(batches)) as executor:
        futures = [executor.submit(refresh_after_barrier, stays) for stays in batches]
        while not all(future.done() for future in futures):
            poiformer.load(directory, "cpu")  # raises if the manifest names a deleted file
    assert len({future.result().version for future in futures}) == len(batches)
    changes = poiformer.refresh(directory, stays=pl.concat(batches), device="cpu").changes
    assert changes == ["0 stays added, and 400 skipped that it had counted before."]
    assert f"{city.train.height + 300:,} stays" in poiformer.rollback(directory, "cpu").describe()


@pytest.mark.parametrize("writer", ["rollback", "train"])
def test_running_refresh_does_not_overwrite_later_write(city, directory, writer):
    poiformer.refresh(directory, stays=make_stays(city, "a"), out=directory)
    written_models = []
    write_model = {
        "rollback": lambda: poiformer.rollback(directory),
        "train": lambda: poiformer.train(city.pois, make_stays(city, "b"), directory, effort=0.01),
    }[writer]
    progress = run_on_first_progress(lambda: written_models.append(write_model()))
    with pytest.raises(ModelReplacedError, match="refresh again"):
        poiformer.refresh(directory, stays=make_stays(city, "c"), out=directory, progress=progress)
    assert poiformer.load(directory).version == written_models[0].version


def test_stale_model_object_does_not_overwrite_its_directory(city, directory):
    stale_model = poiformer.refresh(poiformer.load(directory), stays=make_stays(city, "a"))
    current = poiformer.refresh(directory, stays=make_stays(city, "b"), out=directory)
    with pytest.raises(ModelReplacedError, match=current.version):
        poiformer.refresh(stale_model, stays=make_stays(city, "c"), out=directory)
    latest = poiformer.refresh(current, stays=make_stays(city, "c"), out=directory)
    assert poiformer.load(directory).version == latest.version


def test_rollback_restores_previous_model_over_corrupt_manifest(city, model, directory):
    poiformer.refresh(directory, stays=make_stays(city, "a"), out=directory)
    (directory / "manifest.json").write_text("{")
    assert poiformer.rollback(directory).version == poiformer.load(directory).version == model.version


def test_rollback_of_missing_directory_does_not_create_it(tmp_path):
    with pytest.raises(ModelNotFoundError):
        poiformer.rollback(tmp_path / "missing")
    assert not (tmp_path / "missing").exists()
