"""Repair of invalid polygons, with a limit on self-intersections that bounds its cost."""

from typing import Any

import numpy as np
import shapely

from poiformer.geo.reduction import MAX_VERTICES
from poiformer.utils.arrays import Array

_BASE_INTERSECTIONS = 16  # allowed in a polygon of any size
_MAX_OVERLAPS_PER_EDGE = 32  # overlapping bounding boxes; a real outline has one or two per edge


def repair_polygons(shape: Any, source_vertex_count: int) -> Any | None:
    """Return valid polygons, possibly empty, for the reduced `shape`; None if it has too many self-intersections.

    `source_vertex_count` is the size before reduction. One intersection is allowed for each of those vertices, up
    to MAX_VERTICES, so that the time is proportional to the size of the input.
    """
    rings = shapely.get_rings(shapely.get_parts(shape))
    if count_intersections(rings) > _BASE_INTERSECTIONS + min(source_vertex_count, MAX_VERTICES):
        return None
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def count_intersections(paths: Array) -> int:
    """Count the pairs of edges of reduced rings or lines that cross, overlap or touch, apart from neighbours.

    If the bounding boxes of very many pairs overlap, return the number of those pairs, which is an upper bound.
    """
    vertices, path_index = shapely.get_coordinates(paths, return_index=True)
    [start_index] = np.nonzero((np.diff(path_index) == 0) & np.diff(vertices, axis=0).any(axis=1))
    starts = vertices[start_index]
    ends = vertices[start_index + 1]
    low = np.minimum(starts, ends)
    high = np.maximum(starts, ends)
    is_before = (high[:, None, 0] < low[:, 0]) | (high[:, None, 1] < low[:, 1])
    first, second = np.nonzero(np.triu(~(is_before | is_before.T), 1))  # the pairs whose bounding boxes overlap
    if len(first) > _MAX_OVERLAPS_PER_EDGE * len(starts):
        return len(first)
    x_start, y_start = starts.T
    x_end, y_end = ends.T

    def is_straddling(edge: Any, other: Any) -> Any:
        """Return whether the ends of `edge` lie on opposite sides of the line through `other`, or on it."""
        dx = x_end[other] - x_start[other]
        dy = y_end[other] - y_start[other]
        start_side = dx * (y_start[edge] - y_start[other]) - dy * (x_start[edge] - x_start[other])
        end_side = dx * (y_end[edge] - y_start[other]) - dy * (x_end[edge] - x_start[other])
        return start_side * end_side <= 0

    return int(np.count_nonzero(is_straddling(first, second) & is_straddling(second, first))) - len(starts)
