"""Builders of small catalogues, stays and featurizers. Positions are given in metres east and north of one origin."""

import numpy as np
import polars as pl
import shapely

from poiformer.features.feature_set import FeatureSet
from poiformer.features.featurizer import Featurizer
from poiformer.features.slots import FIRST_CANDIDATE_SLOT
from poiformer.features.windows import Windows
from poiformer.geo.coordinates import to_lat_lon, to_xyz_m, translate_points
from poiformer.geo.spatial_index import CellIndex
from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadOptions
from poiformer.priors.categories import Categories
from poiformer.priors.counts import VisitCounts
from poiformer.priors.noise import SIGMAS_M, NoiseModel
from poiformer.priors.observation import ObservationModel
from poiformer.priors.pois import PoiStatistics
from poiformer.schema.row_layout import LOOKAHEAD_STAYS, encode_rows
from poiformer.schema.stays import Stay
from poiformer.utils.time_units import HOUR_MS

NOON_MS = 1_715_011_200_000  # 12:00 on a Monday, in local time at the origin
_ORIGIN_XYZ_M = to_xyz_m(np.array([40.0]), np.array([-75.0]))


def offset_to_lat_lon(east_m, north_m):
    lat, lon = to_lat_lon(translate_points(_ORIGIN_XYZ_M, np.array([[east_m, north_m]], float)))
    return lat.item(), lon.item()


def make_polygon(*corners, holes=(), origin=_ORIGIN_XYZ_M):
    """Return a polygon in degrees. `corners` and the corners of `holes` are (east_m, north_m) from `origin`."""

    def make_ring(offsets_m):
        points_m = translate_points(np.repeat(origin, len(offsets_m), axis=0), np.array(offsets_m, float))
        lat, lon = to_lat_lon(points_m)
        return np.column_stack([lon, lat])

    return shapely.Polygon(make_ring(corners), [make_ring(hole) for hole in holes])


def make_box(west, south, east, north):
    return make_polygon((west, south), (east, south), (east, north), (west, north))


def make_poi_frame(**pois):
    """Return a frame with one POI for each keyword, which is its id.

    A value is an (east_m, north_m) tuple, a Shapely geometry, or a dictionary of fields with one of those under "at".
    """
    rows = []
    for poi_id, poi in pois.items():
        fields = {"poi_id": poi_id, **(poi if isinstance(poi, dict) else {"at": poi})}
        location = fields.pop("at")
        if isinstance(location, tuple):
            fields["lat"], fields["lon"] = offset_to_lat_lon(*location)
        else:
            fields["geometry"] = location.wkb
        rows.append(fields)
    return pl.DataFrame(rows, infer_schema_length=None)


def make_catalogue(**pois):
    """Return the catalogue of `make_poi_frame(**pois)`."""
    return read_catalogue(make_poi_frame(**pois), ReadOptions())


def make_shop_catalogue(**pois):
    """Return a catalogue of shops. Each value is (east_m, north_m), or (east_m, north_m, radius_m) for a venue."""
    rows = [
        (poi_id, *offset_to_lat_lon(east_m, north_m), ["shop"], float(radius_m[0]) if radius_m else 0.0)
        for poi_id, (east_m, north_m, *radius_m) in pois.items()
    ]
    frame = pl.DataFrame(rows, ["poi_id", "lat", "lon", "categories", "radius_m"], orient="row")
    return read_catalogue(frame, ReadOptions())


def write_osm_extract(directory, *elements):
    """Write an OpenStreetMap XML file in `directory`, and return its path.

    Each element is a list of (east_m, north_m) positions and a dictionary of tags. One position makes a node, and
    several make a way.
    """
    node_tags_by_position = {}
    ways = []
    for way_id, (positions, tags) in enumerate(elements, 1):
        tags_xml = "".join(f'<tag k="{key}" v="{value}"/>' for key, value in tags.items())
        for position in positions:
            node_tags_by_position.setdefault(position, tags_xml if len(positions) == 1 else "")
        if len(positions) > 1:
            node_ids = [list(node_tags_by_position).index(position) + 1 for position in positions]
            references_xml = "".join(f'<nd ref="{node_id}"/>' for node_id in node_ids)
            ways.append(f'<way id="{way_id}">{references_xml}{tags_xml}</way>')
    nodes = []
    for node_id, (position, tags_xml) in enumerate(node_tags_by_position.items(), 1):
        lat, lon = offset_to_lat_lon(*position)
        nodes.append(f'<node id="{node_id}" lat="{lat:.7f}" lon="{lon:.7f}">{tags_xml}</node>')
    path = directory / "town.osm"
    path.write_text(f'<osm version="0.6">{"".join(nodes + ways)}</osm>')
    return path


def make_stay_at(east_m, north_m, hours=0, dwell_h=None, **fields):
    """Return a stay that arrives `hours` after NOON_MS. Without `dwell_h`, it has no departure."""
    arrival_ms = NOON_MS + round(hours * HOUR_MS)
    departure_ms = None if dwell_h is None else arrival_ms + round(dwell_h * HOUR_MS)
    return Stay("u", str(arrival_ms), *offset_to_lat_lon(east_m, north_m), arrival_ms, departure_ms, **fields)


def make_observation_model(sigma_m=8.0):
    """Return a model with Gaussian noise of `sigma_m`, which must be one of SIGMAS_M, and a small bias for each POI."""
    weights = tuple(np.isclose(SIGMAS_M, sigma_m).astype(float).tolist())
    return ObservationModel(
        NoiseModel(weights, bias_m=2.0), reference_accuracy_m=12.0, no_poi_rate=0.05, uses_dwell=True
    )


def make_featurizer(catalogue, features=None, use_time_prior=False):
    """Return the featurizer of a model that has counted no visits, so that all POIs are equally popular.

    Without `use_time_prior`, all times of day are equally likely too.
    """
    categories = Categories.from_catalogue(catalogue, ("shop",))
    observation = make_observation_model()
    statistics = PoiStatistics(catalogue, categories, VisitCounts.create_empty(categories))
    priors = statistics.compute_priors(observation.noise)
    if not use_time_prior:
        uniform_ratio = np.ones_like(priors.time_ratio)
        priors = priors._replace(time_ratio=uniform_ratio, log_time_ratio=np.log(uniform_ratio))
    index = CellIndex.build(catalogue.shapes, observation.noise.compute_search_radius_m())
    return Featurizer(
        features or FeatureSet.create_default(), catalogue, index, priors, observation.build_noise_params(), None
    )


def make_window(featurizer, stays, target=-1, lookahead_count=LOOKAHEAD_STAYS):
    """Return the window of the final pass for the stay at index `target` of one user's `stays`."""
    rows = encode_rows(stays)
    featurizer.assign_initial_pois(rows)
    return Windows.from_user_rows(rows, np.zeros(len(rows), int), lookahead_count).select(np.array([target]))


def compute_features_by_name(catalogue, stays, target=-1, features=None):
    """Return the stay features of `stays[target]` by name, and its pair features by name and then by outcome.

    An outcome is a POI id, "unlisted", or None for no POI.
    """
    featurizer = make_featurizer(catalogue, features)
    batch = featurizer.build_batch(make_window(featurizer, stays, target))
    outcomes = [None, "unlisted", *catalogue.ids.take(batch.pair_poi[FIRST_CANDIDATE_SLOT:])][: len(batch.pairs)]
    stay_features = dict(zip(featurizer.features.stay, batch.stays[0].tolist(), strict=True))
    pair_features = {
        name: dict(zip(outcomes, values, strict=True))
        for name, values in zip(featurizer.features.pair, batch.pairs.T.tolist(), strict=True)
    }
    return stay_features, pair_features
