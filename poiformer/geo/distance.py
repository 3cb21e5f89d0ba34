"""Distances from positions to shapes, and uniform sampling inside shapes.

A distance is measured to the shape's boundary, and is 0 inside the shape.
"""

from typing import Any

import numpy as np

from poiformer.geo.coordinates import (
    Vector,
    add_scaled,
    compute_norm,
    compute_offset_m,
    get_vector,
    make_local_frame,
    subtract_vectors,
    translate_points,
)
from poiformer.geo.shapes import EDGE_LANES, RADIUS_COLUMN, Shapes, get_centre_m, get_disc_radius_m
from poiformer.utils.arrays import Floats, Ints
from poiformer.utils.jit import formula, inlined, kernel

# These are float32, because a float64 constant would widen the arithmetic of the edge loops.
_ZERO = np.float32(0)
_ONE = np.float32(1)
_EPSILON = np.float32(1e-12)
_MAX_SQUARED_M2 = np.float32(1e30)
_MAX_SQUARED_BITS = _MAX_SQUARED_M2.view(np.int32)

_MAX_SAMPLE_ATTEMPTS = 1000
_GRADIENT_STEP_M = 0.1


@formula
def compute_disc_distance_m(to_centre_m: Vector, radius_m: Any) -> Any:
    """Return the distance to a disc whose centre is at the offset `to_centre_m`. A point has a `radius_m` of 0."""
    return np.maximum(compute_norm(to_centre_m) - radius_m, np.float32(0))  # a float64 zero would widen float32 input


@inlined
def compute_distance_m(shapes: Shapes, shape_index: int, xyz_m: Vector) -> float:
    if shapes.outline_index[shape_index] < 0:
        to_centre_m = subtract_vectors(get_centre_m(shapes, shape_index), xyz_m)
        return float(compute_disc_distance_m(to_centre_m, get_disc_radius_m(shapes, shape_index)))
    east_m, north_m = to_outline_coordinates(shapes, shape_index, xyz_m)
    return compute_outline_distance_m(shapes, shapes.outline_index[shape_index], east_m, north_m)


def compute_distances_m(shapes: Shapes, shape_indexes: Ints, xyz_m: Floats) -> Floats:
    """Return the distance from each row of `xyz_m` (n, 3) to the corresponding shape of `shape_indexes`."""
    distances_m = np.empty(len(shape_indexes))
    _fill_distances(shapes, shape_indexes.astype(np.int64), np.ascontiguousarray(xyz_m), distances_m)
    return distances_m


@kernel
def _fill_distances(shapes: Shapes, shape_indexes: Ints, xyz_m: Floats, out: Floats) -> None:
    for i, shape_index in enumerate(shape_indexes):
        out[i] = compute_distance_m(shapes, shape_index, get_vector(xyz_m, i))


@inlined
def compute_step_to_shape(shapes: Shapes, shape_index: int, xyz_m: Vector) -> Vector:
    """Return the vector in metres from `xyz_m` to the shape's nearest point, by the distance's numerical gradient."""
    frame = make_local_frame(xyz_m, 1.0)
    distance_m = compute_distance_m(shapes, shape_index, xyz_m)
    east = distance_m - compute_distance_m(shapes, shape_index, add_scaled(xyz_m, _GRADIENT_STEP_M, frame.east))
    north = distance_m - compute_distance_m(shapes, shape_index, add_scaled(xyz_m, _GRADIENT_STEP_M, frame.north))
    scale = distance_m / (np.hypot(east, north) + 1e-9)
    return add_scaled(add_scaled((0.0, 0.0, 0.0), east * scale, frame.east), north * scale, frame.north)


@inlined
def to_outline_coordinates(shapes: Shapes, shape_index: int, xyz_m: Vector) -> tuple[float, float]:
    """Convert `xyz_m` to metres east and north of the shape's centre, the coordinates of `Shapes.edges_m`."""
    east_m, north_m, _ = compute_offset_m(make_local_frame(get_centre_m(shapes, shape_index), 1.0), xyz_m)
    return east_m, north_m


@inlined
def compute_outline_distance_m(shapes: Shapes, outline_index: int, east_m: float, north_m: float) -> float:
    """Return the distance to an outline from one position in its coordinates; see `to_outline_coordinates`.

    A loop over an outline's few edges would not vectorize, so this reads blocks of EDGE_LANES edges and masks those of
    other outlines. The compiler vectorizes a minimum of integers but not of floats, so squared distances are compared
    by their bit patterns, which order positive floats correctly.
    """
    first_edge = shapes.outlines[outline_index]["first_edge"]
    end_edge = shapes.outlines[outline_index]["end_edge"]
    min_squared_bits = _MAX_SQUARED_BITS
    is_inside = np.int32(0)
    x = np.float32(east_m)
    y = np.float32(north_m)
    for block_start in range(first_edge, end_edge, EDGE_LANES):
        read_start = min(block_start, shapes.edges_m.shape[1] - EDGE_LANES)
        first_lane = np.int32(block_start - read_start)
        end_lane = np.int32(end_edge - read_start)
        # This always equals EDGE_LANES. Given a constant, the compiler would unroll the loop and not vectorize it.
        lane_count = min(int(end_lane) + EDGE_LANES - 1, EDGE_LANES) & -EDGE_LANES
        for lane in range(np.uint64(lane_count)):
            squared_m2, crosses = _measure_edge(_get_edge(shapes, np.uint64(read_start) + lane), x, y)
            is_active = (first_lane <= np.int32(lane)) & (np.int32(lane) < end_lane)
            min_squared_bits = min(
                min_squared_bits, np.float32(squared_m2).view(np.int32) if is_active else _MAX_SQUARED_BITS
            )
            is_inside = np.int32(is_inside ^ np.int32(crosses & is_active))
    return 0.0 if is_inside else float(np.sqrt(np.int32(min_squared_bits).view(np.float32)))


@inlined
def compute_outline_distances_m(
    shapes: Shapes, outline_index: int, east_m: Floats, north_m: Floats, is_inside: Ints, out: Floats
) -> None:
    """Fill `out` with the distances to one outline from `len(out)` positions. `is_inside` is a scratch buffer.

    The inner loop runs over the positions, so that it vectorizes.
    """
    for i in range(len(out)):
        out[i] = _MAX_SQUARED_M2
        is_inside[i] = 0
    for edge_index in range(shapes.outlines[outline_index]["first_edge"], shapes.outlines[outline_index]["end_edge"]):
        edge = _get_edge(shapes, edge_index)
        for i in range(len(out)):
            squared_m2, crosses = _measure_edge(edge, east_m[i], north_m[i])
            out[i] = squared_m2 if squared_m2 < out[i] else out[i]
            is_inside[i] ^= np.int32(crosses)
    for i in range(len(out)):
        out[i] = _ZERO if is_inside[i] else np.sqrt(out[i])


@formula
def _get_edge(shapes: Shapes, index: Any) -> tuple[Any, Any, Any, Any]:
    return shapes.edges_m[0, index], shapes.edges_m[1, index], shapes.edges_m[2, index], shapes.edges_m[3, index]


@formula
def _measure_edge(edge: tuple[Any, Any, Any, Any], x: Any, y: Any) -> tuple[Any, Any]:
    """Return the squared distance from (`x`, `y`) to `edge`, and whether a ray from there to the east crosses it.

    A position is inside an outline if that ray crosses an odd number of its edges.
    """
    x0, y0, x1, y1 = edge
    dx = x1 - x0
    dy = y1 - y0
    px = x - x0
    py = y - y0
    fraction = (px * dx + py * dy) * (_ONE / (dx * dx + dy * dy + _EPSILON))
    fraction = fraction if fraction > _ZERO else _ZERO
    fraction = fraction if fraction < _ONE else _ONE
    residual_x = px - fraction * dx
    residual_y = py - fraction * dy
    squared_m2 = residual_x * residual_x + residual_y * residual_y
    return squared_m2, ((y0 > y) != (y1 > y)) & ((dx * py > dy * px) == (y1 > y0))


def sample_points_in_shapes(shapes: Shapes, shape_indexes: Ints, rng: np.random.Generator) -> Floats:
    """Return positions (n, 3), each drawn uniformly from the corresponding shape of `shape_indexes`."""
    offsets_m = np.zeros((len(shape_indexes), 2))
    _sample_offsets(shapes, shape_indexes.astype(np.int64), int(rng.integers(2**31)), offsets_m)
    return translate_points(shapes.get_xyz_m(shape_indexes), offsets_m)


@kernel
def _sample_offsets(shapes: Shapes, shape_indexes: Ints, seed: int, offsets_m: Floats) -> None:
    """Fill `offsets_m` (n, 2) by rejection sampling from each shape's bounding circle."""
    np.random.seed(seed)
    for i, shape_index in enumerate(shape_indexes):
        radius_m = shapes.point_cm[shape_index, RADIUS_COLUMN] / 100
        outline_index = shapes.outline_index[shape_index]
        for _ in range(_MAX_SAMPLE_ATTEMPTS if radius_m else 0):
            angle = 2 * np.pi * np.random.random()
            distance_m = radius_m * np.sqrt(np.random.random())
            east_m = distance_m * np.cos(angle)
            north_m = distance_m * np.sin(angle)
            offsets_m[i, 0] = east_m
            offsets_m[i, 1] = north_m
            if outline_index < 0 or compute_outline_distance_m(shapes, outline_index, east_m, north_m) == 0:
                break
