"""Saves, loads and rolls back the model in a directory: data files in safetensors and Parquet, and a JSON manifest.

Data files are content-addressed and the manifest is replaced last, so a reader sees either the old or the new model,
even after a crash. Writers hold the directory's write lock. Readers take no lock, since their mount may be read-only,
and retry if the manifest changes while they read.
"""

import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import polars as pl
from filelock import FileLock

from poiformer.errors import CorruptModelError, ModelNotFoundError, ModelReplacedError, UnsupportedFormatError
from poiformer.model import data_files, migrations, tensor_codec
from poiformer.model.artifact import ModelArtifact, ModelSource
from poiformer.model.digest_key import load_key
from poiformer.model.ledger import Ledger
from poiformer.model.manifest import (
    DATA_FILE_PATTERN,
    MANIFEST_FILE,
    PREVIOUS_MANIFEST_FILE,
    Manifest,
    create_corruption_error,
    is_manifest,
    read_manifest,
    read_version,
)
from poiformer.model.rolled_back_offsets import record_rollback
from poiformer.model.tensor_codec import Tensors
from poiformer.utils.atomic_write import check_replaceable, open_replacement

_WRITE_LOCK_FILE = ".write.lock"
_REFRESH_LOCK_FILE = ".refresh.lock"


def prepare_directory(directory: Path) -> None:
    """Create `directory` and check that a model can be saved there. Call it before training, to fail early."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in (MANIFEST_FILE, PREVIOUS_MANIFEST_FILE):
        check_replaceable(directory / name, is_manifest, "a model's manifest")


def save_model(artifact: ModelArtifact, directory: Path) -> ModelArtifact:
    """Make the newly trained `artifact` the only model in `directory`. Return it with its version."""
    prepare_directory(directory)
    with FileLock(directory / _WRITE_LOCK_FILE):
        manifest = _write_data_files(artifact, directory)
        (directory / PREVIOUS_MANIFEST_FILE).unlink(missing_ok=True)
        _replace_file(directory / MANIFEST_FILE, manifest.encode())
        _delete_unreferenced_files(directory)
    return _mark_stored(artifact, directory, manifest)


@contextmanager
def begin_refresh(directory: Path, key_file: Path) -> Iterator[Callable[[ModelArtifact], ModelArtifact]]:
    """Wait for any other refresh into `directory`, and yield the function that saves this one's result.

    Load the base model inside the block. `save_model` and `roll_back_model` do not wait for a refresh; if either writes
    first, the yielded function raises ModelReplacedError. It reads `key_file` only to convert unkeyed digests.
    """

    def commit_refresh(artifact: ModelArtifact) -> ModelArtifact:
        source = artifact.source
        expected_version = source.version if source and source.directory == directory.resolve() else initial_version
        if artifact.ledger.has_unkeyed_digests:
            artifact = replace(artifact, ledger=artifact.ledger.bind_key(load_key(key_file)))
        with FileLock(directory / _WRITE_LOCK_FILE):
            current_version = read_version(directory)
            if current_version not in (None, expected_version):
                raise ModelReplacedError(
                    f"the model in {directory} was replaced by version {current_version} after this refresh's base "
                    "was loaded, and is left unchanged: refresh again from the directory"
                )
            manifest = _write_data_files(artifact, directory)
            if current_version not in (None, manifest.model_version):
                _replace_file(directory / PREVIOUS_MANIFEST_FILE, _prepare_previous_manifest(directory, key_file))
            _replace_file(directory / MANIFEST_FILE, manifest.encode())
            _delete_unreferenced_files(directory)
        return _mark_stored(artifact, directory, manifest)

    prepare_directory(directory)
    with FileLock(directory / _REFRESH_LOCK_FILE):
        initial_version = read_version(directory)
        yield commit_refresh


def roll_back_model(directory: Path) -> ModelArtifact:
    """Swap the current and the previous model of `directory`, and return the restored one."""
    current_path = directory / MANIFEST_FILE
    previous_path = directory / PREVIOUS_MANIFEST_FILE
    _check_has_previous_model(directory)  # also before the lock, which would create a missing directory
    with FileLock(directory / _WRITE_LOCK_FILE):
        _check_has_previous_model(directory)
        restored = load_model(directory, PREVIOUS_MANIFEST_FILE)
        replaced_content = current_path.read_bytes() if read_version(directory) else None
        # A rollback must succeed even if the current manifest is unreadable, since it is the repair for that.
        with suppress(CorruptModelError, ModelNotFoundError, UnsupportedFormatError):
            record_rollback(directory, read_manifest(current_path), read_manifest(previous_path))
        _replace_file(current_path, previous_path.read_bytes())
        if replaced_content:
            _replace_file(previous_path, replaced_content)
    return restored


def load_model(directory: Path, manifest_name: str = MANIFEST_FILE) -> ModelArtifact:
    """Read the model into memory. Mapping it would raise SIGBUS if another process overwrote a file in place."""

    def load_files(manifest: Manifest) -> ModelArtifact:
        for name in manifest.list_data_files():
            data_files.verify_data_file(directory / name, directory)
        artifact = _decode_model(manifest, directory, data_files.read_tensors)
        return _mark_stored(replace(artifact, ledger=_map_ledger(manifest, directory)), directory, manifest)

    return _load_with_retry(directory / manifest_name, load_files)


def load_mapped_copy(directory: Path, cache_directory: Path) -> ModelArtifact:
    """Copy the model to `cache_directory` and memory-map the copy, so that the workers on one host share its pages.

    The result has an empty ledger. Calls with the same `cache_directory` must not overlap.
    """

    def load_files(manifest: Manifest) -> ModelArtifact:
        _update_cache(manifest.list_serving_files(), directory, cache_directory)
        return _decode_model(manifest, cache_directory, data_files.map_tensors)

    return _load_with_retry(directory / MANIFEST_FILE, load_files)


def _load_with_retry(manifest_path: Path, load_files: Callable[[Manifest], ModelArtifact]) -> ModelArtifact:
    """Call `load_files` again if it fails because a writer has replaced the manifest and deleted its files."""
    while True:
        manifest = read_manifest(manifest_path)
        try:
            return load_files(manifest)
        except CorruptModelError, FileNotFoundError:
            if read_manifest(manifest_path).model_version == manifest.model_version:
                raise


def _decode_model(manifest: Manifest, directory: Path, load_tensors: Callable[[Path], Tensors]) -> ModelArtifact:
    """Load and migrate the verified data files in `directory`, except the ledger."""
    format_version = manifest.format_version
    category_sets = pl.read_parquet((directory / manifest.category_sets_file).read_bytes())
    tables = tensor_codec.decode_tables(
        migrations.migrate_tables(format_version, load_tensors(directory / manifest.tables_file)),
        migrations.migrate_category_sets(format_version, category_sets),
        manifest.h3_resolution,
        manifest.h3_radius_m,
    )
    artifact = ModelArtifact(
        settings=manifest.settings,
        catalogue=tables.catalogue,
        index=tables.cell_index,
        counts=tables.counts,
        positions=tables.positions,
        visitor_density=tables.visitor_density,
        priors=tables.priors,
        profiles=tables.profiles,
        log_kde=tables.log_kde,
        weights=load_tensors(directory / manifest.weights_file),
        version=manifest.model_version,
    )
    if not migrations.has_valid_h3_settings(format_version, artifact):
        raise create_corruption_error(directory, f"h3_resolution or h3_reach_m in {MANIFEST_FILE} was modified")
    return artifact


def _map_ledger(manifest: Manifest, directory: Path) -> Ledger:
    """The ledger is always memory-mapped: it can be large, and only a refresh reads it."""
    if manifest.ledger_file is None:
        return Ledger()
    tensors = data_files.map_tensors(directory / manifest.ledger_file)
    return tensor_codec.decode_ledger(migrations.migrate_ledger(manifest.format_version, tensors), manifest.key_id)


def _update_cache(file_names: list[str], directory: Path, cache_directory: Path) -> None:
    """Make `cache_directory` hold intact copies of `file_names` from `directory`, and no other data file."""
    for name in file_names:
        if not data_files.is_intact(cache_directory / name):
            data_files.verify_data_file(directory / name, directory)
            with (directory / name).open("rb") as source, open_replacement(cache_directory / name) as destination:
                shutil.copyfileobj(source, destination)
            data_files.verify_data_file(cache_directory / name, directory)  # the source may have changed meanwhile
    for path in cache_directory.iterdir():
        if DATA_FILE_PATTERN.search(path.name) and path.name not in file_names:
            path.unlink()  # existing memory maps stay valid


def _write_data_files(artifact: ModelArtifact, directory: Path) -> Manifest:
    """Write the data files of `artifact`, and return the manifest that lists them."""
    category_sets = io.BytesIO()
    tensor_codec.encode_category_sets(artifact.catalogue).write_parquet(category_sets)
    manifest = Manifest(
        format_version=migrations.FORMAT_VERSION,
        model_version="",
        tables_file=data_files.write_tensors(directory, "tables", tensor_codec.encode_tables(artifact)),
        weights_file=data_files.write_tensors(directory, "weights", artifact.weights),
        category_sets_file=data_files.write_data_file(directory, "kinds", ".parquet", category_sets.getvalue()),
        h3_resolution=artifact.index.resolution,
        h3_radius_m=artifact.index.indexed_radius_m,
        settings=artifact.settings,
    )
    return _write_ledger(artifact.ledger, manifest, directory)


def _write_ledger(ledger: Ledger, manifest: Manifest, directory: Path) -> Manifest:
    """Write `ledger`, and return `manifest` with that file and a new version, in the current format.

    The other files of `manifest` must be valid in the current format.
    """
    ledger_file = data_files.write_tensors(directory, "counted", tensor_codec.encode_ledger(ledger))
    return msgspec.structs.replace(
        manifest, format_version=migrations.FORMAT_VERSION, ledger_file=ledger_file, key_id=ledger.key_id
    ).assign_version()


def _prepare_previous_manifest(directory: Path, key_file: Path) -> bytes:
    """Return the current manifest, to keep for a rollback. Unkeyed digests are converted, so that none stay on disk."""
    with suppress(CorruptModelError, UnsupportedFormatError):  # such a model cannot be restored, and is kept unchanged
        manifest = read_manifest(directory / MANIFEST_FILE)
        if manifest.ledger_file and manifest.key_id is None:
            data_files.verify_data_file(directory / manifest.ledger_file, directory)
            ledger = _map_ledger(manifest, directory)
            if ledger.has_unkeyed_digests:
                return _write_ledger(ledger.bind_key(load_key(key_file)), manifest, directory).encode()
    return (directory / MANIFEST_FILE).read_bytes()


def _delete_unreferenced_files(directory: Path) -> None:
    """Delete the data files that neither manifest lists, including those of a killed writer. Hold the write lock."""
    manifest_paths = (directory / MANIFEST_FILE, directory / PREVIOUS_MANIFEST_FILE)
    manifest_contents = b"".join(path.read_bytes() for path in manifest_paths if path.exists())
    for path in directory.iterdir():
        if DATA_FILE_PATTERN.fullmatch(path.name) and path.name.encode() not in manifest_contents:
            path.unlink()


def _mark_stored(artifact: ModelArtifact, directory: Path, manifest: Manifest) -> ModelArtifact:
    version = manifest.model_version
    return replace(artifact, version=version, source=ModelSource(directory.resolve(), version))


def _check_has_previous_model(directory: Path) -> None:
    if not (directory / PREVIOUS_MANIFEST_FILE).is_file():
        raise ModelNotFoundError(f"{directory} has no previous model: only a refresh into that directory keeps one")


def _replace_file(path: Path, content: bytes) -> None:
    with open_replacement(path) as file:
        file.write(content)
