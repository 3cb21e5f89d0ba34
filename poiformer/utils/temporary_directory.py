"""Temporary directories that are removed even if this process is killed."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from poiformer.utils.disk_errors import translate_disk_full_errors

# The read returns at end of file, which occurs when the parent process exits.
_CLEANUP_PROGRAM = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory in TMPDIR. If this process is killed, a child in its own session removes it."""
    with (
        translate_disk_full_errors(Path(tempfile.gettempdir())),
        tempfile.TemporaryDirectory(prefix="poiformer-") as directory,
    ):
        command = [sys.executable, "-I", "-S", "-c", _CLEANUP_PROGRAM, directory]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as cleanup_process:
            try:
                yield Path(directory)
            finally:
                cleanup_process.kill()
