"""Outlines: their construction, distances to them, and the parent POIs that follow from them."""

import h3
import numpy as np
import polars as pl
import pytest
import shapely

from poiformer.features.nearest import find_nearest_pois
from poiformer.geo.coordinates import compute_offsets_m, to_lat_lon, to_xyz_m, translate_points
from poiformer.geo.distance import compute_distances_m, sample_points_in_shapes
from poiformer.geo.outlines import MAX_EDGES
from poiformer.geo.spatial_index import CellIndex
from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadOptions
from poiformer.schema.row_layout import encode_rows
from poiformer.schema.stays import Stay
from tests.factories import make_box, make_catalogue, make_poi_frame, make_polygon, make_stay_at

SHAPES = {
    "L": shapely.Polygon([(0, 0), (80, 0), (80, 20), (20, 20), (20, 90), (0, 90)]),
    "long park": shapely.LineString([(-900, -700), (0, -100), (900, -600)]).buffer(12, join_style="mitre"),
    "courtyard": shapely.box(-150, 30, -50, 130).difference(shapely.box(-130, 50, -70, 110)),
    "two parts": shapely.MultiPolygon([shapely.box(200, 0, 230, 30), shapely.box(-400, 300, -300, 320)]),
}
CENTRES = {
    "city": (40.75, -73.99),
    "antimeridian": (-16.8, 179.9999),
    "near pole": (89.9, 20.0),
    "H3 pentagon": h3.cell_to_latlng(h3.get_pentagons(9)[3]),
}


def translate_centre(centre_name, offsets_m):
    """Return the positions (n, 3) at `offsets_m` (n, 2) east and north of a centre."""
    return translate_points(to_xyz_m(*np.tile(CENTRES[centre_name], (len(offsets_m), 1)).T), offsets_m)


def build_shape_catalogue(centre_name):
    """Return a catalogue of SHAPES, whose coordinates are metres east and north of a centre."""

    def to_lon_lat(offsets_m):
        return np.column_stack(to_lat_lon(translate_centre(centre_name, offsets_m))[::-1])

    geometries = [shapely.transform(shape, to_lon_lat).wkb for shape in SHAPES.values()]
    return read_catalogue(pl.DataFrame({"poi_id": list(SHAPES), "geometry": geometries}), ReadOptions())


def find_parent_ids(**pois):
    catalogue = make_catalogue(**pois)
    parent_indexes = catalogue.arrays.traits["parent"][catalogue.find_ids(list(pois))]
    return dict(zip(pois, catalogue.ids.take(parent_indexes), strict=True))


@pytest.mark.parametrize("centre_name", CENTRES)
@pytest.mark.parametrize(("indexed_radius_m", "search_radius_m"), [(60, 60), (60, 400)])
def test_outline_distances_match_shapely(centre_name, indexed_radius_m, search_radius_m):
    catalogue = build_shape_catalogue(centre_name)
    offsets_m = np.random.default_rng(0).normal(0, [[[80]], [[500]]], (2, 600, 2)).reshape(-1, 2)
    positions = np.column_stack(to_lat_lon(translate_centre(centre_name, offsets_m))).tolist()
    rows = encode_rows([Stay("u", "s", *position, 1_700_000_000_000) for position in positions])

    cell_index = CellIndex.build(catalogue.shapes, indexed_radius_m)
    matches, distances_m = find_nearest_pois(catalogue, cell_index, rows, search_radius_m, len(SHAPES))

    for poi_index, shape in zip(catalogue.find_ids(list(SHAPES)), SHAPES.values(), strict=True):
        shapely_m = shape.distance(shapely.points(offsets_m))
        expected_m = np.where(shapely_m < search_radius_m, shapely_m, np.inf)
        actual_m = np.where(matches == poi_index, distances_m, np.inf).min(axis=1)
        is_unambiguous = abs(shapely_m - search_radius_m) > 0.5
        assert np.isfinite(expected_m).sum() > 10
        np.testing.assert_allclose(actual_m[is_unambiguous], expected_m[is_unambiguous], atol=0.2)


def test_polygon_split_at_antimeridian_is_one_outline():
    halves = shapely.MultiPolygon([shapely.box(179.999, 10, 180, 10.001), shapely.box(-180, 10, -179.999, 10.001)])
    catalogue = read_catalogue(pl.DataFrame({"poi_id": ["a"], "geometry": [halves.wkt]}), ReadOptions())
    positions_m = to_xyz_m(np.full(3, 10.0005), np.array([179.9995, -179.9995, -179.998]))
    assert compute_distances_m(catalogue.shapes, np.zeros(3, int), positions_m) == pytest.approx([0, 0, 109.5], abs=0.2)
    assert catalogue.compute_footprint_area_m2() == pytest.approx(219 * 111.2, rel=0.01)


def test_sampled_points_lie_inside_outline_and_average_to_its_centroid():
    catalogue = build_shape_catalogue("city")
    shape_indexes = np.repeat(catalogue.find_ids(["L"]), 4000)
    points_m = sample_points_in_shapes(catalogue.shapes, shape_indexes, np.random.default_rng(0))
    offsets_m = compute_offsets_m(translate_centre("city", np.zeros((4000, 2))), points_m)
    assert SHAPES["L"].distance(shapely.points(offsets_m)).max() < 0.05
    assert offsets_m.mean(axis=0) == pytest.approx(SHAPES["L"].centroid.coords[0], abs=1.5)


def test_detailed_self_intersecting_and_line_geometries_become_outlines():
    angle = np.linspace(0, 2 * np.pi, 20_000, endpoint=False)
    coast_m = np.column_stack([np.cos(angle), np.sin(angle)]) * (1000 + 4 * np.sin(900 * angle))[:, None]
    catalogue = make_catalogue(
        coast=make_polygon(*coast_m),
        bow_tie=make_polygon((0, 0), (20, 20), (20, 0), (0, 20)),
        trail=shapely.LineString(make_box(0, 0, 300, 1).exterior.coords[:2]),
    )
    area_m2 = catalogue.compute_footprint_area_m2()[catalogue.find_ids(["coast", "bow_tie", "trail"])]
    assert area_m2 == pytest.approx([np.pi * 1e6, 200, 3000], rel=0.02)
    assert (catalogue.shapes.outlines["end_edge"] - catalogue.shapes.outlines["first_edge"]).max() <= MAX_EDGES


@pytest.mark.parametrize(
    "geometry",
    ["POLYGON ((0 0", shapely.box(4e5, 5e6, 4.1e5, 5.1e6).wkt, shapely.box(105, -40.1, 105.1, -40).wkt],
    ids=["malformed", "not in degrees", "far from position"],
)
def test_poi_with_unusable_geometry_becomes_point_with_warning(geometry, caplog):
    catalogue = read_catalogue(make_poi_frame(shop={"at": (0, 0), "polygon_wkt": geometry}), ReadOptions())
    assert catalogue.compute_footprint_area_m2().tolist() == [0]
    assert "1 POIs (such as 'shop') have no outline" in caplog.text


def test_stacked_large_venues_are_capped_and_do_not_hide_point_poi():
    venues = {f"v{index}": make_box(-3000 - index, -3000, 3000 + index, 3000) for index in range(500)}
    catalogue = make_catalogue(shop=(2500, 0), **venues)
    rows = encode_rows([make_stay_at(2500, 0)])
    matches, _ = find_nearest_pois(catalogue, CellIndex.build(catalogue.shapes, 100), rows, 100, 600)
    assert (matches >= 0).sum() == 16 + 1
    assert "shop" in catalogue.ids.take(matches[0])


def test_parent_is_parent_id_or_else_smallest_containing_outline():
    parent_ids = find_parent_ids(
        airport=make_box(-900, -900, 900, 900),
        terminal=make_polygon((0, 0), (80, 0), (80, 20), (20, 20), (20, 90), (0, 90)),
        kiosk=(10, 10),
        in_concavity=(50, 50),
        explicit_parent={"at": (10, 12), "parent_id": "outside"},
        unknown_parent={"at": (10, 14), "parent_id": "missing"},
        self_parent={"at": (10, 16), "parent_id": "self_parent"},
        outside=(2000, 0),
        closed_venue={"at": make_box(5, 5, 15, 15), "closed": True},
    )
    assert parent_ids == {
        **dict.fromkeys(["airport", "outside"]),
        **dict.fromkeys(["terminal", "in_concavity"], "airport"),
        **dict.fromkeys(["kiosk", "unknown_parent", "self_parent", "closed_venue"], "terminal"),
        "explicit_parent": "outside",
    }


def test_overlapping_outlines_of_similar_area_have_no_parent():
    assert find_parent_ids(a=make_box(0, 0, 50, 50), b=make_box(0, 0, 51, 51)) == {"a": None, "b": None}
