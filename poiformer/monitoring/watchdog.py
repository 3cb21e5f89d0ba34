"""Terminates a worker that has stalled, or that does not stop after a signal.

The watchdog runs in a subinterpreter, which has its own GIL. So it also works while the event loop is blocked and
while native code holds the main GIL. This module must therefore import only the standard library and `health`.
"""

import math
import os
import select
import signal
import sys
import time
from concurrent import interpreters
from contextlib import suppress
from threading import Thread

from poiformer.monitoring import health

STOP_TIMEOUT_S = 9.0
_POLL_INTERVAL_S = 0.25
_STOP_SIGNALS = frozenset((signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
_STDERR_FD = 2


def start_watchdog(timestamps: memoryview[float]) -> None:
    """Start the watchdog on `timestamps`, which is `Health.timestamps`. Call it from a coroutine on the main thread.

    Python's C-level handler writes each signal's number to the wakeup descriptor, without the GIL. The watchdog
    replaces the running loop's descriptor with a pipe, and forwards to the loop what it reads from that pipe.
    """
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    arguments = (timestamps, read_fd, signal.set_wakeup_fd(write_fd), health.STALL_TIMEOUT_S)
    interpreter = interpreters.create()
    interpreter.prepare_main(arguments=arguments, module_paths=tuple(map(str, sys.path)))
    interpreter.exec(f"import sys; sys.path[:] = module_paths; from {__name__} import run_watchdog")
    Thread(target=interpreter.exec, args=("run_watchdog(*arguments)",), name="watchdog", daemon=True).start()


def run_watchdog(timestamps: memoryview[float], signal_fd: int, loop_wakeup_fd: int, stall_timeout_s: float) -> None:
    stop_deadline = math.inf
    while True:
        if _wait_for_event(signal_fd, select.POLLIN):
            signal_numbers = os.read(signal_fd, 64)
            if not _STOP_SIGNALS.isdisjoint(signal_numbers):
                stop_deadline = min(stop_deadline, time.monotonic() + STOP_TIMEOUT_S)
            with suppress(OSError):  # the event loop is already closed
                os.write(loop_wakeup_fd, signal_numbers)
        if time.monotonic() > stop_deadline:
            _exit_process(f"the worker did not stop within {STOP_TIMEOUT_S:.0f} s of the signal; no data is lost")
        if timestamps[health.LAST_LOOP_HEARTBEAT] and health.measure_stall_s(timestamps) > stall_timeout_s:
            blocked_s = time.monotonic() - timestamps[health.LAST_LOOP_HEARTBEAT]
            is_blocked = blocked_s > stall_timeout_s / 2
            cause = f"the event loop has been blocked for {blocked_s:.0f} s" if is_blocked else "is Kafka reachable?"
            _exit_process(f"no progress for {stall_timeout_s:.0f} s: {cause}")


def _wait_for_event(fd: int, event: int) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(1000 * _POLL_INTERVAL_S))


def _exit_process(message: str) -> None:
    try:
        if _wait_for_event(
            _STDERR_FD, select.POLLOUT
        ):  # a write to a full pipe would block, and may have caused the stall
            os.write(_STDERR_FD, f"error: {message}\n".encode())
    finally:
        os._exit(1)
