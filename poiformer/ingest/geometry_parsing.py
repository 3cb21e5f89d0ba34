"""Parses WKT, WKB and GeoJSON. Size and depth are checked first, because GEOS's parsers recurse without a limit."""

import re
import struct
from typing import Any

import msgspec
import numpy as np
import shapely

from poiformer.errors import InvalidRecordError
from poiformer.ingest.json_decoding import MAX_NESTING_DEPTH

MAX_GEOMETRY_BYTES = 64 << 20
MAX_GEOMETRY_ELEMENTS = 2_000_000  # vertices, rings and parts together
GEOMETRY_ERRORS = (shapely.errors.ShapelyError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError)
_WKB_POINT = 1
_WKB_LINE = 2
_WKB_POLYGON = 3
_WKB_COLLECTIONS = range(4, 8)
_EWKB_Z = 1 << 31
_EWKB_M = 1 << 30
_EWKB_SRID = 1 << 29
_UINT32_BY_BYTE_ORDER = (struct.Struct(">I"), struct.Struct("<I"))
_NON_PARENTHESES_PATTERN = re.compile(r"[^()]+")


def parse_geometry(value: Any) -> Any:
    """Return a non-empty Shapely geometry for WKT, WKB, GeoJSON or a Shapely geometry. Raises InvalidRecordError."""
    try:
        with np.errstate(all="ignore"):  # Shapely warns of a NaN or an infinite coordinate
            geometry = _parse_value(value)
        if not geometry.is_empty:
            return geometry
    except RecursionError:
        raise _make_nesting_error() from None
    except (*GEOMETRY_ERRORS, OverflowError, struct.error):
        pass
    raise InvalidRecordError("bad_position", "geometry is not WKT, WKB or GeoJSON, or is empty")


def _parse_value(value: Any) -> Any:
    if isinstance(value, dict):
        _check_geojson(value)
        return shapely.geometry.shape(value)
    if not isinstance(value, str | bytes):
        _check_limits(0, shapely.get_num_coordinates(value))
        return value
    if len(value) > MAX_GEOMETRY_BYTES:
        raise InvalidRecordError("too_large", f"geometry has {len(value)} bytes; the limit is {MAX_GEOMETRY_BYTES}")
    if isinstance(value, str) and value.startswith("{"):
        _check_limits(0, value.count("[") + value.count("{"))
        _check_geojson(msgspec.json.decode(value))
        return shapely.from_geojson(value)
    if isinstance(value, str) and "(" in value:
        wkt = value.rpartition(";")[2]  # PostGIS writes a prefix such as `SRID=4326;`
        _check_wkt(wkt)
        return shapely.from_wkt(wkt)
    if isinstance(value, str):
        value = bytes.fromhex(value)
    elif value.startswith(b"0"):  # hexadecimal text in a binary column
        value = bytes.fromhex(value.decode())
    _check_wkb(value)
    return shapely.from_wkb(value)


def _make_nesting_error() -> InvalidRecordError:
    return InvalidRecordError("too_deep", f"geometry is nested deeper than {MAX_NESTING_DEPTH} levels")


def _check_limits(depth: int, element_count: int) -> None:
    if depth > MAX_NESTING_DEPTH:
        raise _make_nesting_error()
    if element_count > MAX_GEOMETRY_ELEMENTS:
        raise InvalidRecordError(
            "too_large", f"geometry has more than {MAX_GEOMETRY_ELEMENTS} vertices, rings and parts"
        )


def _check_geojson(geometry: Any) -> None:
    level = [geometry]
    depth = 0
    element_count = 0
    while level:
        depth += 1
        element_count += len(level)
        _check_limits(depth, element_count)
        containers = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for children in containers for child in children if isinstance(child, dict | list | tuple)]


def _check_wkt(wkt: str) -> None:
    open_count = wkt.count("(")
    _check_limits(0, open_count + wkt.count(","))
    if open_count > MAX_NESTING_DEPTH:
        parentheses = np.frombuffer(_NON_PARENTHESES_PATTERN.sub("", wkt).encode(), np.uint8)[: 2 * open_count]
        _check_limits(np.where(parentheses == ord("("), 1, -1).cumsum().max(), 0)


def _check_wkb(wkb: bytes) -> None:
    """Check the limits by reading only the headers of ISO or extended WKB. Curved types raise ValueError."""
    offset = 0
    element_count = 0
    unread_counts = [1]  # the number of geometries left to read at each level of nesting
    while unread_counts:
        if not unread_counts[-1]:
            unread_counts.pop()
            continue
        unread_counts[-1] -= 1
        read_uint32 = _UINT32_BY_BYTE_ORDER[wkb[offset]].unpack_from
        [type_code] = read_uint32(wkb, offset + 1)
        iso_dimensions, geometry_type = divmod(type_code & 0xFFFF, 1000)
        has_z = bool(type_code & _EWKB_Z) or iso_dimensions in (1, 3)
        has_m = bool(type_code & _EWKB_M) or iso_dimensions in (2, 3)
        vertex_bytes = 8 * (2 + has_z + has_m)
        offset += 9 if type_code & _EWKB_SRID else 5
        if geometry_type == _WKB_POINT:
            offset += vertex_bytes
            continue
        [child_count] = read_uint32(wkb, offset)
        offset += 4
        element_count += child_count
        _check_limits(len(unread_counts), element_count)
        if geometry_type == _WKB_LINE:
            offset += child_count * vertex_bytes
        elif geometry_type == _WKB_POLYGON:
            for _ in range(child_count):
                [vertex_count] = read_uint32(wkb, offset)
                offset += 4 + vertex_count * vertex_bytes
                element_count += vertex_count
        elif geometry_type in _WKB_COLLECTIONS:
            unread_counts.append(child_count)
        else:
            raise ValueError(f"unsupported WKB type {type_code}")
    _check_limits(0, element_count)
