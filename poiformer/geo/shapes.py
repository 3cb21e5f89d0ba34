"""Columnar storage for the geometry of POIs and land cover. Each shape is a point, a disc or an outline (a polygon)."""

from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import shapely

from poiformer.geo.coordinates import Vector, get_vector
from poiformer.geo.outlines import make_outlines
from poiformer.utils.arrays import Array, Floats, Ints, Structs
from poiformer.utils.jit import formula, inlined, kernel

RADIUS_COLUMN = 3  # of Shapes.point_cm, after x, y and z
NO_OUTLINE = -1
EDGE_LANES = 8  # the number of edges that the distance kernel reads in one SIMD block
SIZE_CLASS_COUNT = 8  # Each class spans a factor of two in thickness. Points are in class 0.
OUTLINE = np.dtype([("first_edge", "<i8"), ("end_edge", "<i8"), ("area_m2", "<f4"), ("perimeter_m", "<f4")])
_BATCH_SIZE = 50_000


class Extent(NamedTuple):
    """The size of a shape. All fields are 0 for a point."""

    area_m2: Any
    perimeter_m: Any
    size_class: Any  # below SIZE_CLASS_COUNT


class Shapes(NamedTuple):
    point_cm: Ints  # (n, 4) int32: the centre's x, y and z, and the radius of the disc or of the bounding circle
    outline_index: Ints  # (n,) int32 into `outlines`; NO_OUTLINE for a point or a disc
    outlines: Structs  # OUTLINE
    edges_m: Floats  # (4, edges) float32: east and north of the shape's centre, for each edge's start and then its end

    @classmethod
    def from_discs(cls, point_cm: Ints) -> Self:
        """Create shapes without outlines from `point_cm` (n, 4)."""
        outline_index = np.full(len(point_cm), NO_OUTLINE, np.int32)
        return cls(point_cm, outline_index, np.empty(0, OUTLINE), np.empty((4, 0), np.float32))

    @classmethod
    def from_points(cls, xyz_m: Floats, radius_m: Floats | float = 0.0) -> Self:
        """Create a shape at each row of `xyz_m` (n, 3): a disc if its `radius_m` is positive, else a point."""
        columns = [*xyz_m.T, np.broadcast_to(radius_m, len(xyz_m))]
        return cls.from_discs(np.rint(100 * np.column_stack(columns)).astype(np.int32))

    def get_xyz_m(self, indexes: Ints | slice = slice(None)) -> Floats:
        return self.point_cm[indexes, :RADIUS_COLUMN] / 100

    def get_radius_m(self, indexes: Ints | slice = slice(None)) -> Floats:
        """Return the radius of each disc, the bounding radius of each outline, and 0 for each point."""
        return self.point_cm[indexes, RADIUS_COLUMN] / 100

    def compute_area_m2(self) -> Floats:
        area_m2 = np.pi * self.get_radius_m() ** 2
        has_outline = self.outline_index >= 0
        area_m2[has_outline] = self.outlines["area_m2"][self.outline_index[has_outline]]
        return area_m2

    def compute_perimeter_m(self) -> Floats:
        perimeter_m = 2 * np.pi * self.get_radius_m()
        has_outline = self.outline_index >= 0
        perimeter_m[has_outline] = self.outlines["perimeter_m"][self.outline_index[has_outline]]
        return perimeter_m

    def select(self, indexes: Ints) -> Self:
        """Return the shapes at `indexes`. The result shares `outlines` and `edges_m` with this instance."""
        return self._replace(point_cm=self.point_cm[indexes], outline_index=self.outline_index[indexes])

    def with_outlines(self, indexes: Ints, geometries: pl.Series, clip_radius_m: float | None = None) -> Shapes:
        """Return a copy in which the shapes at `indexes` have the outlines `geometries`, given as WKB in degrees.

        Each outline is clipped to `clip_radius_m` around its shape's centre. A shape is unchanged if its geometry is
        unusable or has no area after clipping.
        """
        point_cm = self.point_cm.copy()
        outline_index = self.outline_index.copy()
        outline_parts = [self.outlines]
        edge_parts = [self.edges_m]
        for start in range(0, len(indexes), _BATCH_SIZE):
            batch_indexes = indexes[start : start + _BATCH_SIZE]
            batch_geometries = geometries[start : start + _BATCH_SIZE].to_numpy()
            polygons = make_outlines(batch_geometries, self.get_xyz_m(batch_indexes), clip_radius_m)
            has_area = shapely.area(polygons) > 0
            batch_indexes = batch_indexes[has_area]
            polygons = polygons[has_area]
            if not len(batch_indexes):
                continue
            batch_edges_m, edge_counts = _extract_edges(polygons)
            outlines = np.zeros(len(batch_indexes), OUTLINE)
            outlines["end_edge"] = sum(part.shape[1] for part in edge_parts) + edge_counts.cumsum()
            outlines["first_edge"] = outlines["end_edge"] - edge_counts
            outlines["area_m2"] = shapely.area(polygons)
            outlines["perimeter_m"] = shapely.length(polygons)
            bounding_radius_m = np.maximum.reduceat(np.hypot(*batch_edges_m[:2]), edge_counts.cumsum() - edge_counts)
            point_cm[batch_indexes, RADIUS_COLUMN] = np.ceil(100 * bounding_radius_m)
            outline_index[batch_indexes] = sum(map(len, outline_parts)) + np.arange(len(batch_indexes))
            outline_parts.append(outlines)
            edge_parts.append(batch_edges_m)
        edges_m = np.ascontiguousarray(np.concatenate(edge_parts, axis=1))
        return Shapes(point_cm, outline_index, np.concatenate(outline_parts), edges_m).pad_edges()

    def pad_edges(self) -> Self:
        """Return the shapes with `edges_m` padded to at least EDGE_LANES columns, as the distance kernel requires."""
        padding = EDGE_LANES - self.edges_m.shape[1]
        return self._replace(edges_m=np.pad(self.edges_m, ((0, 0), (0, padding)))) if padding > 0 else self


def _extract_edges(polygons: Array) -> tuple[Floats, Ints]:
    """Return the edges (4, edges) of all rings, including holes, and the edge count of each of `polygons`."""
    members, polygon_index = shapely.get_parts(polygons, return_index=True)
    parts, member_index = shapely.get_parts(members, return_index=True)  # a collection may contain multipolygons
    rings, part_index = shapely.get_rings(parts, return_index=True)
    vertices_m, ring_index = shapely.get_coordinates(rings, return_index=True)
    starts = np.flatnonzero((ring_index[1:] == ring_index[:-1]) & (vertices_m[1:] != vertices_m[:-1]).any(axis=1))
    edges_m = np.concatenate([vertices_m[starts], vertices_m[starts + 1]], axis=1).T.astype(np.float32)
    return edges_m, np.bincount(polygon_index[member_index[part_index[ring_index[starts]]]], minlength=len(polygons))


@inlined
def get_centre_m(shapes: Shapes, shape_index: int) -> Vector:
    x_cm, y_cm, z_cm = get_vector(shapes.point_cm, shape_index)
    return x_cm / 100, y_cm / 100, z_cm / 100


@formula
def get_disc_radius_m(shapes: Shapes, shape_index: Any) -> Any:
    """Return the radius of a disc, and 0 for a point or an outline."""
    return shapes.point_cm[shape_index, RADIUS_COLUMN] * (shapes.outline_index[shape_index] < 0) / 100


@inlined
def compute_equivalent_radius_m(shapes: Shapes, shape_index: int) -> float:
    """Return the radius of a disc with the shape's area."""
    if shapes.outline_index[shape_index] < 0:
        return float(shapes.point_cm[shape_index, RADIUS_COLUMN] / 100)
    return float(np.sqrt(shapes.outlines[shapes.outline_index[shape_index]]["area_m2"] / np.pi))


def compute_extents(shapes: Shapes, shape_indexes: Ints) -> Extent:
    """Return the Extent of each of `shape_indexes`, as three arrays."""
    extents = Extent(np.empty(len(shape_indexes)), np.empty(len(shape_indexes)), np.empty(len(shape_indexes), np.int64))
    _fill_extents(shapes, shape_indexes, extents)
    return extents


@kernel
def _fill_extents(shapes: Shapes, shape_indexes: Ints, extents: Extent) -> None:
    for i, shape_index in enumerate(shape_indexes):
        extents.area_m2[i], extents.perimeter_m[i], extents.size_class[i] = compute_extent(shapes, shape_index)


@inlined
def compute_extent(shapes: Shapes, shape_index: int) -> Extent:
    radius_m = shapes.point_cm[shape_index, RADIUS_COLUMN] / 100
    if radius_m == 0:
        return Extent(0.0, 0.0, 0)
    area_m2 = np.pi * radius_m**2
    perimeter_m = 2 * np.pi * radius_m
    if shapes.outline_index[shape_index] >= 0:
        outline = shapes.outlines[shapes.outline_index[shape_index]]
        area_m2 = outline["area_m2"]
        perimeter_m = outline["perimeter_m"]
    size_class = 0
    thickness_m = 2 * area_m2 / perimeter_m  # a disc's radius, or a strip's width
    for exponent in range(SIZE_CLASS_COUNT - 1):
        size_class += thickness_m >= (2 << exponent) - 1
    return Extent(area_m2, perimeter_m, size_class)


def compute_typical_thickness_m(size_class: int) -> float:
    """Return the thickness at the middle of `size_class` on a log scale, or 0 for class 0."""
    return float(np.sqrt(2) * 2**size_class - 1) if size_class else 0.0
