"""The events of the stays input: stays, confirmations, withdrawals and erasures.

The journal stores these structs as arrays, so a new field must be added at the end. The class names and docstrings
are part of the published schemas in docs/schemas/.
"""

from typing import Annotated

import msgspec

from poiformer.schema.fields import (
    CONTROL_FLAG,
    GEOMETRY_FIELD,
    LAT_FIELD,
    LON_FIELD,
    Field,
    FieldType,
    get_declared_fields,
)

MAX_ACCURACY_M = 1e7
_USER_ID_ALIASES = ("uid", "traj_id", "agent_id")
_ARRIVAL_ALIASES = ("started_at", "start_timestamp", "start_datetime", "start_time", "arrival_time", "datetime")
_DEPARTURE_ALIASES = ("finished_at", "end_timestamp", "end_datetime", "end_time", "departure_time", "leaving_datetime")


class Stay(msgspec.Struct, array_like=True, tag=0, frozen=True, gc=False):
    """A position and a time span."""

    user_id: Annotated[str, Field(FieldType.ID, _USER_ID_ALIASES, required=True)]
    stay_id: Annotated[str, Field(FieldType.ID)]
    lat: Annotated[float, LAT_FIELD]
    lon: Annotated[float, LON_FIELD]
    arrival_ms: Annotated[int, Field(FieldType.TIMESTAMP, _ARRIVAL_ALIASES, required=True, input_name="arrival")]
    departure_ms: Annotated[int | None, Field(FieldType.TIMESTAMP, _DEPARTURE_ALIASES, input_name="departure")] = None
    accuracy_m: Annotated[float | None, Field(FieldType.NUMBER, bounds=(-1, MAX_ACCURACY_M))] = None
    confirmed_poi_id: Annotated[str | None, Field(FieldType.ID)] = None
    confirmed_no_poi: Annotated[bool, Field(FieldType.BOOLEAN)] = False
    # Journal format 3 ends here.
    # A history stay is only context for the user's other stays, and produces no visit.
    history: Annotated[bool, CONTROL_FLAG] = False


class Withdrawal(msgspec.Struct, array_like=True, tag=1, frozen=True, gc=False):
    """Takes a stay back."""

    user_id: str
    stay_id: str


class Erasure(msgspec.Struct, array_like=True, tag=2, frozen=True, gc=False):
    """Erases a user."""

    user_id: str


class Confirmation(msgspec.Struct, array_like=True, tag=4, frozen=True, gc=False):
    """Says where an earlier stay was, without sending it again."""

    user_id: str
    stay_id: str
    confirmed_poi_id: str | None = None
    confirmed_no_poi: bool = False


Event = Stay | Confirmation | Withdrawal | Erasure
REMOVAL_FLAGS: dict[type, str] = {Withdrawal: "delete", Erasure: "erase"}  # the boolean field that marks each type
STAY_FIELDS = get_declared_fields(Stay)
EVENT_FIELDS = {
    **STAY_FIELDS,
    "geometry": GEOMETRY_FIELD,
    # Alternatives to departure. A number in `duration` is rejected, because it has no unit.
    "duration_min": Field(FieldType.NUMBER, ("duration_minutes",)),
    "duration_s": Field(FieldType.NUMBER, ("duration_sec", "duration_seconds")),
    "duration": Field(FieldType.NUMBER),
    # The dates of an arrival or a departure that is only a time of day.
    "arrival_date": Field(FieldType.OTHER, ("start_date",)),
    "departure_date": Field(FieldType.OTHER, ("end_date",)),
    "date": Field(FieldType.OTHER),
    "erase": CONTROL_FLAG,
    "delete": Field(FieldType.BOOLEAN, ("__deleted",), is_control=True),  # the alias is Debezium's
}
