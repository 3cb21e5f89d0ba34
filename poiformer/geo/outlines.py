"""Conversion of any geometry to a valid polygon of at most MAX_EDGES edges, in bounded time."""

from typing import Any

import numpy as np
import shapely

from poiformer.geo.coordinates import compute_offsets_m, to_xyz_m
from poiformer.geo.reduction import needs_reduction, reduce_shape
from poiformer.geo.repair import count_intersections, repair_polygons
from poiformer.schema.pois import MAX_RADIUS_M
from poiformer.utils.arrays import Array, Floats

MAX_EDGES = 256  # an outline with more edges is simplified, which bounds the cost of a distance query
_TOLERANCE_M = 0.5
_LINE_HALF_WIDTH_M = 5.0
_MAX_BUFFERED_VERTICES = 16  # GEOS's buffer takes seconds for a zigzag of a few hundred vertices
_MAX_LINE_INTERSECTIONS = 2048  # an out-and-back trail has a few hundred
_DEFAULT_CLIP_WINDOW = shapely.Point(0, 0).buffer(MAX_RADIUS_M)


def make_outlines(geometries: Array, origins_m: Floats, clip_radius_m: float | None) -> Array:
    """Return valid polygons in metres east and north of `origins_m` (n, 3), clipped to `clip_radius_m` around those.

    `geometries` holds WKB in degrees. A line is buffered into a strip. The result for an unusable geometry is None or
    has no area. `clip_radius_m` defaults to MAX_RADIUS_M.
    """
    shapes = _project_shapes(shapely.from_wkb(geometries, on_invalid="ignore"), origins_m)
    vertex_counts = shapely.get_num_coordinates(shapes)
    is_line = shapely.get_dimensions(shapes) == 1
    is_short = is_line & ~needs_reduction(shapes, _MAX_BUFFERED_VERTICES)
    shapes[is_short] = _buffer_lines(shapes[is_short])
    for index in np.flatnonzero(is_line & ~is_short):
        shapes[index] = _buffer_long_line(shapes[index])
    for index in np.flatnonzero(needs_reduction(shapes)):
        shapes[index] = reduce_shape(shapes[index])
    shapes[shapely.get_dimensions(shapes) < 2] = None
    _repair_outlines(shapes, vertex_counts)

    is_clipped = (np.abs(shapely.bounds(shapes)) > (clip_radius_m or MAX_RADIUS_M) / np.sqrt(2)).any(axis=1)
    window = _DEFAULT_CLIP_WINDOW if clip_radius_m is None else shapely.Point(0, 0).buffer(clip_radius_m, quad_segs=3)
    shapes[is_clipped] = shapely.intersection(shapes[is_clipped], window)

    unsimplified = shapes.copy()
    tolerance_m = _TOLERANCE_M
    is_pending = shapely.area(shapes) > 0
    while is_pending.any():
        shapes[is_pending] = shapely.simplify(unsimplified[is_pending], tolerance_m, preserve_topology=False)
        is_pending &= (shapely.get_num_coordinates(shapes) > MAX_EDGES) & (shapely.area(shapes) > 0)
        tolerance_m *= 1.5
    _repair_outlines(shapes, vertex_counts)
    return shapes


def _project_shapes(shapes: Array, origins_m: Floats) -> Array:
    """Project `shapes` from degrees to metres east and north of `origins_m`.

    A shape becomes None if a coordinate is out of range for degrees, or lies in the hemisphere opposite its origin.
    """
    shapes = shapely.force_2d(shapes)
    lon_lat, shape_index = shapely.get_coordinates(shapes, return_index=True)
    is_degrees = (np.abs(lon_lat) <= (360, 90)).all(axis=1)
    lon, lat = np.where(is_degrees[:, None], lon_lat, 0).T
    xyz_m = to_xyz_m(lat, lon)
    shapes = shapely.set_coordinates(shapes, compute_offsets_m(origins_m[shape_index], xyz_m))
    shapes[shape_index[~is_degrees | ((xyz_m * origins_m[shape_index]).sum(axis=1) < 0)]] = None
    return shapes


def _buffer_lines(lines: Array) -> Any:
    return shapely.buffer(lines, _LINE_HALF_WIDTH_M, cap_style="flat", join_style="bevel")


def _buffer_long_line(line: Any) -> Any:
    """Buffer each two consecutive segments and return the union, or the convex hull if `line` crosses itself often."""
    lines = shapely.get_parts(shapely.simplify(reduce_shape(line, MAX_EDGES), _TOLERANCE_M, preserve_topology=False))
    if count_intersections(lines) > _MAX_LINE_INTERSECTIONS:
        return shapely.convex_hull(line).buffer(_LINE_HALF_WIDTH_M)
    vertices, line_index = shapely.get_coordinates(lines, return_index=True)
    [start_index] = np.nonzero(np.diff(line_index) == 0)
    last_index = np.searchsorted(line_index, line_index[start_index], side="right") - 1
    piece_index = np.minimum(start_index[:, None] + np.arange(3), last_index[:, None])
    return shapely.union_all(_buffer_lines(shapely.linestrings(vertices[piece_index])))


def _repair_outlines(shapes: Array, vertex_counts: Array) -> None:
    """Repair invalid `shapes` in place. One with too many self-intersections is replaced by its convex hull."""
    for index in np.flatnonzero(~shapely.is_valid(shapes) & ~shapely.is_missing(shapes)):
        repaired = repair_polygons(reduce_shape(shapes[index]), vertex_counts[index])
        shapes[index] = shapely.convex_hull(shapes[index]) if repaired is None else repaired
