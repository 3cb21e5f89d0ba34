"""Selection of the POIs that --redact withholds: matching POIs, unclassified POIs, and the POIs inside either."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from poiformer.catalogue.catalogue import Catalogue
from poiformer.catalogue.category_redaction import CategorySets
from poiformer.catalogue.land_cover import CoverType
from poiformer.catalogue.sensitive_categories import WHOLE_BUILDING
from poiformer.geo.coordinates import to_lat_lon
from poiformer.geo.footprints import Footprints
from poiformer.geo.shapes import Shapes
from poiformer.geo.spatial_index import find_nearby
from poiformer.utils.arrays import Bools, Ints

log = logging.getLogger(__name__)
_LOGGED_CATEGORY_COUNT = 5


@dataclass(frozen=True)
class WithheldPois:
    is_withheld: Bools  # (POIs,)
    footprints: Footprints  # the outlines and discs of the withheld POIs


def find_withheld_pois(catalogue: Catalogue, terms: Sequence[str]) -> WithheldPois:
    """Apply `terms` to `catalogue`, and log how many POIs are withheld for each reason."""
    category_sets = CategorySets(catalogue.category_sets)
    set_indexes = catalogue.arrays.detail["category_set"]
    is_unclassified_set, unclassified_names = category_sets.find_unclassified(terms)
    is_match = np.any([category_sets.match_term(term) for term in terms], axis=0)[set_indexes]
    is_unclassified = is_unclassified_set[set_indexes] & ~is_match
    occupies_building = category_sets.match_phrases(WHOLE_BUILDING.split(","))[set_indexes]
    buildings = _find_buildings(catalogue, is_match & occupies_building)
    withheld_pois = _add_contained_pois(catalogue, is_match | is_unclassified, buildings)
    is_withheld = withheld_pois.is_withheld
    log.warning(
        "--redact withholds %s of %s POIs: %s match, %s cannot be judged%s, and %s lie inside a withheld place",
        f"{is_withheld.sum():,}",
        f"{len(catalogue):,}",
        f"{is_match.sum():,}",
        f"{is_unclassified.sum():,}",
        _format_examples(unclassified_names.gather(set_indexes[is_unclassified])),
        f"{(is_withheld & ~is_match & ~is_unclassified).sum():,}",
    )
    return withheld_pois


def _find_buildings(catalogue: Catalogue, is_selected: Bools) -> list[tuple[Shapes, Ints]]:
    """Return the buildings of the map that contain a selected point POI, as a selection for Footprints."""
    land_cover = catalogue.land_cover
    if not land_cover:
        return []
    pois = np.flatnonzero(is_selected & catalogue.arrays.traits["in_building"])
    search = land_cover.index.prepare_search(*to_lat_lon(catalogue.get_xyz_m(pois)), np.zeros(len(pois)))
    shapes = [
        shape for index in range(len(pois)) for shape in search.matches[: find_nearby(land_cover.shapes, search, index)]
    ]
    indexes = np.unique(np.array(shapes, np.int64))
    return [(land_cover.shapes, indexes[land_cover.cover_type[indexes] != CoverType.STREET])]


def _add_contained_pois(catalogue: Catalogue, is_withheld: Bools, buildings: list[tuple[Shapes, Ints]]) -> WithheldPois:
    """Extend `is_withheld` by tenants and by POIs within a withheld footprint, until no footprint is added."""
    parents = catalogue.arrays.traits["parent"]
    is_withheld = is_withheld.copy()
    # The outline that a point POI takes from its building is not a footprint, since it covers the neighbouring shops.
    has_footprint = catalogue.compute_footprint_area_m2() > 0
    while True:
        footprints = Footprints((catalogue.shapes, np.flatnonzero(is_withheld & has_footprint)), *buildings)
        remaining = np.flatnonzero(~is_withheld)
        is_withheld[remaining] = footprints.contains_shapes(catalogue.shapes, remaining)
        while (is_tenant := (parents >= 0) & is_withheld[parents] & ~is_withheld).any():
            is_withheld |= is_tenant
        if not (is_withheld & has_footprint)[remaining].any():
            return WithheldPois(is_withheld, footprints)


def _format_examples(names: pl.Series) -> str:
    """Return the most frequent of `names` in parentheses. A null stands for a POI without categories."""
    counts = names.value_counts().sort("count", "name", descending=[True, False])
    examples = ["no category" if name is None else repr(name[:60]) for name in counts["name"][:_LOGGED_CATEGORY_COUNT]]
    return f" (such as {', '.join(examples)})" if examples else ""
