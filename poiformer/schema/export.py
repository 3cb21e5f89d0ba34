"""JSON and Avro schemas of the Kafka records. `python -m poiformer.schema.export docs/schemas` writes them."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, inspect

from poiformer.schema.fields import MAX_ID_LENGTH, Field, FieldType, get_declared_fields
from poiformer.schema.pings import Ping
from poiformer.schema.stays import REMOVAL_FLAGS, STAY_FIELDS, Confirmation, Erasure, Event, Stay
from poiformer.schema.visits import Visit

_JSON_SCHEMA_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_INPUT_TYPES: dict[FieldType, Any] = {
    FieldType.ID: Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int,
    FieldType.TIMESTAMP: Annotated[
        Annotated[datetime, Meta(tz=True)] | float, Meta(description="RFC 3339, or an epoch")
    ],
    FieldType.BOOLEAN: bool,
}
_AVRO_SCALAR_TYPES: dict[type, Any] = {
    inspect.StrType: "string",
    inspect.LiteralType: "string",  # not an Avro enum, so that a new status or role breaks no consumer
    inspect.IntType: "long",
    inspect.FloatType: "double",
    inspect.BoolType: "boolean",
    inspect.DateType: {"type": "int", "logicalType": "date"},
    inspect.DateTimeType: {"type": "long", "logicalType": "timestamp-millis"},
}
_LABEL_FIELD_NAMES = Confirmation.__struct_fields__[2:]


def build_json_schemas() -> dict[str, dict[str, Any]]:
    """Return the JSON Schemas of the stays, pings and visits topics."""
    return {
        "stay": _build_input_schema(*get_args(Event)),
        "ping": _build_input_schema(Ping, Erasure),
        "visit": _JSON_SCHEMA_DIALECT | msgspec.json.schema(Visit),
    }


def build_avro_schema() -> dict[str, Any]:
    """Return the Avro schema of a visit."""
    schema: dict[str, Any] = _to_avro_type(inspect.type_info(Visit))
    return schema


def build_published_schemas() -> dict[str, dict[str, Any]]:
    """Return the contents of docs/schemas/, keyed by file name."""
    json_schemas = {f"{name}.schema.json": schema for name, schema in build_json_schemas().items()}
    return json_schemas | {"visit.avsc": build_avro_schema()}


def _build_input_schema(*record_types: Any) -> dict[str, Any]:
    """Return the JSON Schema of a topic whose records can have any of `record_types`."""
    references, definitions = msgspec.json.schema_components(list(map(_define_input_struct, record_types)))
    if "Confirmation" in definitions:
        # Without these constraints, a stay that lacks its position would validate as a confirmation.
        label_alternatives = [{"required": [name]} for name in _LABEL_FIELD_NAMES]
        definitions["Confirmation"] |= {"anyOf": label_alternatives, "not": {"required": ["arrival"]}}
    return _JSON_SCHEMA_DIALECT | {"anyOf": list(references), "$defs": definitions}


def _define_input_struct(record_type: Any) -> type:
    """Return a struct with the field names and types that a producer sends for `record_type`."""
    fields: list[Any]
    if record_type in (Stay, Ping):
        fields = [
            (name, _get_input_type(field)) if field.required else (name, _get_input_type(field) | None, None)
            for name, field in get_declared_fields(record_type).items()
        ]
    elif record_type is Confirmation:
        fields = [(name, _get_input_type(STAY_FIELDS[name])) for name in ("user_id", "stay_id")]
        fields += [(name, _get_input_type(STAY_FIELDS[name]) | None, None) for name in _LABEL_FIELD_NAMES]
    else:
        fields = [(name, _get_input_type(STAY_FIELDS[name])) for name in record_type.__struct_fields__]
        fields.append((REMOVAL_FLAGS[record_type], Literal[True]))
    return msgspec.defstruct(record_type.__name__, fields, kw_only=True, namespace={"__doc__": record_type.__doc__})


def _get_input_type(field: Field) -> Any:
    if field.bounds:
        return Annotated[float, Meta(ge=field.bounds[0], le=field.bounds[1])]
    return _INPUT_TYPES[field.field_type]


def _to_avro_type(type_info: inspect.Type) -> Any:
    if isinstance(type_info, inspect.UnionType):  # always `X | None`
        return ["null", _to_avro_type(type_info.types[0])]
    if isinstance(type_info, inspect.ListType):
        return {"type": "array", "items": _to_avro_type(type_info.item_type)}
    if isinstance(type_info, inspect.StructType):
        fields = [{"name": field.name, "type": _to_avro_type(field.type)} for field in type_info.fields]
        fields = [field | {"default": None} if isinstance(field["type"], list) else field for field in fields]
        return {"type": "record", "name": type_info.cls.__name__, "namespace": "poiformer", "fields": fields}
    return _AVRO_SCALAR_TYPES[type(type_info)]


if __name__ == "__main__":
    for file_name, schema in build_published_schemas().items():
        Path(sys.argv[1], file_name).write_bytes(msgspec.json.format(msgspec.json.encode(schema)) + b"\n")
