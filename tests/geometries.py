"""Geometries for which GEOS needs quadratic time or worse. Coordinates are metres east and north of the origin."""

import struct

import numpy as np
import shapely

ORIGIN_LAT = 40.0
ORIGIN_LON = -75.0
DEGREES_PER_METRE = np.array([1 / np.cos(np.radians(ORIGIN_LAT)), 1]) / 111_195


def convert_to_degrees(shape):
    return shapely.transform(shape, lambda xy_m: xy_m * DEGREES_PER_METRE + (ORIGIN_LON, ORIGIN_LAT))


def measure_offset_m(lat, lon):
    return np.hypot(*((lon - ORIGIN_LON, lat - ORIGIN_LAT) / DEGREES_PER_METRE))


def make_random_vertices(count):
    return np.random.default_rng(0).uniform(-50, 50, (count, 2))


def make_ring_vertices(radii_m, turn_count=1):
    angles = np.linspace(0, 2 * np.pi * turn_count, len(radii_m), endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * np.asarray(radii_m)[:, None]


def make_zigzag_vertices(count):
    return np.column_stack([np.linspace(-50, 50, count), np.resize([-50.0, 50.0], count)])


def make_squares(count, half_width_m):
    east_m, north_m = make_random_vertices(count).T
    return shapely.box(east_m - half_width_m, north_m - half_width_m, east_m + half_width_m, north_m + half_width_m)


# Each function takes a vertex count, and returns a geometry that is centred on the origin.
COSTLY_SHAPES = {
    "random ring": lambda count: shapely.Polygon(make_random_vertices(count)),
    "random line": lambda count: shapely.LineString(make_random_vertices(count)),
    "zigzag line": lambda count: shapely.LineString(make_zigzag_vertices(count)),
    "comb": lambda count: shapely.Polygon([*make_zigzag_vertices(count), (51, -51), (-51, -51)]),
    "star": lambda count: shapely.Polygon(make_ring_vertices(np.resize([50, 1], count))),
    "spiral": lambda count: shapely.Polygon(make_ring_vertices(np.linspace(1, 50, count), count / 7.3)),
    "retraced ring": lambda count: shapely.Polygon(np.resize([(-50, -50), (50, -50), (0, 50)], (count, 2))),
    "overlapping parts": lambda count: shapely.MultiPolygon(make_squares(count // 5, 30)),
    "concentric parts": lambda count: shapely.MultiPolygon(
        [shapely.box(-size, -size, size, size) for size in np.linspace(1, 50, count // 5)]
    ),
    "overlapping holes": lambda count: shapely.Polygon(
        make_ring_vertices(np.full(count // 2, 90)), shapely.get_exterior_ring(make_squares(count // 10, 5))
    ),
    "polygon with points": lambda count: shapely.GeometryCollection(
        [shapely.box(-50, -50, 50, 50), *shapely.points(make_random_vertices(count) + 100)]
    ),
}


def make_nested_wkt(depth):
    return "GEOMETRYCOLLECTION(" * depth + f"POINT({ORIGIN_LON} {ORIGIN_LAT})" + ")" * depth


def make_nested_wkb(depth, collection_type=7):
    return struct.pack("<BII", 1, collection_type, 1) * depth + shapely.Point(ORIGIN_LON, ORIGIN_LAT).wkb


def make_nested_geojson(depth):
    point = f'{{"type":"Point","coordinates":[{ORIGIN_LON},{ORIGIN_LAT}]}}'
    return '{"type":"GeometryCollection","geometries":[' * depth + point + "]}" * depth
