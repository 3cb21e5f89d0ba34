"""Land cover: the buildings and streets of a map.

They are never candidates. They are evidence for where a stay that is at no catalogued POI can be.
"""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Self

import numpy as np
import polars as pl
import shapely

from poiformer.geo.containment import find_smallest_containing
from poiformer.geo.coordinates import to_xyz_m
from poiformer.geo.reduction import needs_reduction, reduce_shape
from poiformer.geo.shapes import Shapes
from poiformer.geo.spatial_index import SORT_RESOLUTION, CellIndex, compute_cells
from poiformer.utils.arrays import Array, Floats, Ints

LAND_COVER_RADIUS_M = 40.0  # land cover farther from a stay is weak evidence
_MAX_SEGMENT_DEGREES = 0.0008  # under 90 m
_MAX_STREET_DEGREES = 10.0  # a way of over 1,000 km has a misplaced node, and would give millions of segments
_MAX_STREET_VERTICES = 2000  # OpenStreetMap's limit for a way
_BATCH_SIZE = 50_000  # bounds memory, since a Shapely geometry is several times the size of its WKB


class CoverType(IntEnum):
    HOUSE = 0  # a building that may be residential
    BUILDING = auto()  # any other building in use
    STREET = auto()
    VENUE = auto()  # a building that is itself a POI


@dataclass(frozen=True)
class LandCover:
    shapes: Shapes
    cover_type: Ints  # (shapes,) int8 CoverType
    index: CellIndex

    @classmethod
    def from_features(cls, features: pl.DataFrame) -> tuple[Self, pl.Series]:
        """Return the land cover, and the WKB of each of its shapes.

        `features` has the columns `cover` (CoverType) and `geometry` (WKB in degrees).
        """
        rows = pl.concat(map(_prepare_features, features.iter_slices(_BATCH_SIZE))).sort("cell", maintain_order=True)
        shapes = Shapes.from_points(to_xyz_m(rows["lat"].to_numpy(), rows["lon"].to_numpy()))
        shapes = shapes.with_outlines(np.arange(rows.height), rows["geometry"])
        cover_type = rows["cover"].to_numpy(writable=True)
        return cls(shapes, cover_type, CellIndex.build(shapes, LAND_COVER_RADIUS_M)), rows["geometry"]

    def find_buildings(self, xyz_m: Floats) -> Ints:
        """Return the shape index of the smallest building that contains each row of `xyz_m`, or NO_SHAPE."""
        buildings = np.flatnonzero((self.cover_type != CoverType.STREET) & (self.shapes.outline_index >= 0))
        return find_smallest_containing(self.shapes, buildings, xyz_m, np.zeros(len(xyz_m)))


def _prepare_features(features: pl.DataFrame) -> pl.DataFrame:
    """Split the streets of `features` into segments, and add `lat`, `lon` and `cell` of each bounding box's centre."""
    is_street = pl.col("cover") == CoverType.STREET
    buildings = features.filter(~is_street)
    segments = _split_streets(shapely.from_wkb(features.filter(is_street)["geometry"].to_numpy()))
    segment_rows = pl.DataFrame({"geometry": shapely.to_wkb(segments).tolist()}, {"geometry": pl.Binary})
    rows = pl.concat([buildings, segment_rows.with_columns(cover=pl.lit(CoverType.STREET, pl.Int8))], how="diagonal")
    geometries = np.concat([shapely.from_wkb(buildings["geometry"].to_numpy()), segments])
    west, south, east, north = shapely.bounds(geometries).T
    lat = (south + north) / 2
    lon = np.where(east - west < 180, (west + east) / 2, 180)
    return rows.with_columns(lat=lat, lon=lon, cell=compute_cells(lat, lon, SORT_RESOLUTION))


def _split_streets(streets: Array) -> Array:
    """Split `streets` into straight segments up to _MAX_SEGMENT_DEGREES, so that a search measures only nearby ones."""
    streets = streets[shapely.length(streets) <= _MAX_STREET_DEGREES]
    for index in np.flatnonzero(needs_reduction(streets, _MAX_STREET_VERTICES)):
        streets[index] = reduce_shape(streets[index], _MAX_STREET_VERTICES).geoms[0]
    simplified = shapely.simplify(streets, _MAX_SEGMENT_DEGREES / 50)
    densified = shapely.segmentize(simplified, _MAX_SEGMENT_DEGREES)
    lon_lat, street_index = shapely.get_coordinates(densified, return_index=True)
    starts = np.flatnonzero(street_index[1:] == street_index[:-1])
    segments: Array = shapely.linestrings(np.stack([lon_lat[starts], lon_lat[starts + 1]], axis=1))
    return segments
