"""Runs records through the worker's decoding and validation, without a broker."""

from types import SimpleNamespace

import msgspec

from poiformer.errors import InvalidRecordError
from poiformer.ingest.event_validation import ValidationContext
from poiformer.ingest.field_mapping import FieldMap
from poiformer.ingest.timestamps import TimeFormat
from poiformer.schema.stays import EVENT_FIELDS
from poiformer.serialization.serde import Serde
from poiformer.utils.time_units import get_current_time_ms


def read_outcomes(records, fields=EVENT_FIELDS, columns=None, timezone=None, date_order=None, user_id=None):
    """Return the event, the error or None for each of `records`, which are objects or encoded values."""
    values = (record if isinstance(record, bytes | None) else msgspec.json.encode(record) for record in records)
    context = ValidationContext(get_current_time_ms(), TimeFormat(timezone, date_order), user_id)
    kafka_records = [SimpleNamespace(value=value) for value in values]
    return Serde().read_events(kafka_records, FieldMap(fields, columns or {}), context)


def read_event(record, **options):
    """Return the event of `record`, or raise its error."""
    [outcome] = read_outcomes([record], **options)
    if isinstance(outcome, InvalidRecordError):
        raise outcome
    return outcome
