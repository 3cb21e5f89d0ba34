"""The POIs nearest to each stay, by distance alone."""

import numpy as np

from poiformer.catalogue.catalogue import Catalogue, PoiArrays, find_pois
from poiformer.geo.spatial_index import CellIndex, RadiusSearch
from poiformer.priors.local_time import get_local_day
from poiformer.schema.row_layout import get_lat_lon
from poiformer.utils.arrays import Floats, Ints, Structs
from poiformer.utils.jit import kernel
from poiformer.utils.top_k import insert_top_k


def find_nearest_pois(
    catalogue: Catalogue, index: CellIndex, rows: Structs, radius_m: float, max_count: int
) -> tuple[Ints, Floats]:
    """Return the POIs within `radius_m` of each stay, nearest first, and their distances in metres.

    Both arrays have the shape (stays, max_count). They are padded with -1 and infinity.
    """
    search = index.prepare_search(*get_lat_lon(rows), np.full(len(rows), float(radius_m)))
    nearest = np.full((len(rows), max_count), -1, np.int32)
    scores = np.full((len(rows), max_count), -np.inf, np.float32)
    _fill_nearest_pois(catalogue.arrays, search, get_local_day(rows), nearest, scores)
    return nearest, -scores


@kernel
def _fill_nearest_pois(pois: PoiArrays, search: RadiusSearch, local_days: Ints, nearest: Ints, scores: Floats) -> None:
    """Fill `nearest` with the top-k matches by score, which is the negated distance."""
    for stay_index in range(len(nearest)):
        count = 0
        for i in range(find_pois(pois, search, stay_index, local_days[stay_index])):
            score = -search.match_distances_m[i]
            count = insert_top_k(nearest[stay_index], scores[stay_index], count, search.matches[i], score)
