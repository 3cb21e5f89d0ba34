"""Shapes as Shapely polygons in degrees, for containment and overlap queries."""

from functools import partial

import numpy as np
import shapely

from poiformer.geo.coordinates import to_lat_lon, translate_points
from poiformer.geo.shapes import Shapes
from poiformer.schema.earth import METRES_PER_DEGREE
from poiformer.utils.arrays import Array, Bools, Floats, Ints, concat_ranges

_CHUNK_SIZE = 50_000
_DISC_CORNER_COUNT = 32
_TOLERANCE_DEGREES = 1.0 / METRES_PER_DEGREE  # stored outlines are simplified, and a POI may lie on a wall
_MIN_OVERLAP_SHARE = 0.5


class Footprints:
    """An R-tree of outlines and discs. A hole, such as a courtyard, counts as part of its footprint."""

    def __init__(self, *selections: tuple[Shapes, Ints]) -> None:
        """Each of `selections` pairs a Shapes instance with the indexes to include. Points are skipped."""
        polygon_parts = []
        index_parts = []
        area_parts = []
        for shapes, indexes in selections:
            area_indexes = indexes[shapes.get_radius_m(indexes) > 0]
            polygons, owners = _build_polygons(shapes, area_indexes)
            west, _, east, _ = shapely.bounds(polygons).T
            # A polygon across the antimeridian is repeated on its other side.
            for shift, is_needed in ((0, np.ones(len(polygons), bool)), (360, west < -180), (-360, east > 180)):
                polygon_parts.append(shapely.transform(polygons[is_needed], partial(np.add, (shift, 0))))
                index_parts.append(area_indexes[owners[is_needed]])
                area_parts.append(shapes.select(index_parts[-1]).compute_area_m2())
        self._polygons = np.concatenate(polygon_parts)
        self._shape_indexes = np.concatenate(index_parts)
        self._area_m2 = np.concatenate(area_parts)
        self._tree = shapely.STRtree(self._polygons)

    def find_containing(self, lat: Floats, lon: Floats) -> Ints:
        """Return the indexes of the shapes that contain any of the positions."""
        return np.unique(self._shape_indexes[self._query_positions(lat, lon)[1]])

    def contains_positions(self, lat: Floats, lon: Floats, min_area_m2: Floats | float = 0.0) -> Bools:
        """Return whether each position lies in a footprint of at least `min_area_m2`."""
        positions, polygons = self._query_positions(lat, lon)
        is_large_enough = self._area_m2[polygons] >= np.broadcast_to(min_area_m2, len(lat))[positions]
        is_contained = np.zeros(len(lat), bool)
        is_contained[positions[is_large_enough]] = True
        return is_contained

    def contains_shapes(self, shapes: Shapes, indexes: Ints) -> Bools:
        """Return for each of `indexes` whether its point lies in a larger footprint, or half of its area in any."""
        is_contained = np.zeros(len(indexes), bool)
        if not len(self._polygons):
            return is_contained
        for start in range(0, len(indexes), _CHUNK_SIZE):
            chunk = shapes.select(indexes[start : start + _CHUNK_SIZE])
            has_point_inside = self.contains_positions(*to_lat_lon(chunk.get_xyz_m()), chunk.compute_area_m2())
            is_contained[start : start + _CHUNK_SIZE] = has_point_inside | self._has_majority_overlap(chunk)
        return is_contained

    def _query_positions(self, lat: Floats, lon: Floats) -> Ints:
        """Return (2, pairs): the index of a position, and that of a polygon that contains it."""
        pairs: Ints = self._tree.query(shapely.points(lon, lat), "dwithin", _TOLERANCE_DEGREES)
        return pairs

    def _has_majority_overlap(self, shapes: Shapes) -> Bools:
        """Return for each of `shapes` whether footprints cover at least _MIN_OVERLAP_SHARE of its area."""
        indexes = np.flatnonzero(shapes.get_radius_m() > 0)
        polygons, owners = _build_polygons(shapes, indexes)
        overlapping, footprints = self._tree.query(polygons, "intersects")
        pair_owners = owners[overlapping]
        is_covered = np.zeros(len(shapes.outline_index), bool)
        # Polygons are sorted by owner, and query results by polygon.
        for owner in np.unique(pair_owners).tolist():
            outline = shapely.union_all(polygons[slice(*owners.searchsorted([owner, owner + 1]))])
            cover = shapely.union_all(self._polygons[footprints[slice(*pair_owners.searchsorted([owner, owner + 1]))]])
            is_covered[indexes[owner]] = shapely.intersection(outline, cover).area >= _MIN_OVERLAP_SHARE * outline.area
        return is_covered


def _build_polygons(shapes: Shapes, indexes: Ints) -> tuple[Array, Ints]:
    """Return a polygon for each disc and each ring of an outline, and its ascending position in `indexes`."""
    if not len(indexes):
        return np.empty(0, object), np.empty(0, np.int64)
    has_outline = shapes.outline_index[indexes] >= 0
    ring_corners_m, ring_starts, ring_owners = _list_ring_corners(shapes, indexes[has_outline])
    disc_corners_m, disc_starts, disc_owners = _list_disc_corners(shapes, indexes[~has_outline])
    is_start = np.concatenate([ring_starts, disc_starts])
    owners = np.concatenate([np.flatnonzero(has_outline)[ring_owners], np.flatnonzero(~has_outline)[disc_owners]])
    centres_m = shapes.get_xyz_m(indexes[owners])
    lat, lon = to_lat_lon(translate_points(centres_m, np.concatenate([ring_corners_m, disc_corners_m])))
    _, centre_lon = to_lat_lon(centres_m)
    lon = centre_lon + (lon - centre_lon + 180) % 360 - 180
    polygons = shapely.polygons(shapely.linearrings(lon, lat, indices=is_start.cumsum() - 1))
    order = np.argsort(owners[is_start], kind="stable")
    return shapely.make_valid(polygons[order], method="structure"), owners[is_start][order]


def _list_ring_corners(shapes: Shapes, indexes: Ints) -> tuple[Floats, Bools, Ints]:
    """Return each corner's offset in metres, whether it starts a ring, and its shape's position in `indexes`."""
    outlines = shapes.outlines[shapes.outline_index[indexes]]
    edge_counts = outlines["end_edge"] - outlines["first_edge"]
    edges_m = shapes.edges_m[:, concat_ranges(outlines["first_edge"], edge_counts)].T.astype(float)
    owners = np.repeat(np.arange(len(indexes)), edge_counts)
    is_start = np.ones(len(owners), bool)
    is_start[1:] = (owners[1:] != owners[:-1]) | (edges_m[1:, :2] != edges_m[:-1, 2:]).any(axis=1)
    return edges_m[:, :2], is_start, owners


def _list_disc_corners(shapes: Shapes, indexes: Ints) -> tuple[Floats, Bools, Ints]:
    """Return the same as `_list_ring_corners`, for the regular polygon that circumscribes each disc."""
    owners, corners = np.divmod(np.arange(len(indexes) * _DISC_CORNER_COUNT), _DISC_CORNER_COUNT)
    angles = 2 * np.pi * corners / _DISC_CORNER_COUNT
    radii_m = shapes.get_radius_m(indexes[owners]) / np.cos(np.pi / _DISC_CORNER_COUNT)
    return np.column_stack([radii_m * np.cos(angles), radii_m * np.sin(angles)]), corners == 0, owners
