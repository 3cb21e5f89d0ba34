"""Applies the rules of version_resolution.py to a frame of stays, confirmations, withdrawals and erasures."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import polars as pl

from poiformer.ingest.version_order import RecordOrigin
from poiformer.ingest.version_resolution import StayBody, StayLabel, StayState, compute_erasure_time, merge_record
from poiformer.schema.detected_stays import DETECTED_ID_PATTERN
from poiformer.schema.keys import hash_id
from poiformer.schema.stays import Erasure, Withdrawal

STAY_KEY_COLUMNS = ["user_id", "stay_id"]
LABEL_COLUMNS = ["confirmed_poi_id", "confirmed_no_poi"]
IS_CONFIRMED = pl.col("confirmed_poi_id").is_not_null() | pl.col("confirmed_no_poi").fill_null(False)
_IS_STAY = pl.col("lat").is_not_null()
_IS_ERASURE = pl.col("stay_id").is_null()


class ResolvedVersions(NamedTuple):
    stays: pl.DataFrame  # the winning version of each stay, with the winning label
    removals: list[Withdrawal | Erasure]  # to be written to the output as notices
    confirmations: pl.DataFrame  # confirmations whose stay is not in the frame
    replaced: pl.DataFrame  # the other versions of stays, including those that were withdrawn or erased


class _Record(NamedTuple):
    """One row that needs resolution. The last four fields are those of its RecordOrigin."""

    row_index: int
    user_id: str
    stay_id: str | None
    arrival_ms: int | None
    departure_ms: int | None
    is_stay: bool
    is_confirmed: bool
    history: bool
    partition: int
    record_timestamp_ms: int
    min_append_time_ms: int | None
    ingestion_time_ms: int


class _Winners(NamedTuple):
    stays: list[tuple[int, int, bool]]  # the row index of the body, the row index of the label, and `history`
    removals: list[Withdrawal | Erasure]
    confirmation_rows: list[int]


def resolve_versions(
    frame: pl.DataFrame, order_columns: list[str], origin_expressions: dict[str, pl.Expr]
) -> ResolvedVersions:
    """Select the winning version of each stay in `frame`, which has the columns of a Stay and all rows of its users.

    `order_columns` sort the rows into the order in which they were sent. `origin_expressions` computes each field of
    RecordOrigin that is not a column of `frame`.
    """
    frame = frame.with_columns(pl.col("history").fill_null(False))
    if frame["lat"].null_count() == 0 and frame.select(STAY_KEY_COLUMNS).n_unique() == frame.height:
        return ResolvedVersions(frame, [], frame.clear(), frame.clear())
    # Most rows are the only version of their stay, and bypass the loop in Python.
    needs_resolution = (pl.len().over(STAY_KEY_COLUMNS) > 1) | ~_IS_STAY | _IS_ERASURE.any().over("user_id")
    unresolved = frame.filter(needs_resolution).sort("user_id", *order_columns, maintain_order=True)
    annotated = unresolved.with_row_index("row_index").with_columns(
        is_stay=_IS_STAY, is_confirmed=IS_CONFIRMED, **origin_expressions
    )
    winners = _Winners([], [], [])
    records = map(_Record._make, annotated.select(_Record._fields).iter_rows())
    for _, user_records in groupby(records, attrgetter("user_id")):
        _resolve_user(user_records, winners)

    winning_rows = pl.DataFrame(
        winners.stays, {"body": pl.UInt32, "label": pl.UInt32, "history": pl.Boolean}, orient="row"
    )
    labels = unresolved[winning_rows["label"], LABEL_COLUMNS]
    stays = unresolved[winning_rows["body"]].with_columns(*labels, winning_rows["history"])
    replaced = unresolved.filter(
        _IS_STAY, ~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(winning_rows["body"].implode())
    )
    confirmations = unresolved[pl.Series(winners.confirmation_rows, dtype=pl.UInt32)]
    return ResolvedVersions(
        pl.concat([frame.filter(~needs_resolution), stays]), winners.removals, confirmations, replaced
    )


def resolve_detected_ids(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace each outdated id of a detected stay with the id of the stay that contains the time encoded in it.

    Stays that are not history keep their ids. The worker does the same in state/detected_stays.py.
    """
    is_current = _IS_STAY & ~pl.col("history").fill_null(False)
    if frame.select(is_current.all()).item():
        return frame
    first_fix_ms = pl.col("stay_id").str.extract(DETECTED_ID_PATTERN).cast(pl.Int64)
    detected = frame.with_row_index("row_index").with_columns(first_fix_ms=first_fix_ms).drop_nulls("first_fix_ms")
    current = detected.filter(is_current).select("user_id", "arrival_ms", "departure_ms", current_id="stay_id")
    outdated = detected.join(current, left_on=STAY_KEY_COLUMNS, right_on=["user_id", "current_id"], how="anti")
    matches = (
        outdated.select("row_index", "user_id", "first_fix_ms")
        .sort("first_fix_ms")
        .join_asof(
            current.sort("arrival_ms"),
            left_on="first_fix_ms",
            right_on="arrival_ms",
            by="user_id",
            check_sortedness=False,
        )
        .filter(pl.col("first_fix_ms") < pl.col("departure_ms"))
    )
    # A withdrawal is also kept under its outdated id, since a visit may have been written with that id.
    withdrawals = frame[matches["row_index"]].filter(~_IS_STAY, ~IS_CONFIRMED)
    stay_ids = frame["stay_id"].clone().scatter(matches["row_index"], matches["current_id"])
    return pl.concat([frame.with_columns(stay_ids), withdrawals])


def sort_stays(stays: pl.DataFrame) -> pl.DataFrame:
    """Add the `key` column, and sort `stays` by user and then in the order in which a worker stores them."""
    keys = pl.Series(list(map(hash_id, stays["stay_id"].to_list())), dtype=pl.Int64)
    return stays.with_columns(key=keys).sort("user_id", "arrival_ms", "key")


def _resolve_user(records: Iterable[_Record], winners: _Winners) -> None:
    """Append the outcome of one user's `records`, which are in the order of sending, to `winners`."""
    states: dict[str, StayState[_Record]] = {}
    erased_ms = 0
    erasures = []
    for record in records:
        origin = RecordOrigin(
            record.partition, record.record_timestamp_ms, record.min_append_time_ms, record.ingestion_time_ms
        )
        if record.stay_id is None:
            erased_ms, states = _apply_erasure(states, origin, erased_ms)
            erasures.append(record)
            continue
        state = states.get(record.stay_id, StayState())
        if record.is_stay and not state.exists and (record.arrival_ms or 0) <= erased_ms:
            continue
        origin = origin.as_history() if record.history else origin
        version = origin.get_version()
        label = StayLabel(version, record.row_index) if record.is_confirmed else None
        body = StayBody(version, record if record.is_stay else None, record.departure_ms or 0)
        record_state = StayState(body if record.is_stay or label is None else None, label)
        states[record.stay_id] = merge_record(state, record_state, origin)[0]

    has_later_history = False
    withdrawals = []
    for stay_id, state in states.items():
        if state.body and (stay := state.body.value):
            label_row = state.label.value if state.label else stay.row_index
            winners.stays.append((stay.row_index, label_row, state.is_history))
            has_later_history |= state.is_history
            continue
        if state.body:
            withdrawals.append(Withdrawal(record.user_id, stay_id))
        if state.label and not state.label.version.is_history:
            winners.confirmation_rows.append(state.label.value)
    # The notice of an erasure in history was written earlier. Repeating it would void the visits of later history.
    if any(not (erasure.history and has_later_history) for erasure in erasures):
        winners.removals.append(Erasure(record.user_id))  # also voids withdrawn visits, and reveals no stay_id
    else:
        winners.removals.extend(withdrawals)


def _apply_erasure(
    states: dict[str, StayState[_Record]], origin: RecordOrigin, erased_ms: int
) -> tuple[int, dict[str, StayState[_Record]]]:
    """Return the time up to which the user is erased, and the states of the stays that began after it."""
    arrivals = {
        stay_id: (state.body.version, state.body.value.arrival_ms or 0)
        for stay_id, state in states.items()
        if state.body and state.body.value
    }
    erased_ms = compute_erasure_time(origin, erased_ms, arrivals.values())
    return erased_ms, {stay_id: states[stay_id] for stay_id, (_, time_ms) in arrivals.items() if time_ms > erased_ms}
