"""Last-write-wins resolution of the versions of a stay, shared by the worker, file input and `refresh --broker`.

A stay has two independent parts, and in each the record that was sent last wins:

- the body: its position and times, or else its withdrawal;
- the label: the POI at which it was confirmed. A version without a label leaves the label unchanged.
"""

from collections.abc import Iterable

import msgspec

from poiformer.ingest.version_order import RecordOrigin, RecordVersion, SendOrder

_WITHDRAWN_PROGRESS = 2**62  # greater than every departure_ms


class StayBody[Value](msgspec.Struct, frozen=True, gc=False):
    version: RecordVersion
    value: Value | None  # None for a withdrawal
    departure_ms: int = 0  # 0 if unknown

    @property
    def is_withdrawal(self) -> bool:
        return self.value is None

    @property
    def progress(self) -> int:
        """Orders the phases of a stay: open, then ended (by departure time), then withdrawn."""
        return _WITHDRAWN_PROGRESS if self.is_withdrawal else self.departure_ms


class StayLabel(msgspec.Struct, array_like=True, frozen=True, gc=False):
    version: RecordVersion
    value: int  # identifies the confirmed POI to the caller


class StayState[Value](msgspec.Struct, frozen=True, gc=False):
    """The parts of a stay that have won so far, or the parts that one record carries."""

    body: StayBody[Value] | None = None
    label: StayLabel | None = None

    @property
    def exists(self) -> bool:
        return self.body is not None and not self.body.is_withdrawal

    @property
    def is_history(self) -> bool:
        """True if the stay gets no visit. A confirmation that is not history itself gives it one."""
        return all(part.version.is_history for part in (self.body, self.label) if part)

    @property
    def overrides_detector(self) -> bool:
        """True if a producer has withdrawn this stay, or has sent its final times for a purpose other than a label."""
        body = self.body
        if body is None or body.version.is_detected or (body.version.is_history and not body.is_withdrawal):
            return False
        was_sent_with_label = self.label is not None and self.label.version == body.version
        return body.progress > 0 and not was_sent_with_label


def merge_record[Value](
    state: StayState[Value], record: StayState[Value], origin: RecordOrigin
) -> tuple[StayState[Value], SendOrder]:
    """Apply `record`, which was read from `origin`, to `state`.

    Return the new state, and SendOrder.LATER if any part of the record has won; otherwise the order by which it lost.
    """
    body = state.body
    label = state.label
    order = SendOrder.EARLIER
    if record.body:
        order = _compare_bodies(state, record.body, record.label, origin)
        if order is SendOrder.LATER:
            body = record.body
            if body.is_withdrawal and label and not origin.precedes(label.version):
                label = None
    if record.label:
        label_order = origin.compare(label.version) if label else SendOrder.LATER
        if body and body.is_withdrawal and origin.compare(body.version) is not SendOrder.LATER:
            label_order = SendOrder.EARLIER
        if label_order is SendOrder.LATER:
            label = record.label
        if label_order is SendOrder.LATER or not record.body:
            order = label_order
    return StayState(body, label), order


def compute_erasure_time(origin: RecordOrigin, previous_ms: int, arrivals: Iterable[tuple[RecordVersion, int]]) -> int:
    """Return the time up to which a user is erased. Stays and pings that began by then are removed and not readmitted.

    `origin` is that of the erasure, and `previous_ms` the time of the user's previous erasure or 0. `arrivals` has the
    version and the start time of each stay read so far. The result covers all that were sent before the erasure, even
    if they are dated after it.
    """
    erased_arrivals_ms = (arrival_ms for version, arrival_ms in arrivals if not origin.precedes(version))
    return max(previous_ms, origin.send_time_ms, *erased_arrivals_ms)


def _compare_bodies[Value](
    state: StayState[Value], body: StayBody[Value], label: StayLabel | None, origin: RecordOrigin
) -> SendOrder:
    """Order `body`, which was read from `origin` together with `label`, against the body in `state`."""
    stored = state.body
    if stored is None:
        return SendOrder.LATER
    if body.version.is_detected:
        return SendOrder.EARLIER if state.overrides_detector else SendOrder.LATER
    if stored.version.is_detected and not body.version.is_history:
        # A labelled copy of a detected stay is only a confirmation: the detector's times may be more recent.
        return SendOrder.EARLIER if label else SendOrder.LATER
    if body.is_withdrawal and body.version.is_history:
        return SendOrder.LATER  # only files have these, and their rows are read in the order of sending
    return origin.compare(stored.version, body.progress - stored.progress)
