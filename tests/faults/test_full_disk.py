"""A full disk results in one error line, and leaves existing files unchanged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from poiformer.simulation.pings import simulate_pings
from tests.faults.verifier import verify
from tests.kafka_harness import to_records, wait_until
from tests.small_disk import mount_small_disk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mount namespaces")
POIFORMER_COMMAND = [sys.executable, "-m", "poiformer"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture
def disk(tmp_path):
    with mount_small_disk(tmp_path / "disk") as disk:
        yield disk


def assert_one_error_line(stderr, path=""):
    assert "Traceback" not in stderr
    assert stderr.count("error: ") == 1, stderr
    assert stderr.splitlines()[-1].startswith(f"error: {path}"), stderr
    assert stderr.endswith("No space left on device\n"), stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "attribute --model {disk}/model --stays {stays} --out {disk}/visits.parquet",
        "stays --pings {pings} --out {disk}/stays.csv.gz",
        "review --model {disk}/model --stays {stays} --sample 3 --out {disk}/review.html",
        "refresh --model {disk}/model --stays {stays} --out {disk}/model",
        "simulate --users 5 --days 1 --poi-count 10 --out {disk}",
    ],
    ids=lambda arguments: arguments.split()[0],
)
def test_command_reports_full_disk_and_changes_no_file(arguments, disk, city, model_directory, tmp_path):
    stays = city.test.head(300)
    stays.write_parquet(tmp_path / "stays.parquet")
    simulate_pings(stays, 300).write_parquet(tmp_path / "pings.parquet")
    shutil.copytree(model_directory, disk.contents / "model")
    (disk.contents / "visits.parquet").touch()
    expected_files = disk.read_files()
    disk.fill(free_bytes=4096)
    paths = {"disk": disk.mount_point, "stays": tmp_path / "stays.parquet", "pings": tmp_path / "pings.parquet"}
    command = [*disk.command_prefix, *POIFORMER_COMMAND, *(argument.format(**paths) for argument in arguments.split())]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 1
    assert_one_error_line(result.stderr)
    assert disk.read_files() == expected_files


def test_failed_write_to_standard_output_is_reported():
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run([*POIFORMER_COMMAND, "topics"], stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert_one_error_line(result.stderr)


@pytest.mark.parametrize("is_full_at_startup", [True, False], ids=["at startup", "while running"])
def test_worker_reports_full_disk_and_loses_nothing(is_full_at_startup, disk, service, city, tmp_path):
    log_path = tmp_path / "worker.log"
    arguments = service.build_worker_arguments(
        "--data-dir", disk.mount_point, "--metrics-port", 0, "--session-timeout", "2s"
    )

    def run_worker(on_ready):
        """Return the exit status after SIGTERM, which is sent once the worker is ready and `on_ready` returns."""
        command = [*disk.command_prefix, *POIFORMER_COMMAND, "worker", *map(str, arguments)]
        with log_path.open("w") as stderr, subprocess.Popen(command, env=ENVIRONMENT, stderr=stderr) as process:
            try:
                wait_until(
                    lambda: "Ready" in log_path.read_text() or process.poll() is not None, log_path.read_text, 180
                )
                on_ready()
                process.terminate()
                return process.wait(60)
            finally:
                process.kill()

    def fill_disk_after_commit():
        if not is_full_at_startup:
            service.wait_until_committed()
            disk.fill()

    service.send_records(to_records(city.unlabelled.head(500)))
    if is_full_at_startup:
        disk.fill(free_bytes=4096)
    assert run_worker(fill_disk_after_commit) == 1
    assert_one_error_line(log_path.read_text(), disk.mount_point)
    disk.free_space()
    assert run_worker(service.wait_until_committed) == 0, log_path.read_text()
    service.drain_and_finalize()
    verify(service)
