import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import poiformer
from poiformer.errors import CorruptModelError, ModelNotFoundError, NewerFormatError
from poiformer.model import persistence
from tests.inference.comparison import assert_equal_visits

FORMAT_1_MODEL = Path(__file__).parents[1] / "fixtures" / "format-1" / "model"


def edit_manifest(directory, edit):
    manifest = json.loads((directory / "manifest.json").read_text())
    edit(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("pattern", ["tables-*", "weights-*", "kinds-*", "counted-*", "manifest.json"])
def test_truncated_or_missing_file_raises_error_with_its_name(directory, pattern):
    [path] = directory.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CorruptModelError, match=f"is corrupt: {path.name}"):
        poiformer.load(directory)
    path.unlink()
    with pytest.raises(ModelNotFoundError if path.name == "manifest.json" else CorruptModelError, match=path.name):
        poiformer.load(directory)


@pytest.mark.parametrize("is_format_1", [False, True], ids=["current format", "format 1"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest["settings"]["network"].update(width=64),
        lambda manifest: manifest.update(h3_resolution=manifest["h3_resolution"] - 1),
        lambda manifest: manifest.update(h3_reach_m=1500.0),
        lambda manifest: manifest.update(h3_reach_m="far"),
        lambda manifest: manifest.update(settings=None),
        lambda manifest: manifest.pop("tables"),
    ],
    ids=["network", "H3 resolution", "H3 radius", "wrong type", "null settings", "missing key"],
)
def test_modified_manifest_is_reported_as_corrupt(directory, tmp_path, is_format_1, edit):
    if is_format_1:
        directory = shutil.copytree(FORMAT_1_MODEL, tmp_path / "format-1")
    edit_manifest(directory, edit)
    with pytest.raises(CorruptModelError, match="is corrupt"):
        poiformer.load(directory)


def test_newer_format_raises_error_that_asks_for_upgrade(directory):
    edit_manifest(directory, lambda manifest: manifest.update(format_version=99, settings=None))
    with pytest.raises(NewerFormatError, match="upgrade poiformer"):
        poiformer.load(directory)


def test_interrupted_save_leaves_previous_model_intact(directory, city, model, monkeypatch):
    replace_file = Path.replace

    def interrupt_after_weights(source, target):
        replace_file(source, target)
        if target.name.startswith("weights"):
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt_after_weights)
    with pytest.raises(KeyboardInterrupt):
        poiformer.refresh(directory, pois=city.pois.head(750), out=directory)
    stays = city.unlabelled.head(50)
    assert_equal_visits(poiformer.load(directory).attribute(stays), model.attribute(stays))


def test_saving_new_model_deletes_earlier_models_and_keeps_unrelated_files(directory, city):
    unrelated_names = ["kinds.parquet", "notes.txt", "tables.safetensors", "weights.safetensors"]
    for name in unrelated_names:
        (directory / name).write_text("unrelated")
    poiformer.refresh(directory, pois=city.pois.head(750), out=directory)
    persistence.save_model(persistence.load_model(FORMAT_1_MODEL), directory)
    assert [(directory / name).read_text() for name in unrelated_names] == ["unrelated"] * 4
    model_files = [path.name for path in directory.glob("[!.]*") if path.name not in unrelated_names]
    stems = sorted(name.split("-")[0] for name in model_files)
    assert stems == ["counted", "kinds", "manifest.json", "tables", "weights"]


def test_training_refuses_to_overwrite_manifest_of_another_program(city, tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(poiformer.PoiformerError, match="choose another name"):
        poiformer.train(city.pois, out=tmp_path, effort=0.01)
    assert (tmp_path / "manifest.json").read_text() == '{"format_version": 2}'


def test_rollback_without_refresh_raises_error(directory):
    with pytest.raises(ModelNotFoundError, match="no previous model"):
        poiformer.rollback(directory)


def test_rollback_swaps_last_two_distinct_models(directory, city, run_cli):
    first, second, repeated = (
        poiformer.refresh(directory, pois=city.pois.head(poi_count), out=directory) for poi_count in (790, 780, 780)
    )
    assert repeated.version == second.version
    assert len(list(directory.glob("tables-*"))) == 2
    assert first.version in run_cli("rollback", "--model", directory).stdout
    assert_equal_visits(poiformer.load(directory).attribute(city.unlabelled), first.attribute(city.unlabelled))
    assert poiformer.rollback(directory).version == poiformer.load(directory).version == second.version


def test_loaded_model_still_scores_after_its_files_are_truncated(directory, city, tmp_path):
    """In a subprocess, since a truncated memory map would raise SIGBUS."""
    city.unlabelled.head(50).write_parquet(tmp_path / "stays.parquet")
    program = (
        "import pathlib, poiformer; model = poiformer.load('model');"
        "[path.write_bytes(b'') for path in pathlib.Path('model').iterdir()];"
        "print(len(model.attribute('stays.parquet')))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"50\n"
