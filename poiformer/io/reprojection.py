"""Conversion of geometry columns from a declared coordinate reference system (CRS) to WKB in WGS84."""

import re
from typing import Any

import numpy as np
import polars as pl
import shapely

from poiformer.errors import InvalidInputError, InvalidRecordError
from poiformer.ingest.geometry_parsing import parse_geometry

_WGS84 = "OGC:CRS84"
_UNKNOWN_CRS = "EPSG:0"


def create_transform(crs: Any) -> Any:
    """Return a function from (x, y) in `crs` to (lon, lat) in WGS84, or None if the coordinates are in WGS84.

    `crs` is PROJJSON, WKT, an authority's code, `srid:` with an EPSG code, or None if it is unspecified.
    """
    if isinstance(crs, str):
        crs = re.sub(r"(?i)^srid:", "EPSG:", crs)
    if crs in (None, _UNKNOWN_CRS):
        return None
    import pyproj

    try:
        source_crs = pyproj.CRS.from_user_input(crs)
        if source_crs.equals(_WGS84, ignore_axis_order=True):  # WKB stores longitude first for every CRS
            return None
        return pyproj.Transformer.from_crs(source_crs, _WGS84, always_xy=True).transform
    except pyproj.exceptions.ProjError:
        raise InvalidInputError(f"its coordinate reference system {crs!r:.60} is unknown: save it in WGS84") from None


def reproject_wkb(column: pl.Series, to_wgs84: Any) -> pl.Series:
    """Apply `to_wgs84` to a `column` of WKB. Invalid WKB is unchanged, so that validation rejects its row."""
    geometries = np.array([_parse_or_none(wkb) for wkb in column], object)
    return encode_geometries(geometries, to_wgs84).fill_null(column)


def encode_geometries(geometries: Any, to_wgs84: Any) -> pl.Series:
    """Return an array of Shapely `geometries` as WKB, after applying `to_wgs84` unless it is None."""
    if to_wgs84:
        geometries = shapely.transform(geometries, to_wgs84, interleaved=False)
    return pl.Series(shapely.to_wkb(geometries).tolist(), dtype=pl.Binary)


def _parse_or_none(wkb: bytes | None) -> Any:
    try:
        return parse_geometry(wkb)
    except InvalidRecordError:
        return None
