"""The limits on geometry size and nesting. Without them, these tests hit pytest's timeout or a segmentation fault."""

import json
import struct

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import shapely

from poiformer.geo.coordinates import to_xyz_m
from poiformer.geo.distance import compute_distances_m
from poiformer.io.pings import read_pings
from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadOptions
from poiformer.io.stays import read_events
from tests.factories import write_osm_extract
from tests.geometries import (
    COSTLY_SHAPES,
    ORIGIN_LAT,
    ORIGIN_LON,
    convert_to_degrees,
    make_nested_geojson,
    make_nested_wkb,
    make_nested_wkt,
    make_ring_vertices,
    measure_offset_m,
)

TIME = "2024-05-06T12:00:00Z"
ENCODERS = {"WKT": shapely.to_wkt, "WKB": shapely.to_wkb, "GeoJSON": shapely.to_geojson}
EXCESSIVE_GEOMETRIES = {
    "nested WKT": (lambda: make_nested_wkt(40_000), "too_deep"),
    "nested WKB": (lambda: make_nested_wkb(100_000), "too_deep"),
    "nested WKB multipolygons": (lambda: make_nested_wkb(100_000, collection_type=6), "too_deep"),
    "nested hexadecimal WKB": (lambda: make_nested_wkb(100_000).hex(), "too_deep"),
    "nested hexadecimal WKB as bytes": (lambda: make_nested_wkb(100_000).hex().encode(), "too_deep"),
    "nested WKB curves": (lambda: make_nested_wkb(100_000, collection_type=11), "bad_position"),
    "nested GeoJSON": (lambda: make_nested_geojson(100_000), "too_deep"),
    "slightly too deep GeoJSON": (lambda: make_nested_geojson(20), "too_deep"),
    "WKT with many points": (lambda: f"MULTIPOINT({'1 1,' * 3_000_000}1 1)", "too_large"),
    "WKB with a wrong element count": (lambda: struct.pack("<BII", 1, 3, 2**32 - 1), "too_large"),
    "oversized WKT": (lambda: f"POINT(1 1{' ' * (65 << 20)})", "too_large"),
    "infinite coordinates": (lambda: "POLYGON((0 0,1e999 1,1 0,0 1,0 0))", "bad_position"),
    "overflowing coordinates": (lambda: "POLYGON((0 0,1e300 1e300,1e300 0,0 1e300,0 0))", "bad_position"),
}


def read_positions(record_type, source, **options):
    if record_type == "stay":
        records = read_events(source, ReadOptions(**options), hide_labels=False)
    else:
        records = read_pings(source, ReadOptions(**options))
    return [(record.lat, record.lon) for record in records]


def make_frame(record_type, geometries):
    ids = [f"id-{index}" for index in range(len(geometries))]
    if record_type == "poi":
        return pl.DataFrame({"poi_id": ids, "geometry": geometries})
    return pl.DataFrame({"user_id": ids, "geometry": geometries, "arrival" if record_type == "stay" else "time": TIME})


def read_outline(shape_m):
    return read_catalogue(make_frame("poi", [convert_to_degrees(shape_m).wkb]), ReadOptions())


def measure_distances_m(catalogue, points_m):
    lon, lat = shapely.get_coordinates(convert_to_degrees(shapely.multipoints(points_m))).T
    return compute_distances_m(catalogue.shapes, np.zeros(len(lat), int), to_xyz_m(lat, lon))


@pytest.mark.parametrize("name", COSTLY_SHAPES)
@pytest.mark.parametrize(("vertex_count", "encoding"), [(240, "GeoJSON"), (1000, "WKT"), (50_000, "WKB")])
def test_costly_geometry_yields_a_position_and_a_reduced_outline(name, vertex_count, encoding):
    geometries = [ENCODERS[encoding](convert_to_degrees(COSTLY_SHAPES[name](vertex_count)))]
    for record_type in ("stay", "ping"):
        [position] = read_positions(record_type, make_frame(record_type, geometries))
        assert measure_offset_m(*position) < 20
    catalogue = read_catalogue(make_frame("poi", geometries), ReadOptions())
    [outline] = catalogue.shapes.outlines
    assert 0 < outline["area_m2"] < 200**2
    assert outline["end_edge"] - outline["first_edge"] <= 256


@pytest.mark.parametrize("name", EXCESSIVE_GEOMETRIES)
@pytest.mark.parametrize("record_type", ["stay", "ping", "poi"])
def test_geometry_beyond_the_limits_rejects_only_its_row(name, record_type):
    make_geometry, expected_reason = EXCESSIVE_GEOMETRIES[name]
    geometry = make_geometry()
    point = shapely.Point(ORIGIN_LON, ORIGIN_LAT)
    frame = make_frame(record_type, [geometry, point.wkb if isinstance(geometry, bytes) else point.wkt])
    rejected = []
    if record_type == "poi":
        assert len(read_catalogue(frame, ReadOptions(on_rejected=rejected.append)).shapes.point_cm) == 1
    else:
        assert read_positions(record_type, frame, on_rejected=rejected.append) == [(ORIGIN_LAT, ORIGIN_LON)]
    assert [(row.row, row.reason) for row in rejected] == [(1, expected_reason)]


def test_nested_wkb_in_projected_geoparquet_rejects_only_its_row(tmp_path):
    table = make_frame("stay", [make_nested_wkb(100_000), shapely.Point(500_000, 4_400_000).wkb]).to_arrow()
    metadata = {"primary_column": "geometry", "columns": {"geometry": {"encoding": "WKB", "crs": "EPSG:32618"}}}
    pq.write_table(table.replace_schema_metadata({"geo": json.dumps(metadata)}), tmp_path / "stays.parquet")
    rejected = []
    [position] = read_positions("stay", tmp_path / "stays.parquet", on_rejected=rejected.append)
    assert position == pytest.approx((39.75, -75), abs=0.01)
    assert [row.reason for row in rejected] == ["too_deep"]


@pytest.mark.parametrize("flavor", ["iso", "extended"])
@pytest.mark.parametrize("byte_order", [0, 1])
@pytest.mark.parametrize(("suffix", "extra"), [("", ""), ("Z", " 5"), ("M", " 5"), ("ZM", " 5 6")])
def test_every_wkb_dialect_passes_the_limits(flavor, byte_order, suffix, extra):
    ring = ",".join(vertex + extra for vertex in ("1 1", "3 1", "3 3", "1 3", "1 1"))
    parts = f"POINT {suffix} (9 9{extra}),LINESTRING {suffix} ({ring}),MULTIPOLYGON {suffix} ((({ring})))"
    shape = shapely.set_srid(shapely.from_wkt(f"GEOMETRYCOLLECTION {suffix} ({parts})"), 4326)
    wkb = shapely.to_wkb(shape, byte_order=byte_order, flavor=flavor, include_srid=flavor == "extended")
    assert read_positions("stay", make_frame("stay", [wkb])) == [(2, 2)]


def test_polygon_of_fixes_is_located_at_their_mean_despite_an_outlier():
    fixes_m = np.random.default_rng(0).normal(0, 10, (240, 2))
    fixes_m[100] = (900, 0)
    [position] = read_positions("stay", make_frame("stay", [convert_to_degrees(shapely.Polygon(fixes_m)).wkt]))
    assert measure_offset_m(*position) < 6


@pytest.mark.parametrize("is_valid", [True, False])
def test_polygon_with_half_a_million_vertices_keeps_its_shape(is_valid):
    angles = np.linspace(0, 2 * np.pi, 400_000, endpoint=False)
    boundary_m = make_ring_vertices(9000 + sum(4000 / k * np.sin(k * angles + k) for k in (3, 8, 31, 211, 4001)))
    if not is_valid:
        boundary_m[1000::1000] = boundary_m[990:-1000:1000] * 1.0001
    pond_m = make_ring_vertices(np.full(40, 5))
    ponds_m = [np.add(pond_m, (east_m, north_m)) for east_m in range(1000, 3500, 50) for north_m in range(0, 2500, 50)]
    lake_m = make_ring_vertices(np.full(5000, 1500)) - (3000, 0)
    park = shapely.Polygon(boundary_m, [*ponds_m, lake_m])
    catalogue = read_outline(park)
    assert catalogue.compute_footprint_area_m2() == pytest.approx([park.area], rel=0.01)
    points_m = [(0, 0), (-3000, 0), (12_000, 0), (0, -12_000), (-9000, 9000)]
    expected_m = shapely.distance(park, shapely.points(points_m))
    assert measure_distances_m(catalogue, points_m) == pytest.approx(expected_m, abs=60)


def test_staircase_polygon_traced_from_a_raster_keeps_its_area():
    steps_m = np.repeat(np.arange(100_000) * 0.05, 2)
    staircase = shapely.Polygon([*np.column_stack([steps_m[1:], steps_m[:-1]]), (5000, 0)])
    assert read_outline(staircase).compute_footprint_area_m2() == pytest.approx([staircase.area], rel=0.01)


@pytest.mark.parametrize("representation", ["one line", "segments", "retraced line"])
def test_long_line_is_buffered_to_a_10_m_strip(representation):
    east_m = np.linspace(-2000, 2000, 5000)
    trail_m = np.column_stack([east_m, 300 * np.sin(east_m / 400)])
    shape = {
        "one line": shapely.LineString(trail_m),
        "segments": shapely.multilinestrings(np.stack([trail_m[:-1], trail_m[1:]], axis=1)),
        "retraced line": shapely.LineString([*trail_m, *trail_m[::-1]]),
    }[representation]
    catalogue = read_outline(shape)
    assert catalogue.compute_footprint_area_m2() == pytest.approx([10 * shapely.LineString(trail_m).length], rel=0.1)
    assert measure_distances_m(catalogue, trail_m[50::100]).max() == 0


def test_street_with_misplaced_nodes_is_excluded_from_land_cover(tmp_path):
    zigzag_m = [(4e6 * (index % 2), index) for index in range(1999)]
    extract = write_osm_extract(
        tmp_path,
        ([(0, 50)], {"amenity": "cafe"}),
        ([(0, -20), (50, -20)], {"highway": "residential"}),
        (zigzag_m, {"highway": "residential"}),
    )
    assert len(read_catalogue(extract, ReadOptions()).land_cover.cover_type) == 1
