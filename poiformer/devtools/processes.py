"""Helpers for local server processes: loopback ports and termination."""

import signal
import socket
import subprocess
from contextlib import suppress


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def stop_process(process: subprocess.Popen[bytes], timeout_s: float) -> None:
    """Send SIGTERM, and then SIGKILL after `timeout_s` or as soon as the wait is interrupted."""
    try:
        process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout_s)
    finally:
        process.kill()
        process.wait()
