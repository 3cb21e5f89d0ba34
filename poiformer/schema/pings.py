"""The ping record: one position of a phone at one time.

The journal stores the struct as an array, so a new field must be added at the end. Its name and docstring are part of
the published schemas in docs/schemas/.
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
from poiformer.schema.stays import MAX_ACCURACY_M
from poiformer.utils.time_units import HOUR_MS

# A fix with a larger accuracy radius comes from a cell tower, and cannot distinguish neighbouring POIs.
MAX_USABLE_ACCURACY_M = 200.0
MAX_FIX_GAP_MS = 10 * HOUR_MS  # between consecutive fixes of one stay; covers a working day or a night
_USER_ID_ALIASES = ("uid", "traj_id", "agent_id", "device_id")
_TIME_ALIASES = ("tracked_at", "timestamp", "tst", "datetime", "t")
_ACCURACY_ALIASES = (
    *("accuracy", "horizontal_accuracy", "acc", "ha", "accuracy_meters", "accuracy_metres", "accuracy_in_meters"),
    *("horizontal_accuracy_m", "horizontal_accuracy_meters", "gps_accuracy", "location_accuracy", "h_accuracy", "hacc"),
)


class Ping(msgspec.Struct, array_like=True, tag=3, frozen=True, gc=False):
    """One fix of a phone."""

    user_id: Annotated[str, Field(FieldType.ID, _USER_ID_ALIASES, required=True)]
    lat: Annotated[float, LAT_FIELD]
    lon: Annotated[float, LON_FIELD]
    time_ms: Annotated[int, Field(FieldType.TIMESTAMP, _TIME_ALIASES, required=True, input_name="time")]
    accuracy_m: Annotated[float | None, Field(FieldType.NUMBER, _ACCURACY_ALIASES, bounds=(-1, MAX_ACCURACY_M))] = None


PING_FIELDS = {
    **get_declared_fields(Ping),
    "geometry": GEOMETRY_FIELD,
    "date": Field(FieldType.OTHER),  # of a `time` that is only a time of day
    **dict.fromkeys(("erase", "__deleted"), CONTROL_FLAG),  # the second is Debezium's
    # OwnTracks' message type, device ids and time of sending, and the keys that mark an application event in Overland.
    **dict.fromkeys(
        ("_type", "topic", "tid", "created_at", "action", "battery_state"), Field(FieldType.OTHER, is_control=True)
    ),
}
