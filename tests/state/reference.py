"""A reference model of the output for one user's records, applied in order. It favours simplicity over speed."""

from typing import NamedTuple

from msgspec.structs import replace

from poiformer.schema.keys import hash_id
from poiformer.schema.stays import Confirmation, Erasure, Stay, Withdrawal

# These repeat the values in the product, so that an unintended change there fails the tests.
LOOKBACK_STAYS = 256
LOOKAHEAD_STAYS = 4
CAPACITY = 261
MAX_ROW_COUNT = 292
MAX_WITHDRAWALS = 64


class ExpectedOutput(NamedTuple):
    status: str  # of a visit, or "too_old" for a rejection
    stay_id: str | None
    context: tuple[Stay, ...] = ()  # the stays that scoring reads
    target: int = 0  # the index of the scored stay in `context`


def get_sort_key(stay):
    return stay.arrival_ms, hash_id(stay.stay_id)


def has_confirmation(event):
    return event.confirmed_no_poi or event.confirmed_poi_id is not None


def copy_label(stay, source):
    return replace(stay, confirmed_poi_id=source.confirmed_poi_id, confirmed_no_poi=source.confirmed_no_poi)


class ReferenceTrajectory:
    """`is_confirmed(stay)` returns whether `stay` has a confirmation that is valid in the catalogue."""

    def __init__(self, is_confirmed=has_confirmation):
        self.is_confirmed = is_confirmed
        self.erased_until_ms = 0
        self._clear()

    def _clear(self):
        self.stays = []  # each with its current label; `history` is that of its last version
        self.pending_stays = []
        self.eviction_boundary = None  # the sort key of the newest stay that has a visit but is no longer in `stays`
        self.withdrawn_ids = []
        self.deferred_confirmations = {}  # by stay_id, the confirmations that await their stay
        self.live_label_ids = set()  # of the stays whose label did not arrive as history

    def apply(self, event, send_time_ms):
        """Return the output that `event` causes."""
        if isinstance(event, Erasure):
            self.erased_until_ms = max([self.erased_until_ms, send_time_ms, *(stay.arrival_ms for stay in self.stays)])
            self._clear()
            return [ExpectedOutput("erased", None)]
        stored_stay = next((stay for stay in self.stays if stay.stay_id == event.stay_id), None)
        if isinstance(event, Withdrawal):
            return self._withdraw(event.stay_id, stored_stay)
        if isinstance(event, Confirmation):
            if not stored_stay:
                self.deferred_confirmations.pop(event.stay_id, None)
                self.deferred_confirmations[event.stay_id] = event
                return []
            return self._store(copy_label(stored_stay, event), stored_stay, has_live_label=True)

        if not stored_stay and (
            event.arrival_ms <= self.erased_until_ms or (event.history and event.stay_id in self.withdrawn_ids)
        ):
            return []
        stay = stored_stay if stored_stay and event.history and not stored_stay.history else event
        label = stored_stay or self.deferred_confirmations.get(event.stay_id)
        has_live_label = event.stay_id in (self.live_label_ids if stored_stay else self.deferred_confirmations)
        if has_confirmation(event) and not (event.history and has_live_label):
            label = event
            has_live_label = not event.history
        return self._store(copy_label(stay, label or event), stored_stay, has_live_label)

    def finalize(self, stays):
        """Return the final visits of `stays`, which are then no longer pending."""
        self.pending_stays = [stay for stay in self.pending_stays if stay not in stays]
        return [self._build_visit("final", stay) for stay in stays]

    def list_stays_with_visits(self):
        return [stay for stay in self.stays if self._has_visits(stay)]

    def _has_visits(self, stay):
        return not stay.history or stay.stay_id in self.live_label_ids

    def _withdraw(self, stay_id, stored_stay):
        self._remove(stored_stay)
        self.deferred_confirmations.pop(stay_id, None)
        self.withdrawn_ids = [*(other for other in self.withdrawn_ids if other != stay_id), stay_id][-MAX_WITHDRAWALS:]
        had_no_visit = self.erased_until_ms and not stored_stay and not self.eviction_boundary
        return [] if had_no_visit else [ExpectedOutput("deleted", stay_id)]

    def _remove(self, stored_stay):
        if stored_stay:
            self.stays.remove(stored_stay)
            self.pending_stays = [stay for stay in self.pending_stays if stay.stay_id != stored_stay.stay_id]

    def _store(self, stay, stored_stay, has_live_label):
        stay_id = stay.stay_id
        has_visits = not stay.history or has_live_label
        is_too_old = not stored_stay and self._is_too_old(stay)
        if is_too_old and not (has_visits and self.is_confirmed(stay)):
            return [ExpectedOutput("too_old", stay_id)] if has_visits else []
        had_visits = stored_stay and self._has_visits(stored_stay)
        self.deferred_confirmations.pop(stay_id, None)
        self.withdrawn_ids = [other for other in self.withdrawn_ids if other != stay_id]
        self.live_label_ids = self.live_label_ids | {stay_id} if has_live_label else self.live_label_ids - {stay_id}
        if is_too_old:
            self.eviction_boundary = max(get_sort_key(stay), self.eviction_boundary or (0, 0))
            return [ExpectedOutput(status, stay_id, (stay,)) for status in ("provisional", "final")]
        if stored_stay and replace(stored_stay, history=stay.history) == stay and (had_visits or not has_visits):
            self.stays[self.stays.index(stored_stay)] = stay
            self.pending_stays = [stay if other == stored_stay else other for other in self.pending_stays]
            return []

        self._remove(stored_stay)
        self.stays.append(stay)
        if len(self.stays) > 1 and get_sort_key(stay) < get_sort_key(self.stays[-2]):
            self.stays.sort(key=get_sort_key)
        outputs = [self._build_visit("provisional", stay)] if has_visits else []
        if has_visits and self.is_confirmed(stay):
            outputs.append(self._build_visit("final", stay))
        elif has_visits:
            self.pending_stays.append(stay)
        outputs += self.finalize([other for other in self.pending_stays if other not in self.stays[-LOOKAHEAD_STAYS:]])
        if len(self.stays) > MAX_ROW_COUNT:
            self.eviction_boundary = max(get_sort_key(self.stays[-CAPACITY - 1]), self.eviction_boundary or (0, 0))
            self.stays = self.stays[-CAPACITY:]
        return outputs

    def _is_too_old(self, stay):
        precedes_full_buffer = len(self.stays) >= CAPACITY and get_sort_key(stay) < get_sort_key(self.stays[0])
        return precedes_full_buffer or (self.eviction_boundary and get_sort_key(stay) <= self.eviction_boundary)

    def _build_visit(self, status, stay):
        index = self.stays.index(stay)
        start = max(index - LOOKBACK_STAYS, 0)
        context = self.stays[start : index + 1 + (LOOKAHEAD_STAYS if status == "final" else 0)]
        return ExpectedOutput(status, stay.stay_id, tuple(context), index - start)
