"""The secret key of the digests in a model's ledger."""

import shutil
from hashlib import blake2b

import polars as pl
import pytest

import poiformer
from poiformer.errors import DigestKeyError


@pytest.fixture
def default_key_file(monkeypatch, tmp_path):
    monkeypatch.delenv("POIFORMER_KEY_FILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config" / "poiformer" / "digest.key"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def test_train_creates_private_default_key_that_refresh_uses(city, default_key_file, tmp_path):
    stays = city.test.head(200)
    poiformer.train(city.pois, stays, tmp_path / "model", effort=0.01)
    assert default_key_file.stat().st_mode & 0o777 == 0o600
    copy = shutil.copytree(tmp_path / "model", tmp_path / "copy")
    assert poiformer.refresh(copy, stays=stays).changes[0].startswith("0 stays added, and 200 skipped")

    content = b"".join(read_files(copy).values())
    assert content
    assert default_key_file.read_bytes().strip() not in content
    fields = stays.select("user_id", pl.col("arrival").dt.epoch("ms"), (pl.col("lat", "lon") * 1e7).round().cast(int))
    unkeyed = [blake2b("\0".join(map(str, row)).encode(), digest_size=8).digest() for row in fields.iter_rows()]
    assert len(unkeyed) == 200
    assert not any(digest[2:] in content for digest in unkeyed)  # the first two bytes would hold the tag


@pytest.mark.parametrize(
    ("content", "message"), [(None, "there is no key file"), ("x" * 64, "it needs key"), ("secret", "at least 32")]
)
def test_refresh_with_missing_or_wrong_key_leaves_model_unchanged(city, model_directory, tmp_path, content, message):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    key_file = tmp_path / "other.key"
    if content:
        key_file.write_text(content)
    with pytest.raises(DigestKeyError, match=message):
        poiformer.refresh(directory, stays=city.train, out=directory, key_file=key_file)
    assert read_files(directory) == read_files(model_directory)
    assert key_file.exists() == bool(content)


def test_catalogue_refresh_needs_no_key_and_keeps_digests(city, model_directory, tmp_path):
    key_file = tmp_path / "missing.key"
    poiformer.refresh(model_directory, pois=city.pois.head(790), out=tmp_path / "model", key_file=key_file)
    assert not key_file.exists()
    changes = poiformer.refresh(tmp_path / "model", stays=city.train.head(100)).changes
    assert changes[0].startswith("0 stays added, and 100 skipped")


def test_key_file_inside_model_directory_is_rejected(city, tmp_path):
    with pytest.raises(DigestKeyError, match="inside the model directory"):
        poiformer.train(city.pois, city.test, tmp_path, key_file=tmp_path / "digest.key")
    assert not (tmp_path / "digest.key").exists()
