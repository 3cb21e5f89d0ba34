"""The POIs, buildings and streets that the review page draws around each stay."""

from typing import Any

import numpy as np

from poiformer.catalogue.land_cover import CoverType, LandCover
from poiformer.features.nearest import find_nearest_pois
from poiformer.geo.coordinates import to_lat_lon
from poiformer.geo.footprints import Footprints
from poiformer.geo.shapes import Shapes
from poiformer.geo.spatial_index import find_nearby
from poiformer.inference.visit_builder import VisitBuilder
from poiformer.schema.row_layout import get_lat_lon
from poiformer.utils.arrays import Structs

_POI_RADIUS_M = 200
_MAX_POIS_PER_STAY = 60
_LAND_COVER_RADIUS_M = 110.0


class MapLayers:
    """Collects each shape once, as JSON data keyed by its index. Withheld POIs and their buildings are omitted."""

    def __init__(self, builder: VisitBuilder) -> None:
        self._builder = builder
        self._catalogue = builder.predictor.artifact.catalogue
        self._cell_index = builder.predictor.artifact.index
        self.pois: dict[int, dict[str, Any]] = {}
        self.land_cover: dict[int, dict[str, Any]] = {}

    def add_poi(self, poi_index: int) -> None:
        """Add a POI to `pois`. The caller must have checked that it is not withheld."""
        if poi_index in self.pois:
            return
        catalogue = self._catalogue
        indexes = np.array([poi_index])
        set_index = int(catalogue.arrays.detail["category_set"][poi_index])
        is_point = bool(catalogue.arrays.traits["in_building"][poi_index])
        self.pois[poi_index] = _serialize_shape(catalogue.shapes, poi_index, as_point=is_point) | {
            "id": catalogue.ids.take(indexes)[0],
            "name": catalogue.names.take(indexes)[0],
            "category": catalogue.category_sets[set_index].first(),
        }

    def add_nearby_pois(self, rows: Structs) -> list[list[tuple[int, int]]]:
        """Add the POIs near the stays `rows`. Return each stay's (POI index, distance in metres), nearest first."""
        pois, distances_m = find_nearest_pois(
            self._catalogue, self._cell_index, rows, _POI_RADIUS_M, _MAX_POIS_PER_STAY
        )
        is_visible = (pois >= 0) & ~self._builder.is_redacted(pois)
        for poi_index in pois[is_visible].tolist():
            self.add_poi(poi_index)
        return [
            list(zip(stay_pois[mask].tolist(), map(round, stay_distances_m[mask].tolist()), strict=True))
            for stay_pois, stay_distances_m, mask in zip(pois, distances_m, is_visible, strict=True)
        ]

    def add_nearby_land_cover(self, rows: Structs) -> list[list[int]]:
        """Add the buildings and streets near the stays `rows`. Return the shape indexes for each stay."""
        land_cover = self._catalogue.land_cover
        if not land_cover:
            return [[] for _ in rows]
        search = land_cover.index.prepare_search(*get_lat_lon(rows), np.full(len(rows), _LAND_COVER_RADIUS_M))
        matches = [search.matches[: find_nearby(land_cover.shapes, search, i)].tolist() for i in range(len(rows))]
        withheld_buildings = self._find_withheld_buildings(land_cover, set().union(*matches))
        matches = [[index for index in indexes if index not in withheld_buildings] for indexes in matches]
        for index in set().union(*matches) - self.land_cover.keys():
            is_street = bool(land_cover.cover_type[index] == CoverType.STREET)
            self.land_cover[index] = _serialize_shape(land_cover.shapes, index) | {"isStreet": is_street}
        return matches

    def _find_withheld_buildings(self, land_cover: LandCover, shape_indexes: set[int]) -> set[int]:
        """Return the buildings among `shape_indexes` that lie in a withheld footprint or contain a withheld POI."""
        redactor = self._builder.redactor
        if not redactor:
            return set()
        indexes = np.fromiter(shape_indexes, np.int64)
        buildings = indexes[land_cover.cover_type[indexes] != CoverType.STREET]
        withheld_xyz_m = self._catalogue.get_xyz_m(np.flatnonzero(redactor.withheld.is_withheld))
        containing = Footprints((land_cover.shapes, buildings)).find_containing(*to_lat_lon(withheld_xyz_m))
        contained = buildings[redactor.withheld.footprints.contains_shapes(land_cover.shapes, buildings)]
        return {*containing.tolist(), *contained.tolist()}


def _serialize_shape(shapes: Shapes, shape_index: int, as_point: bool = False) -> dict[str, Any]:
    """Return the shape's centre, with either `radiusM` or an SVG `path` in metres east and south of the centre."""
    indexes = np.array([shape_index])
    lat, lon = (round(float(degrees[0]), 7) for degrees in to_lat_lon(shapes.get_xyz_m(indexes)))
    if as_point or shapes.outline_index[shape_index] < 0:
        return {"lat": lat, "lon": lon, "radiusM": 0 if as_point else round(float(shapes.get_radius_m(indexes)[0]))}
    outline = shapes.outlines[shapes.outline_index[shape_index]]
    edges_m = shapes.edges_m[:, outline["first_edge"] : outline["end_edge"]].T.tolist()
    commands = []
    previous_end = None
    for start_east, start_north, end_east, end_north in edges_m:
        if (start_east, start_north) != previous_end:  # a new ring
            commands.append(f"M{start_east:.1f} {-start_north:.1f}")
        commands.append(f"L{end_east:.1f} {-end_north:.1f}")
        previous_end = (end_east, end_north)
    return {"lat": lat, "lon": lon, "path": "".join(commands)}
