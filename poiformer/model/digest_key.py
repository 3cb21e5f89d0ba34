"""The secret key of a model's digests. It is stored outside the model directory, which workers can read."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path

import numpy as np

from poiformer.errors import DigestKeyError
from poiformer.utils.arrays import Ints

log = logging.getLogger(__name__)
MIN_KEY_CHARACTERS = 32


@dataclass(frozen=True)
class DigestKey:
    secret: bytes = field(repr=False)

    @property
    def key_id(self) -> str:
        """A public identifier of the key, which the manifest stores."""
        return blake2b(key=self.secret, digest_size=8, person=b"key id").hexdigest()

    def compute_digests(self, messages: Iterable[bytes], domain: bytes) -> Ints:
        """Return the keyed 64-bit BLAKE2b digest of each message. Digests of different `domain`s are unrelated."""
        initial_state = blake2b(key=self.secret, digest_size=8, person=domain)
        digests = bytearray()
        for message in messages:
            state = initial_state.copy()
            state.update(message)
            digests += state.digest()
        return np.frombuffer(digests, "<i8")


def resolve_key_file(key_file: str | os.PathLike[str] | None, *model_directories: Path) -> Path:
    """Return `key_file`, else POIFORMER_KEY_FILE, else the default path. It must be outside `model_directories`."""
    config_directory = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    default_path = Path(config_directory, "poiformer", "digest.key")
    unexpanded_path = key_file or os.environ.get("POIFORMER_KEY_FILE") or default_path
    try:
        path = Path(unexpanded_path).expanduser()
    except RuntimeError:
        raise DigestKeyError(
            f"cannot resolve {unexpanded_path}: the user has no home directory; pass --key-file"
        ) from None
    for directory in model_directories:
        if path.resolve().is_relative_to(directory.resolve()):
            raise DigestKeyError(
                f"the key file {path} is inside the model directory {directory}, which workers read: "
                "pass a --key-file outside it"
            )
    return path


def load_key(path: Path, expected_id: str | None = None) -> DigestKey:
    """Read the key at `path`. It must have `expected_id`; if that is None, a missing key file is created."""
    if expected_id is None and not path.exists():
        _create_key_file(path)
    remedy = "pass --key-file with the key that the model was trained with, or train again"
    if not path.exists():
        raise DigestKeyError(f"cannot tell which stays the model has counted: there is no key file {path}; {remedy}")
    content = path.read_bytes().strip()
    if len(content) < MIN_KEY_CHARACTERS:
        raise DigestKeyError(
            f"the key file {path} has {len(content)} characters, and needs at least {MIN_KEY_CHARACTERS} random ones"
        )
    key = DigestKey(blake2b(content, digest_size=32).digest())
    if expected_id not in (None, key.key_id):
        raise DigestKeyError(
            f"cannot tell which stays the model has counted: it needs key {expected_id}, "
            f"and {path} holds key {key.key_id}; {remedy}"
        )
    return key


def _create_key_file(path: Path) -> None:
    """Write a random key with mode 0600. If several processes race, the first link wins and all read that key."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
            print(secrets.token_hex(32), file=file, flush=True)
            os.fsync(file.fileno())
            path.hardlink_to(file.name)
            log.info("Created the key file %s. Keep it for refresh, and do not give it to workers.", path)
    except OSError as error:
        raise DigestKeyError(f"cannot create the key file {path}: {error.strerror}; pass another --key-file") from None
