"""Compares the detector's current stays with those already emitted, and lists the differences."""

import numpy as np

from poiformer.detection.state import DETECTOR_STATE
from poiformer.schema.detected_stays import format_detected_id, is_same_location
from poiformer.schema.stays import Stay, Withdrawal
from poiformer.state.detected_stays import Succession
from poiformer.state.tracks import DetectedStayTuple, Track

# Indices into a DetectedStayTuple.
FIRST_FIX = 0
ARRIVAL = 1
DEPARTURE = 2
type Change = Stay | Succession | Withdrawal


def collect_changes(
    track: Track,
    user_id: str,
    previous_stays: list[DetectedStayTuple],
    ended_stays: list[DetectedStayTuple],
    latest_stay: DetectedStayTuple,
    is_silent: bool = False,
) -> list[Change]:
    """Return the changes from `previous_stays` and `track.emitted_stay` to `ended_stays` and `latest_stay`.

    `previous_stays` can include a newer version of the emitted stay, whose times and position then take precedence.
    `latest_stay` is the stay in progress, with a first fix of 0 if there is none. It becomes `track.emitted_stay`, and
    is emitted with a departure if `is_silent`, which means that the silence timeout has passed.
    """
    emitted_stay = track.emitted_stay
    old_stays = {stay[FIRST_FIX]: stay for stay in (emitted_stay, *previous_stays) if stay and stay[FIRST_FIX]}
    new_stays = {stay[FIRST_FIX]: stay for stay in (*ended_stays, latest_stay) if stay[FIRST_FIX]}
    changes = _list_id_changes(user_id, old_stays, new_stays)
    already_ended = {stay for stay in previous_stays if not emitted_stay or stay[FIRST_FIX] != emitted_stay[FIRST_FIX]}
    if emitted_stay and track.is_closed:
        already_ended.add(emitted_stay)
    changes += [_build_stay(track, user_id, stay, has_ended=True) for stay in ended_stays if stay not in already_ended]
    if not latest_stay[FIRST_FIX]:
        track.emitted_stay = None
        track.is_closed = False
        return changes
    has_same_id = emitted_stay is not None and emitted_stay[FIRST_FIX] == latest_stay[FIRST_FIX]
    # A closed stay reopens only if it gains a fix. The first fix elsewhere only adds a margin to its departure.
    is_closed = is_silent or (
        has_same_id and track.is_closed and emitted_stay is not None and not _has_continued(track, emitted_stay)
    )
    if not has_same_id or is_closed != track.is_closed or (is_closed and latest_stay != emitted_stay):
        changes.append(_build_stay(track, user_id, latest_stay, is_closed))
        track.emitted_stay = latest_stay
        track.is_closed = is_closed
    return changes


def _list_id_changes(
    user_id: str, old_stays: dict[int, DetectedStayTuple], new_stays: dict[int, DetectedStayTuple]
) -> list[Change]:
    """Return a Succession for each new stay that continues an old one under another id. Both are keyed by first fix.

    An old stay that no longer exists and has no successor gets a Withdrawal.
    """
    changes: list[Change] = []
    for first_fix_ms, old_stay in sorted(old_stays.items()):
        old_id = format_detected_id(first_fix_ms)
        is_removed = first_fix_ms not in new_stays
        successor_ids = [
            format_detected_id(new_stay[FIRST_FIX])
            for new_stay in new_stays.values()
            if (is_removed or new_stay[FIRST_FIX] not in old_stays) and _is_same_stay(old_stay, new_stay)
        ]
        changes += [
            Succession(user_id, new_id, old_id, is_removed and new_id == successor_ids[-1]) for new_id in successor_ids
        ]
        if is_removed and not successor_ids:
            changes.append(Withdrawal(user_id, old_id))
    return changes


def _is_same_stay(old: DetectedStayTuple, new: DetectedStayTuple) -> bool:
    """Return whether both are at the same location, and overlap for at least half of the shorter duration."""
    overlap_ms = min(old[DEPARTURE], new[DEPARTURE]) - max(old[ARRIVAL], new[ARRIVAL])
    min_duration_ms = min(old[DEPARTURE] - old[ARRIVAL], new[DEPARTURE] - new[ARRIVAL])
    return 2 * overlap_ms >= min_duration_ms and is_same_location(old[3:5], new[3:5])


def _build_stay(track: Track, user_id: str, stay: DetectedStayTuple, has_ended: bool) -> Stay:
    first_fix_ms, arrival_ms, departure_ms, lat_e7, lon_e7, accuracy_m = stay
    if first_fix_ms == track.continued_stay[FIRST_FIX]:
        arrival_ms = track.continued_stay[ARRIVAL]
    stay_id = format_detected_id(first_fix_ms)
    end_ms = departure_ms if has_ended else None
    return Stay(user_id, stay_id, lat_e7 / 1e7, lon_e7 / 1e7, arrival_ms, end_ms, float(accuracy_m))


def _has_continued(track: Track, closed_stay: DetectedStayTuple) -> bool:
    """Return whether the detector's current stay has a fix after the departure of `closed_stay`."""
    return bool(np.frombuffer(track.detector_state, DETECTOR_STATE)["stay"]["last_ms"][0] > closed_stay[DEPARTURE])
