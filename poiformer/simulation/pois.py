"""The catalogue of the synthetic city."""

import numpy as np
import polars as pl
import shapely

from poiformer.geo.coordinates import to_lat_lon, to_xyz_m, translate_points
from poiformer.simulation.activities import ACTIVITY_LIST
from poiformer.utils.arrays import Floats

_CENTRE_LAT_LON = (39.9526, -75.1652)
_BLOCK_SIZE_M = 90
_RECTANGLE = np.array([(-1, -1), (0, -1), (1, -1), (1, 1), (0, 1), (-1, 1)])
_L_SHAPE = np.array([(-0.5, -0.5), (1.5, -0.5), (1.5, 0.3), (0.3, 0.3), (0.3, 1.5), (-0.5, 1.5)])
# For each category that has an outline: its vertices, and their east and north scale in metres.
_OUTLINES = {
    "park": (_RECTANGLE, (130, 14)),
    "shopping mall": (_RECTANGLE, (38, 28)),
    "grocery": (_L_SHAPE, (13, 13)),
    "gym": (_RECTANGLE, (12, 8)),
    "church": (_L_SHAPE, (10, 14)),
}
_SECOND_CATEGORY_PROBABILITY = 0.3
_OPENING_HOURS_PROBABILITY = 0.6
_BRAND_PROBABILITY = 0.15
_SCHEDULE_SLOTS = 6  # per category; divisible by each activity's number of schedules, which is 1, 2 or 3


def simulate_pois(poi_count: int, seed: int = 0) -> pl.DataFrame:
    """Return POIs along a street grid, denser towards the centre. Some share a building, or lie in a mall."""
    rng = np.random.default_rng([seed, 0])
    building_count = max(int(0.8 * poi_count), 1)
    offset_m = rng.normal(0, 7.5 * np.sqrt(poi_count), (building_count, 2))
    # Snap one coordinate of each building to either side of the nearest street.
    snapped = (np.arange(building_count), rng.integers(2, size=building_count))
    street_m = _BLOCK_SIZE_M * np.rint(offset_m[snapped] / _BLOCK_SIZE_M)
    offset_m[snapped] = street_m + rng.choice([-12, 12], building_count)
    offset_m = offset_m[np.resize(np.arange(building_count), poi_count)] + rng.normal(0, 2, (poi_count, 2))

    categories = pl.Series([category for activity in ACTIVITY_LIST for category in activity.categories])
    shares = [activity.poi_share / len(activity.categories) for activity in ACTIVITY_LIST for _ in activity.categories]
    category_indexes = rng.choice(len(categories), poi_count, p=shares)
    primary = categories.gather(category_indexes)
    secondary = categories.gather(np.random.default_rng([seed, 3]).permutation(category_indexes))
    is_park = (primary == "park").to_numpy()
    offset_m[is_park, 1] = _BLOCK_SIZE_M * (np.floor(offset_m[is_park, 1] / _BLOCK_SIZE_M) + 0.5)  # between two streets
    xyz_m = translate_points(to_xyz_m(*np.tile(_CENTRE_LAT_LON, (poi_count, 1)).T), offset_m)
    lat, lon = to_lat_lon(xyz_m)

    schedules = pl.Series(
        [
            activity.opening_hours[slot % len(activity.opening_hours)] if activity.opening_hours else None
            for activity in ACTIVITY_LIST
            for _ in activity.categories
            for slot in range(_SCHEDULE_SLOTS)
        ]
    )
    hours = schedules.gather(_SCHEDULE_SLOTS * category_indexes + rng.integers(_SCHEDULE_SLOTS, size=poi_count))
    is_valid_secondary = (primary != secondary) & ~secondary.is_in(("park", "shopping mall"))
    has_secondary = pl.Series(rng.random(poi_count) < _SECOND_CATEGORY_PROBABILITY) & is_valid_secondary
    number = pl.int_range(poi_count).cast(pl.String)
    title = pl.col("primary").str.to_titlecase()
    return pl.DataFrame({"lat": lat, "lon": lon, "primary": primary, "secondary": secondary}).select(
        poi_id="p" + number,
        name=title + " " + number,
        lat="lat",
        lon="lon",
        categories=pl.concat_list("primary", pl.when(has_secondary).then("secondary")).list.drop_nulls(),
        geometry=_generate_outlines(primary, xyz_m, rng),
        opening_hours=pl.when(pl.Series(rng.random(poi_count) < _OPENING_HOURS_PROBABILITY)).then(hours),
        brand=pl.when(pl.Series(rng.random(poi_count) < _BRAND_PROBABILITY)).then(title + " Chain"),
    )


def _generate_outlines(categories: pl.Series, xyz_m: Floats, rng: np.random.Generator) -> pl.Series:
    """Return a randomly scaled and mirrored WKB polygon for each POI whose category is in _OUTLINES, else null."""
    wkb = np.full(len(xyz_m), None)
    for category, (vertices, scale_m) in _OUTLINES.items():
        indexes = np.flatnonzero((categories == category).to_numpy())
        if not len(indexes):
            continue
        draw_shape = (len(indexes), 1, 2)
        vertices_m = vertices * scale_m * rng.lognormal(0, 0.2, draw_shape) * rng.choice([-1, 1], draw_shape)
        centres_m = np.repeat(xyz_m[indexes], len(vertices), axis=0)
        lat, lon = to_lat_lon(translate_points(centres_m, vertices_m.reshape(-1, 2)))
        wkb[indexes] = shapely.to_wkb(shapely.polygons(np.column_stack([lon, lat]).reshape(len(indexes), -1, 2)))
    return pl.Series(wkb.tolist(), dtype=pl.Binary)
