"""Atomic file replacement, and a check against overwriting files that poiformer did not write."""

import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from poiformer.errors import UnsafeOutputError
from poiformer.utils.disk_errors import translate_disk_full_errors

_TEMPORARY_SUFFIX = ".poiformer-draft"


def check_replaceable(path: Path, is_previous_output: Callable[[Path], bool], description: str) -> None:
    """Raise UnsafeOutputError unless `path` is absent, an empty file, or a file that `is_previous_output` accepts.

    `description` names the kind of output in the error message, such as "a file of visits".
    """
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_previous_output(path))):
        raise UnsafeOutputError(
            f"{path} exists and is not {description} that poiformer wrote: move it, or choose another name"
        )


def read_file_prefix(path: Path) -> bytes:
    """Return the first 4,096 bytes of `path`."""
    with path.open("rb") as file:
        return file.read(4096)


@contextmanager
def open_replacement(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that atomically replaces `path` if the block ends without an error. Do not close it.

    The file has no name while it is written, so the kernel deletes it if this process is killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale_path in path.parent.glob(f".{glob.escape(path.name)}.*{_TEMPORARY_SUFFIX}"):
        stale_path.unlink(missing_ok=True)
    with translate_disk_full_errors(path), _open_unnamed_file(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        _publish_file(file, path)


def _open_unnamed_file(path: Path) -> IO[bytes]:
    """Open a file with O_TMPFILE. TemporaryFile is only the fallback, because its O_EXCL forbids a later link."""
    try:
        return os.fdopen(os.open(path.parent, os.O_TMPFILE | os.O_RDWR, _get_mode(path)), "w+b")
    except AttributeError, OSError:  # macOS, Windows, NFS
        return tempfile.TemporaryFile(dir=path.parent)


def _publish_file(file: IO[bytes], path: Path) -> None:
    """Link `file` under a temporary name and rename it, since no system call links over an existing `path`."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{_TEMPORARY_SUFFIX}")
    try:
        try:
            os.link(f"/proc/self/fd/{file.fileno()}", temporary_path, follow_symlinks=True)
        except OSError, NotImplementedError:
            _copy_file(file, temporary_path, _get_mode(path))
        if path.exists():
            temporary_path.chmod(_get_mode(path))  # regardless of the umask
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _get_mode(path: Path) -> int:
    """Return the permissions of `path`, so that a private output remains private, or the default for a new file."""
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o666


def _copy_file(file: IO[bytes], path: Path, mode: int) -> None:
    file.seek(0)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as destination:
        shutil.copyfileobj(file, destination)
        destination.flush()
        os.fsync(destination.fileno())
