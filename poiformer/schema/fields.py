"""Field metadata. Each attribute of an input record type is declared as `Annotated[type, Field(...)]`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

MAX_ID_LENGTH = 256


class FieldType(Enum):
    """The logical type of a field, which determines how its values are parsed."""

    ID = auto()
    NUMBER = auto()
    TIMESTAMP = auto()
    BOOLEAN = auto()
    OTHER = auto()
    PASSTHROUGH = auto()  # a --keep column, which is copied to the output


@dataclass(frozen=True)
class Field:
    field_type: FieldType
    aliases: tuple[str, ...] = ()  # names that other tools use, in order of preference; "a.b" is key b of object a
    required: bool = False
    bounds: tuple[float, float] | None = None  # the inclusive range of a number
    input_name: str | None = None  # the name in the input, if it differs from the attribute's name
    is_control: bool = False  # it can hide or remove records, so its name must match exactly


type FieldsByName = Mapping[str, Field]

CONTROL_FLAG = Field(FieldType.BOOLEAN, is_control=True)
LAT_FIELD = Field(FieldType.NUMBER, ("latitude",), required=True, bounds=(-90, 90))
LON_FIELD = Field(FieldType.NUMBER, ("lng", "longitude", "long"), required=True, bounds=(-180, 180))
GEOMETRY_FIELD = Field(FieldType.OTHER, ("geom", "wkt", "polygon_wkt"))  # an alternative to lat and lon


def get_declared_fields(record_type: type) -> dict[str, Field]:
    """Return the Field of each attribute of `record_type`, keyed by input name and in declaration order."""
    fields_by_attribute = {name: hint.__metadata__[0] for name, hint in record_type.__annotations__.items()}
    return {field.input_name or name: field for name, field in fields_by_attribute.items()}


def records_to_columns(records: Sequence[object], record_type: type) -> dict[str, list[Any]]:
    """Transpose `records` into one list for each attribute of `record_type`. A missing attribute gives None."""
    return {name: [getattr(record, name, None) for record in records] for name in record_type.__annotations__}
