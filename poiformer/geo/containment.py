"""Point-in-shape queries over the spatial index."""

import numpy as np

from poiformer.geo.coordinates import to_lat_lon
from poiformer.geo.shapes import Shapes
from poiformer.geo.spatial_index import CellIndex, RadiusSearch, find_nearby
from poiformer.utils.arrays import Floats, Ints
from poiformer.utils.jit import kernel

NO_SHAPE = -1
_BATCH_SIZE = 500_000


def find_smallest_containing(shapes: Shapes, shape_indexes: Ints, xyz_m: Floats, min_area_m2: Floats) -> Ints:
    """Return the index of the smallest shape that contains each position of `xyz_m` (n, 3), or NO_SHAPE.

    Only the shapes in `shape_indexes` whose area exceeds the position's entry in `min_area_m2` are considered.
    """
    subset_indexes = np.full(len(xyz_m), NO_SHAPE)
    if not len(shape_indexes):
        return subset_indexes
    subset = shapes.select(shape_indexes)
    cell_index = CellIndex.build(subset, 0.0)
    area_m2 = subset.compute_area_m2()
    for start in range(0, len(xyz_m), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        search = cell_index.prepare_search(*to_lat_lon(xyz_m[batch]), np.zeros(len(subset_indexes[batch])))
        _select_smallest(subset, search, area_m2, min_area_m2[batch], subset_indexes[batch])
    return np.where(subset_indexes >= 0, shape_indexes[subset_indexes], NO_SHAPE)


@kernel
def _select_smallest(shapes: Shapes, search: RadiusSearch, area_m2: Floats, min_area_m2: Floats, out: Ints) -> None:
    for query_index in range(len(out)):
        smallest_m2 = np.inf
        for shape_index in search.matches[: find_nearby(shapes, search, query_index)]:
            if min_area_m2[query_index] < area_m2[shape_index] < smallest_m2:
                out[query_index] = shape_index
                smallest_m2 = area_m2[shape_index]
