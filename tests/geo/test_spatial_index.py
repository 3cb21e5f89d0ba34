import h3
import numpy as np
import polars as pl
import pytest

from poiformer.features.nearest import find_nearest_pois
from poiformer.geo.coordinates import to_lat_lon, to_xyz_m, translate_points
from poiformer.geo.spatial_index import CellIndex
from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadOptions
from poiformer.schema.row_layout import encode_rows
from poiformer.schema.stays import Stay

CENTRES = {
    "city": (40.75, -73.99),
    "antimeridian": (-16.8, 180.0),
    "north pole": (89.9995, 20.0),
    "south pole": (-90.0, 0.0),
    "H3 pentagon": h3.cell_to_latlng(h3.get_pentagons(9)[3]),
}


def sample_lat_lon(centre_name, count, rng):
    centres_m = to_xyz_m(*np.tile(CENTRES[centre_name], (count, 1)).T)
    return to_lat_lon(translate_points(centres_m, rng.normal(0, 700, (count, 2))))


@pytest.mark.parametrize("centre_name", CENTRES)
@pytest.mark.parametrize(("indexed_radius_m", "search_radius_m"), [(110, 110), (300, 60), (100, 900)])
def test_radius_search_matches_brute_force(centre_name, indexed_radius_m, search_radius_m):
    rng = np.random.default_rng(0)
    lat, lon = sample_lat_lon(centre_name, 500, rng)
    positions = np.column_stack(sample_lat_lon(centre_name, 60, rng)).tolist()
    radius_m = np.where(rng.random(500) < 0.03, rng.uniform(0, 1500, 500), 0)
    pois = pl.DataFrame({"poi_id": range(500), "lat": lat, "lon": lon, "radius_m": radius_m})
    catalogue = read_catalogue(pois, ReadOptions())
    rows = encode_rows([Stay("u", "s", *position, 1_700_000_000_000) for position in positions])

    cell_index = CellIndex.build(catalogue.shapes, indexed_radius_m)
    matches, _ = find_nearest_pois(catalogue, cell_index, rows, search_radius_m, 500)

    assert (matches >= 0).sum() > 60
    for position, indexes in zip(positions, matches, strict=True):
        to_centre_m = np.array([h3.great_circle_distance(position, poi, "m") for poi in zip(lat, lon, strict=True)])
        required_ids = set(np.flatnonzero(to_centre_m - radius_m < search_radius_m - 0.1))
        allowed_ids = set(np.flatnonzero(to_centre_m - radius_m < search_radius_m + 0.1))
        actual_ids = list(map(int, catalogue.ids.take(indexes[indexes >= 0])))
        assert len(actual_ids) == len(set(actual_ids))
        assert required_ids <= set(actual_ids) <= allowed_ids
