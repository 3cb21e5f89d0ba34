"""A small file system for disk-full tests: a tmpfs in a private mount namespace, which needs no privileges."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


class SmallDisk:
    def __init__(self, mount_point, namespace_pid):
        self.mount_point = mount_point  # the path for commands that run with `command_prefix`
        self.contents = Path(f"/proc/{namespace_pid}/root{mount_point}")  # the same directory for the test
        self.command_prefix = ["nsenter", f"--target={namespace_pid}", "--user", "--mount", "--preserve-credentials"]

    def fill(self, free_bytes=0):
        """Write a file that leaves `free_bytes` of space."""
        with (self.contents / "filler").open("wb", buffering=0) as filler:
            with suppress(OSError):
                while True:
                    filler.write(bytes(1 << 16))
            filler.truncate(filler.tell() - free_bytes)

    def free_space(self):
        (self.contents / "filler").unlink()

    def read_files(self):
        """Return the contents of each file by relative path, except for the filler and lock files."""
        paths = (path for path in self.contents.rglob("*") if path.is_file() and path.name != "filler")
        paths = (path for path in paths if path.suffix != ".lock")
        return {path.relative_to(self.contents): path.read_bytes() for path in paths}


@contextmanager
def mount_small_disk(mount_point):
    """Yield a SmallDisk of 32 MB. A `cat` process keeps the namespace alive until the block ends."""
    mount_point.mkdir()
    script = 'mount -t tmpfs -o size=32m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount_point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process:
        if not namespace_process.stdout.readline():
            pytest.skip("this kernel forbids user namespaces")
        yield SmallDisk(mount_point, namespace_process.pid)
