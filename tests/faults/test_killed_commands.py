"""SIGKILL leaves no temporary file with personal data."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import poiformer
from poiformer.simulation.pings import simulate_pings
from tests.kafka_harness import wait_until

# Runs the command line, and suspends itself at its first fsync, when the output is written but not yet published.
SUSPEND_AT_FSYNC_SCRIPT = """
import os, signal
from poiformer.cli.main import main
os.fsync = lambda fd: (print(flush=True), os.kill(os.getpid(), signal.SIGSTOP))
main()
"""
# Writes a file in a scratch directory, and blocks.
SCRATCH_DIRECTORY_SCRIPT = """
import sys
from poiformer.utils.temporary_directory import create_temporary_directory
with create_temporary_directory() as directory:
    (directory / "visits").write_text("personal")
    print(flush=True)
    sys.stdin.read()
"""


def kill_after_first_line(script, arguments, temporary_directory):
    """Run `script` until it prints a line, and then kill its process group, as `timeout -s KILL` does."""
    with subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {"TMPDIR": str(temporary_directory), "PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdout.readline() == b"\n"
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def pings_file(city, tmp_path):
    path = tmp_path / "pings.csv"
    path.write_text(simulate_pings(city.test.head(20), 300).write_csv() + "an invalid row\n")
    return path


@pytest.mark.parametrize("file_name", ["stays.parquet", "stays.csv"])
def test_killed_command_leaves_only_previous_output(file_name, pings_file, tmp_path):
    output = tmp_path / "out" / file_name
    output.parent.mkdir()
    output.touch()
    kill_after_first_line(SUSPEND_AT_FSYNC_SCRIPT, ["stays", "--pings", pings_file, "--out", output], output.parent)
    wait_until(lambda: list(output.parent.iterdir()) == [output], lambda: list(output.parent.iterdir()), 10)
    assert output.read_bytes() == b""


def test_killed_process_leaves_no_scratch_directory(tmp_path):
    kill_after_first_line(SCRATCH_DIRECTORY_SCRIPT, [], tmp_path)
    wait_until(lambda: not any(tmp_path.iterdir()), "the scratch directory to be removed", 10)


@pytest.mark.parametrize("has_tmpfile", [True, False], ids=["Linux", "without O_TMPFILE"])
def test_output_keeps_its_permissions_and_stale_draft_is_removed(has_tmpfile, pings_file, tmp_path, monkeypatch):
    if not has_tmpfile:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        monkeypatch.setattr("tempfile._O_TMPFILE_WORKS", False)
    output = tmp_path / "out" / "stays.csv"
    output.parent.mkdir()
    output.touch(mode=0o640)
    (output.parent / ".stays.csv.123.poiformer-draft").write_text("personal")
    poiformer.find_stays(pings_file, output, on_rejected=lambda rejected: None)
    assert list(output.parent.iterdir()) == [output]
    assert output.stat().st_mode & 0o777 == 0o640
    assert output.read_text().startswith("user_id,")
