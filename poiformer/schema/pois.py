"""The POI record, with the field aliases of Overture, Foursquare, SafeGraph and NUMOSIM."""

from dataclasses import replace
from typing import Annotated

import msgspec

from poiformer.schema.fields import GEOMETRY_FIELD, LAT_FIELD, LON_FIELD, Field, FieldType, get_declared_fields

MAX_NAME_LENGTH = 500
MAX_CATEGORIES = 64
MAX_RADIUS_M = 20_000.0
MIN_EPOCH_DAY = -(2**31) + 1  # the default opened_day, and the closed_day of a POI that closed on an unknown date
MAX_EPOCH_DAY = 2**31 - 1  # the default closed_day
_CATEGORY_ALIASES = (
    "categories.primary",
    "taxonomy.primary",
    "fsq_category_labels",
    "sub_category",
    "act_types",
    "category",
    "naics_code",
)


class Poi(msgspec.Struct, frozen=True, gc=False):
    poi_id: Annotated[str, Field(FieldType.ID, ("fsq_place_id", "placekey", "id"), required=True)]
    lat: Annotated[float, LAT_FIELD]
    lon: Annotated[float, LON_FIELD]
    categories: Annotated[list[str], Field(FieldType.OTHER, _CATEGORY_ALIASES)]
    name: Annotated[str | None, Field(FieldType.OTHER, ("names.primary", "location_name"))]
    radius_m: Annotated[float, Field(FieldType.NUMBER)]
    confidence: Annotated[float, Field(FieldType.NUMBER)]
    opened_day: Annotated[int, Field(FieldType.OTHER, input_name="opened_on")]  # days since 1970-01-01
    closed_day: Annotated[int, Field(FieldType.OTHER, ("date_closed",), input_name="closed_on")]
    outline: Annotated[bytes | None, replace(GEOMETRY_FIELD, input_name="geometry")]  # WKB; empty if unparseable
    parent_id: Annotated[str | None, Field(FieldType.ID, ("parent_placekey",))]
    opening_hours: Annotated[str | None, Field(FieldType.OTHER, ("open_hours",))]  # in OpenStreetMap syntax
    brand: Annotated[str | None, Field(FieldType.OTHER, ("brand.names.primary", "brands"))]


POI_FIELDS = get_declared_fields(Poi) | {
    "other_categories": Field(FieldType.OTHER, ("categories.alternate", "taxonomy.alternates")),
    "broader_categories": Field(FieldType.OTHER, ("taxonomy.hierarchy", "top_category", "basic_category")),
    "closed": Field(FieldType.BOOLEAN),
    "operating_status": Field(FieldType.OTHER),
    "unresolved_flags": Field(FieldType.OTHER),
}
