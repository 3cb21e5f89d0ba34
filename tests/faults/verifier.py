"""Checks a run of the service against the reference model, using only the contents of its topics."""

import base64
import json
from collections import Counter, defaultdict
from itertools import batched
from typing import NamedTuple

import numpy as np
import polars as pl

import poiformer
from poiformer.features.windows import Windows
from poiformer.inference.options import VisitOptions
from poiformer.inference.predictor import Predictor
from poiformer.inference.visit_builder import VisitBuilder
from poiformer.model.persistence import load_model
from poiformer.schema.polars_schemas import VISIT_SCHEMA, format_timestamp_columns
from poiformer.schema.row_layout import encode_rows
from poiformer.schema.stays import Confirmation, Erasure, Stay, Withdrawal
from poiformer.serialization.visit_encoding import build_visits_frame
from tests.ingest.row_parser import parse_event
from tests.state.reference import ReferenceTrajectory, has_confirmation

PROBABILITY_TOLERANCE = 1e-4
JSON_VISIT_SCHEMA = format_timestamp_columns(VISIT_SCHEMA.to_frame()).schema  # of visits as they are in JSON
_STAY_KEY = ["user_id", "stay_id"]
_VISIT_KEY = [*_STAY_KEY, "revision"]
_SCORING_BATCH_SIZE = 4000
_STATE_DEPENDENT_REASONS = ("too_old", "unknown_stay")
_INVALID_RECORD = "invalid"  # stands for every other rejection reason


class _RecordPosition(NamedTuple):
    partition: int
    offset: int


class _InputRecord(NamedTuple):
    event: Stay | Confirmation | Withdrawal | Erasure
    timestamp_ms: int
    position: _RecordPosition


def verify(service, same_as_attribute=True):
    """Assert that the visits and rejections of `service` are exactly those of the reference model, and return counts.

    Every stay must have a stay_id and be finalized, and no user may have sent both pings and stays.
    If `same_as_attribute` is false, only the statuses of visits are compared, and not their POIs or probabilities.
    That is for runs in which the input order or the model varied.
    """
    rejections = _read_rejections(service, service.topics.stays)
    records_by_user, expected_reasons = _read_input(service, rejections)
    lines = b"\n".join(message.value() for message in service.iter_messages(service.topics.visits))
    emitted_visits = pl.read_ndjson(lines, schema=JSON_VISIT_SCHEMA)
    ping_counts = {}
    if service.topics.pings:
        emitted_visits, ping_counts = _verify_pings(service, emitted_visits)
    distinct_visits = emitted_visits.unique(_VISIT_KEY).sort("revision")
    assert set(distinct_visits["user_id"]) <= records_by_user.keys(), "there are visits of users who sent no record"

    predictor = Predictor(load_model(service.model_directory), "cpu")
    visits_by_user = distinct_visits.partition_by("user_id", as_dict=True)
    counts = Counter()
    expected_frames = []
    for user_id, records in records_by_user.items():
        if len({record.position.partition for record in records}) > 1:
            records.sort(key=lambda record: record.timestamp_ms)  # Kafka defines no order across partitions
        expected_outputs, reasons = _run_reference_model(predictor.artifact.catalogue, records)
        expected_reasons |= reasons
        revisions = _match_revisions(expected_outputs, visits_by_user.get((user_id,), distinct_visits.clear()))
        events = [record.event for record in records]
        counts.update(output.status for output in expected_outputs)
        counts["confirmations by id"] += sum(isinstance(event, Confirmation) for event in events)
        counts["stays of history"] += sum(isinstance(event, Stay) and event.history for event in events)
        if same_as_attribute:
            expected_frames += _score_outputs(predictor, user_id, expected_outputs, revisions)
    _assert_rejections_match(rejections, expected_reasons)

    if same_as_attribute:
        scored_visits = emitted_visits.filter(pl.col("status").is_in(["provisional", "final"]))
        assert_visits_match(scored_visits, pl.concat(expected_frames), _VISIT_KEY)
        _assert_matches_batch_attribution(service.model_directory, records_by_user, scored_visits)
    required_counts = {
        "stays": counts["provisional"],
        "rejections": len(rejections),
        "repeats": emitted_visits.height - distinct_visits.height,
    }
    optional_names = ("deleted", "erased", "confirmations by id", "stays of history")
    return required_counts | {name: counts[name] for name in optional_names if counts[name]} | ping_counts


def assert_visits_match(actual, expected, key_columns):
    """Assert that each visit in `actual` matches the visit in `expected` that has the same `key_columns`.

    As docs/guarantees.md specifies, probabilities may differ by the tolerance. The other fields must be equal,
    unless the two most probable outcomes are within the tolerance of a tie.
    """
    assert actual.height, "there are no visits to compare"
    joined = format_timestamp_columns(actual).join(format_timestamp_columns(expected), on=key_columns)
    assert joined.height == actual.height
    for column in ("probability", "no_poi_probability"):
        difference = (pl.col(column) - pl.col(f"{column}_right")).abs()
        mismatch_count = joined.filter(difference > PROBABILITY_TOLERANCE).height
        assert not mismatch_count, f"{mismatch_count} visits differ from the expected ones in {column}"
    first_candidate = pl.col("candidates").list.first().struct["probability"].fill_null(0)
    second_candidate = pl.col("candidates").list.get(1, null_on_oob=True).struct["probability"].fill_null(0)
    second_outcome = (
        pl.when(outcome="poi")
        .then(pl.max_horizontal(second_candidate, "no_poi_probability"))
        .otherwise(first_candidate)
    )
    unambiguous = joined.filter(pl.col("probability") - second_outcome > 2 * PROBABILITY_TOLERANCE)
    for column in VISIT_SCHEMA.keys() - {*_VISIT_KEY, "probability", "no_poi_probability", "candidates"}:
        assert unambiguous[column].equals(unambiguous[f"{column}_right"]), (
            f"visits differ from the expected ones in {column}"
        )


def _read_rejections(service, input_topic):
    """Return the rejections of the records of `input_topic`, by the position of the rejected record."""
    return {
        _RecordPosition(rejection["source"]["partition"], rejection["source"]["offset"]): rejection
        for rejection in service.read_records(service.topics.rejected)
        if rejection["source"]["topic"] == input_topic
    }


def _read_input(service, rejections):
    """Return the valid records of the stays topic by user_id, and the expected rejection reason of the others.

    Also assert that each of `rejections` contains the value of its input record.
    """
    records_by_user = defaultdict(list)
    expected_reasons = {}
    for message in service.iter_messages(service.topics.stays):
        position = _RecordPosition(message.partition(), message.offset())
        if position in rejections:
            assert base64.b64decode(rejections[position]["value"]) == message.value()
        if _is_valid_record(message.value()):
            event = parse_event(json.loads(message.value()), now_ms=2**60)
            _, timestamp_ms = message.timestamp()
            records_by_user[event.user_id].append(_InputRecord(event, timestamp_ms, position))
        else:
            expected_reasons[position] = _INVALID_RECORD
    return records_by_user, expected_reasons


def _is_valid_record(value):
    """Detect the invalid records that the fault tests send, without using the product's validation."""
    try:
        fields = json.loads(value)
        is_confirmation = "lat" not in fields and any(name.startswith("confirmed") for name in fields)
        return bool(is_confirmation or fields.get("erase") or fields.get("delete") or abs(fields["lat"]) <= 90)
    except ValueError, KeyError:
        return False


def _assert_rejections_match(rejections, expected_reasons):
    assert rejections.keys() == expected_reasons.keys(), "the rejected records are not the expected ones"
    for position, expected_reason in expected_reasons.items():
        reason = rejections[position]["reason"]
        assert expected_reason == (reason if reason in _STATE_DEPENDENT_REASONS else _INVALID_RECORD)


def _verify_pings(service, emitted_visits):
    """Assert that the latest visits of the users who sent pings are the stays that `find_stays` detects in them.

    Return the visits of the other users, and the counts of detected stays.
    """
    pings, erased_users = _read_pings(service)
    is_ping_user = pl.col("user_id").is_in([*pings["user_id"].unique(), *erased_users])
    visits = emitted_visits.filter(is_ping_user).unique([*_VISIT_KEY, "status", "arrival", "departure", "poi_id"])
    assert visits.select(_VISIT_KEY).is_unique().all(), "a revision was emitted twice with different content"
    assert set(visits.filter(status="erased")["user_id"]) == erased_users

    # Apply the revisions, deletions and erasures as a consumer of the visits topic would.
    erasure_revision = pl.col("revision").filter(pl.col("status") == "erased").max().over("user_id").fill_null(-1)
    latest_visits = (
        visits.filter(pl.col("revision") > erasure_revision)
        .sort("revision")
        .unique(_STAY_KEY, keep="last")
        .filter(pl.col("status") != "deleted")
    )
    assert set(latest_visits["status"]) == {"final"}, "some stays have no final visit"
    expected_stays = format_timestamp_columns(
        poiformer.find_stays(pings.filter(~pl.col("user_id").is_in(erased_users)))
    )
    columns = [*_STAY_KEY, "arrival", "departure"]
    assert latest_visits.select(columns).sort(_STAY_KEY).equals(expected_stays.select(columns).sort(_STAY_KEY)), (
        "the worker's stays differ from those of find_stays"
    )
    counts = {"found": latest_visits.height, "found and withdrawn": visits.filter(status="deleted").height}
    return emitted_visits.filter(~is_ping_user), counts


def _read_pings(service):
    """Return a frame of the valid pings and the set of erased users. Assert that only invalid records are rejected."""
    rejections = _read_rejections(service, service.topics.pings)
    pings = []
    erased_users = set()
    for message in service.iter_messages(service.topics.pings):
        is_rejected = _RecordPosition(message.partition(), message.offset()) in rejections
        assert is_rejected != _is_valid_record(message.value()), "the rejected pings are not the expected ones"
        if is_rejected:
            continue
        record = json.loads(message.value())
        if record.get("erase"):
            erased_users.add(record["user_id"])
        else:
            pings.append(record)
    return pl.DataFrame(pings, infer_schema_length=None), erased_users


def _run_reference_model(catalogue, records):
    """Return the expected outputs for one user's `records`, and the expected rejection reasons by position."""

    def is_confirmed(stay):
        return stay.confirmed_no_poi or (stay.confirmed_poi_id and catalogue.find_ids([stay.confirmed_poi_id])[0] >= 0)

    reference = ReferenceTrajectory(is_confirmed)
    outputs = []
    reasons = {}
    for record in records:
        outputs += reference.apply(record.event, record.timestamp_ms)
        if outputs and outputs[-1].status == "too_old":
            reasons[record.position] = outputs.pop().status
    reasons |= {
        record.position: "unknown_stay"
        for record in records
        if any(record.event is confirmation for confirmation in reference.deferred_confirmations.values())
    }
    return outputs + reference.finalize(reference.pending_stays), reasons


def _match_revisions(expected_outputs, visits):
    """Return the revision in `visits` of each of `expected_outputs`.

    Assert that each stay has exactly the expected sequence of statuses. `visits` must be sorted by revision.
    """
    actual_statuses = defaultdict(list)
    revisions = defaultdict(list)
    for stay_id, status, revision in visits.select("stay_id", "status", "revision").iter_rows():
        actual_statuses[stay_id].append(status)
        revisions[stay_id].append(revision)
    expected_statuses = defaultdict(list)
    for output in expected_outputs:
        expected_statuses[output.stay_id].append(output.status)
    lost_count = len(expected_statuses.keys() - actual_statuses.keys())
    assert not lost_count, f"{lost_count} stays have no final visit, nor any other"
    for stay_id, statuses in actual_statuses.items():
        assert statuses == expected_statuses[stay_id], (
            f"stay {stay_id} has {statuses} at revisions {revisions[stay_id]}, expected {expected_statuses[stay_id]}"
        )
    return [revisions[output.stay_id].pop(0) for output in expected_outputs]


def _score_outputs(predictor, user_id, outputs, revisions):
    """Yield frames with the visits of `outputs`, each scored in the context that the reference model gives it."""
    scorable = [(output, revision) for output, revision in zip(outputs, revisions, strict=True) if output.context]
    if not scorable:
        return
    builder = VisitBuilder(predictor, VisitOptions())
    # Stays are identified by object, because the versions of a stay share their stay_id.
    stays = list({id(stay): stay for output, _ in scorable for stay in output.context}.values())
    rows = predictor.assign_initial_pois(encode_rows(stays))
    row_indices = {id(stay): index for index, stay in enumerate(stays)}
    for batch in batched(scorable, _SCORING_BATCH_SIZE, strict=False):
        batch_outputs, batch_revisions = zip(*batch, strict=True)
        context_rows = rows[[row_indices[id(stay)] for output in batch_outputs for stay in output.context]]
        offsets = np.cumsum([0, *(len(output.context) for output in batch_outputs)])
        target_indices = offsets[:-1] + [output.target for output in batch_outputs]
        windows = Windows(context_rows, context_rows, offsets[:-1], target_indices, offsets[1:])
        stay_ids = [output.stay_id for output in batch_outputs]
        visits = builder.build(windows, [user_id] * len(batch), stay_ids, np.array(batch_revisions))
        yield build_visits_frame(visits.columns)


def _assert_matches_batch_attribution(model_directory, records_by_user, visits):
    """Assert that `visits` match those of `Model.attribute`, for the users whose input a file could also express."""
    stays = [
        record.event for records in records_by_user.values() if _has_only_ordered_stays(records) for record in records
    ]
    if not stays:
        return
    model = poiformer.load(model_directory, "cpu")
    fields = ("user_id", "stay_id", "lat", "lon", "arrival_ms", "departure_ms", "accuracy_m")
    frame = pl.DataFrame({name.removesuffix("_ms"): [getattr(stay, name) for stay in stays] for name in fields})
    for status in ("provisional", "final"):
        actual = visits.filter(status=status).join(frame, _STAY_KEY, "semi")
        assert_visits_match(actual, model.attribute(frame, status=status), _STAY_KEY)


def _has_only_ordered_stays(records):
    """Return whether all `records` are live, unconfirmed stays, each sent once and in arrival order."""
    events = [record.event for record in records]
    if not all(isinstance(event, Stay) and not (has_confirmation(event) or event.history) for event in events):
        return False
    arrivals_ms = [event.arrival_ms for event in events]
    return len({event.stay_id for event in events}) == len(events) and arrivals_ms == sorted(set(arrivals_ms))
