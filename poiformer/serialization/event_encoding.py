"""Encodes input records as the JSON that a producer would send, which the parsers in ingest/ read back."""

import msgspec

from poiformer.ingest.timestamps import to_datetime
from poiformer.schema.fields import FieldType
from poiformer.schema.pings import Ping
from poiformer.schema.stays import REMOVAL_FLAGS, STAY_FIELDS, Confirmation, Event, Stay


def encode_ping_json(ping: Ping) -> bytes:
    fields = {"user_id": ping.user_id, "lat": ping.lat, "lon": ping.lon, "time": to_datetime(ping.time_ms)}
    return msgspec.json.encode(fields | ({"accuracy_m": ping.accuracy_m} if ping.accuracy_m else {}))


def encode_event_json(event: Event) -> bytes:
    """Encode `event`, omitting the optional fields that are not set."""
    if isinstance(event, Confirmation):
        return msgspec.json.encode({name: value for name, value in msgspec.structs.asdict(event).items() if value})
    if not isinstance(event, Stay):
        return msgspec.json.encode(msgspec.structs.asdict(event) | {REMOVAL_FLAGS[type(event)]: True})
    return msgspec.json.encode(
        {
            name: to_datetime(value) if field.field_type is FieldType.TIMESTAMP else value
            for (name, field), value in zip(STAY_FIELDS.items(), msgspec.structs.astuple(event), strict=True)
            if value is not None and value is not False
        }
    )
