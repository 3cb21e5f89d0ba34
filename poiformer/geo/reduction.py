"""Reduction of a geometry to a bounded vertex count, in O(n log n) time.

GEOS's validation, repair, buffer and simplification take quadratic time or worse on some input, so they are given
only reduced geometries.
"""

from typing import Any

import numpy as np
import shapely

from poiformer.utils.arrays import Array, Floats, Ints

MAX_VERTICES = 1024
_VERTICES_PER_PATH = 8  # at most `max_vertices / 8` rings or lines are kept
_MIN_RING_VERTICES = 4


def needs_reduction(shapes: Any, max_vertices: int = MAX_VERTICES) -> Any:
    """Return whether a geometry is a collection or exceeds `max_vertices`. `shapes` may be one geometry or an array."""
    is_collection = shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
    return is_collection | (shapely.get_num_coordinates(shapes) > max_vertices)


def reduce_shape(shape: Any, max_vertices: int = MAX_VERTICES) -> Any:
    """Return polygons or lines with at most `max_vertices` vertices, which may be invalid. Points are not reduced.

    Of a collection, only the parts of the highest dimension are kept.
    """
    if not needs_reduction(shape, max_vertices):
        return shape
    parts = _flatten_parts(shape)
    dimensions = shapely.get_dimensions(parts)
    match dimensions.max(initial=0):
        case 2:
            return _reduce_polygons(parts[dimensions == 2], max_vertices)
        case 1:
            return _reduce_lines(parts[dimensions == 1], max_vertices)
    return shapely.multipoints(shapely.get_coordinates(shape))


def _flatten_parts(shape: Any) -> Array:
    """Return the non-empty points, lines and polygons at any depth."""
    parts: Array = shapely.get_parts(shape)
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts = shapely.get_parts(parts)
    return np.compress(~shapely.is_empty(parts), parts)


def _reduce_polygons(polygons: Array, max_vertices: int) -> Any:
    rings, polygon_index = shapely.get_rings(polygons, return_index=True)
    shell_index = np.searchsorted(polygon_index, polygon_index)
    area = shapely.area(shapely.polygons(rings))
    # A hole never ranks before its shell, even if it is invalid and larger.
    ring_subset = _find_largest(np.minimum(area, area[shell_index]), max_vertices)
    ring_subset = ring_subset[~shapely.is_empty(rings[ring_subset])]
    vertices, ring_index = _remove_vertices(rings[ring_subset], max_vertices)
    _, polygon_index = np.unique(polygon_index[ring_subset], return_inverse=True)
    rings = shapely.linearrings(vertices, indices=ring_index)
    return shapely.multipolygons(shapely.polygons(rings, indices=polygon_index))


def _reduce_lines(lines: Array, max_vertices: int) -> Any:
    if len(lines) > max_vertices // _VERTICES_PER_PATH:  # a trail is often stored as many segments
        lines = _join_consecutive_lines(lines)
    vertices, line_index = _remove_vertices(lines[_find_largest(shapely.length(lines), max_vertices)], max_vertices)
    return shapely.multilinestrings(shapely.linestrings(vertices, indices=line_index))


def _join_consecutive_lines(lines: Array) -> Array:
    vertices, line_index = shapely.get_coordinates(lines, return_index=True)
    is_gap = (np.diff(line_index) > 0) & np.diff(vertices, axis=0).any(axis=1)
    joined: Array = shapely.linestrings(vertices, indices=np.append(0, is_gap.cumsum()))
    return joined


def _find_largest(sizes: Floats, max_vertices: int) -> Ints:
    """Return the indexes of the rings or lines to keep, in ascending order."""
    return np.sort(np.argsort(-sizes, kind="stable")[: max_vertices // _VERTICES_PER_PATH])


def _remove_vertices(paths: Array, max_vertices: int) -> tuple[Floats, Ints]:
    """Apply Visvalingam-Whyatt simplification in vectorized rounds. Return the vertices and the path index of each.

    A round considers every second vertex, and removes the third of those that span the smallest triangles with
    their neighbours. Each path keeps its end points, and enough vertices to be a ring.
    """
    vertices, path_index = shapely.get_coordinates(paths, return_index=True)
    while (excess_count := len(vertices) - max_vertices) > 0:
        index = np.arange(1 + len(vertices) % 2, len(vertices) - _MIN_RING_VERTICES + 2, 2)
        # The first vertex of a path and its last two are retained, as is every second vertex of the rest.
        index = index[path_index[index - 1] == path_index[index + 2]]
        index = index[np.bincount(path_index)[path_index[index]] > _MIN_RING_VERTICES]
        to_previous = vertices[index - 1] - vertices[index]
        to_next = vertices[index + 1] - vertices[index]
        area = np.abs(to_previous[:, 0] * to_next[:, 1] - to_previous[:, 1] * to_next[:, 0])
        area += np.maximum((to_previous * to_next).sum(axis=1), 0)  # keeps the point where a line turns back
        removed = index[np.argsort(area, kind="stable")[: min(len(index) // 3 + 1, excess_count)]]
        vertices = np.delete(vertices, removed, axis=0)
        path_index = np.delete(path_index, removed)
    return vertices, path_index
