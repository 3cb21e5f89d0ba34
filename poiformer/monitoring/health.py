"""Liveness and readiness of a worker.

The watchdog imports this module in a subinterpreter, so it must import only the standard library.
"""

import time

LIVENESS_TIMEOUT_S = 60.0  # after a stall of this length, /healthz fails
STALL_TIMEOUT_S = 300.0  # after a stall of this length, the watchdog terminates the process

# Indexes into Health.timestamps
LAST_PROGRESS = 0
LAST_BROKER_CONTACT = 1
LAST_LOOP_HEARTBEAT = 2  # 0 until the worker has started up


class Health:
    def __init__(self) -> None:
        self.is_ready = False  # True while the assigned partitions are restored and input is being consumed
        # Values of time.monotonic(), in a buffer so that the watchdog's subinterpreter can read them.
        self.timestamps = memoryview(bytearray(24)).cast("d")
        self.record_progress()
        self.record_broker_contact()

    def record_progress(self) -> None:
        self.timestamps[LAST_PROGRESS] = time.monotonic()

    def record_broker_contact(self) -> None:
        self.timestamps[LAST_BROKER_CONTACT] = time.monotonic()

    def record_loop_heartbeat(self) -> None:
        self.timestamps[LAST_LOOP_HEARTBEAT] = time.monotonic()

    @property
    def is_alive(self) -> bool:
        return measure_stall_s(self.timestamps) < LIVENESS_TIMEOUT_S


def measure_stall_s(timestamps: memoryview[float]) -> float:
    """Return the time since the last progress or the last broker contact, whichever is older."""
    return time.monotonic() - min(timestamps[LAST_PROGRESS], timestamps[LAST_BROKER_CONTACT])
