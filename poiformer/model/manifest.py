"""The JSON file that lists a model's data files and holds its settings. Replacing it switches the model atomically."""

import re
from pathlib import Path
from typing import Self

import msgspec
from xxhash import xxh3_64

from poiformer.errors import CorruptModelError, ModelNotFoundError, NewerFormatError
from poiformer.model.artifact import ModelSettings
from poiformer.model.migrations import Document, check_format_version, get_versioned_content, migrate_manifest

MANIFEST_FILE = "manifest.json"
PREVIOUS_MANIFEST_FILE = "manifest.previous.json"  # of the model that the last refresh or rollback replaced
DATA_FILE_PATTERN = re.compile(r"(tables|weights|kinds|counted)-[0-9a-f]{16}\.(safetensors|parquet)")
_MAX_LISTED_FEATURES = 5  # in an error message


class _Header(msgspec.Struct):
    """The keys that every format has."""

    format_version: int  # of the data files
    model_version: str


class Manifest(_Header):
    tables_file: str = msgspec.field(name="tables")
    weights_file: str = msgspec.field(name="weights")
    category_sets_file: str = msgspec.field(name="kinds")
    h3_resolution: int
    h3_radius_m: float = msgspec.field(name="h3_reach_m")
    settings: ModelSettings
    ledger_file: str | None = msgspec.field(default=None, name="counted")
    key_id: str | None = None  # `Ledger.key_id`

    def list_serving_files(self) -> list[str]:
        """Return the names of the data files that scoring needs, which are all but the ledger."""
        return [self.tables_file, self.weights_file, self.category_sets_file]

    def list_data_files(self) -> list[str]:
        return self.list_serving_files() + ([self.ledger_file] if self.ledger_file else [])

    def assign_version(self) -> Self:
        """Return a copy whose `model_version` is the digest of its other fields."""
        return msgspec.structs.replace(self, model_version=_compute_version(msgspec.json.decode(self.encode())))

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self))


def is_manifest(path: Path) -> bool:
    try:
        msgspec.json.decode(path.read_bytes(), type=_Header)
    except msgspec.DecodeError, UnicodeDecodeError:
        return False
    return True


def read_version(directory: Path) -> str | None:
    """Return the unverified `model_version` of the manifest in `directory`, or None if there is no manifest."""
    path = directory / MANIFEST_FILE
    if not path.is_file() or not is_manifest(path):
        return None
    return msgspec.json.decode(path.read_bytes(), type=_Header).model_version


def read_manifest(path: Path) -> Manifest:
    """Read, verify and migrate the manifest at `path`, and check that this release can serve its model."""
    directory = path.parent
    if not path.is_file():
        raise ModelNotFoundError(
            f"{directory} is not a model directory: it has no {path.name}; create one with poiformer train"
        )
    content = path.read_bytes()
    try:
        header = msgspec.json.decode(content, type=_Header)
        check_format_version(header.format_version, directory)
        document = msgspec.json.decode(content)
        if not _matches_version(document):
            raise create_corruption_error(directory, f"{path.name} does not match its model_version")
        manifest = msgspec.convert(migrate_manifest(document), Manifest, str_keys=True)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise create_corruption_error(directory, f"{path.name} cannot be decoded ({error})") from None
    if not all(map(DATA_FILE_PATTERN.fullmatch, manifest.list_data_files())):
        raise create_corruption_error(directory, f"{path.name} lists an invalid file name")
    unsupported_names = manifest.settings.features.list_unsupported()
    if unsupported_names:
        raise NewerFormatError(
            f"the model in {directory} needs features that this release lacks "
            f"({', '.join(unsupported_names[:_MAX_LISTED_FEATURES])}): upgrade poiformer"
        )
    return manifest


def create_corruption_error(directory: Path, cause: str) -> CorruptModelError:
    return CorruptModelError(f"the model in {directory} is corrupt: {cause}; copy or train it again")


def _matches_version(document: Document) -> bool:
    try:
        return _compute_version(document) == str(document["model_version"])
    except KeyError:
        return False


def _compute_version(document: Document) -> str:
    """The names of the data files contain their digests, so the version covers their content too."""
    return xxh3_64(msgspec.json.encode(get_versioned_content(document), order="sorted")).hexdigest()[:8]
