"""Recognises a full disk in the errors of libraries that do not raise OSError for it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from poiformer.errors import PoiformerError

# Polars, safetensors, Arrow and RocksDB quote the C library's message. SQLite has its own.
_ERRNO_BY_MESSAGE = {
    os.strerror(errno.ENOSPC): errno.ENOSPC,
    os.strerror(errno.EDQUOT): errno.EDQUOT,
    "database or disk is full": errno.ENOSPC,
}


@contextmanager
def translate_disk_full_errors(path: Path | None) -> Iterator[None]:
    """Re-raise any error that a full disk causes in the block as an OSError. `path` is its default filename."""
    try:
        yield
    except PoiformerError:
        raise
    except Exception as error:
        for message, code in _ERRNO_BY_MESSAGE.items():
            if message in str(error):
                filename = getattr(error, "filename", None) or (path and str(path))
                raise OSError(code, os.strerror(code), filename) from None
        raise
