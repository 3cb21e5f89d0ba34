"""Rule-based baselines: what a user could do instead with a spatial join and a filter."""

from functools import partial

import numpy as np
import polars as pl

from poiformer.features.nearest import find_nearest_pois
from poiformer.geo.coordinates import to_xyz_m
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.inference.parallel import run_ordered, split_into_tasks
from poiformer.inference.ranking import Ranking
from poiformer.model.artifact import ModelArtifact
from poiformer.priors.local_time import compute_overlap_hours, get_dwell_ms
from poiformer.schema.row_layout import get_lat_lon
from poiformer.utils.arrays import Bools, Floats, Ints
from poiformer.utils.time_units import MINUTE_MS

# The method names in `evaluate --json`.
NEAREST_POI = "nearest POI"
NEAREST_OUTLINE = "nearest outline"
NEAREST_OUTLINE_IN_RANGE = "nearest outline within 15 m"
HOME_RULE = "home rule"

_MAX_CANDIDATES = 64
_RANKING_SIZE = 5
_OUTLINE_RANGE_M = 15

# The home rule takes the nearest outline within its range, unless the stay is brief or near the user's home.
_HOME_RULE_RANGE_M = 25
_HOME_RADIUS_M = 50
_MIN_VISIT_MS = 5 * MINUTE_MS


def rank_by_rules(artifact: ModelArtifact, stays: LabelledStays) -> dict[str, Ranking]:
    """Return each rule's ranking of `stays`. A rule predicts no POI if there is none within the model's search radius.

    The outline rules are omitted if the catalogue has no outlines, and the home rule if no stay has a departure.
    """
    catalogue = artifact.catalogue
    radius_m = artifact.settings.observation.noise.compute_search_radius_m()
    xyz_m = to_xyz_m(*get_lat_lon(stays.rows))
    area_m2 = catalogue.compute_footprint_area_m2()
    is_visit = None
    if stays.rows["departure_ms"].any():
        dwell_ms = get_dwell_ms(stays.rows)
        is_brief = (dwell_ms >= 0) & (dwell_ms < _MIN_VISIT_MS)
        is_visit = ~_is_near_home(stays, xyz_m) & ~is_brief

    def rank_batch(batch: slice) -> dict[str, Ranking]:
        pois, edge_m = find_nearest_pois(catalogue, artifact.index, stays.rows[batch], radius_m, _MAX_CANDIDATES)
        centre_m = np.column_stack(
            [np.linalg.norm(catalogue.get_xyz_m(column) - xyz_m[batch], axis=1) for column in pois.T]
        )
        rankings = {NEAREST_POI: rank_by_score(pois, -centre_m)}

        # A join treats a POI without an outline as a point, and takes the smallest of the outlines that contain a stay.
        outline_m = np.where(area_m2[pois] > 0, edge_m + 1e-9 * area_m2[pois], centre_m)
        named_pois = np.where(catalogue.arrays.traits["is_nameless"][pois], -1, pois)  # a user would filter these out
        if area_m2.any():
            rankings[NEAREST_OUTLINE] = rank_by_score(named_pois, -outline_m)
            in_range_pois = np.where(outline_m <= _OUTLINE_RANGE_M, named_pois, -1)
            rankings[NEAREST_OUTLINE_IN_RANGE] = rank_by_score(in_range_pois, -outline_m)
        if is_visit is not None:
            is_eligible = (outline_m <= _HOME_RULE_RANGE_M) & is_visit[batch, None]
            rankings[HOME_RULE] = rank_by_score(np.where(is_eligible, named_pois, -1), -outline_m)
        return rankings

    results = list(run_ordered(partial(rank_batch, batch) for batch in split_into_tasks(len(xyz_m))))
    return {method: Ranking.concat(rankings[method] for rankings in results) for method in results[0]}


def rank_by_score(pois: Ints, scores: Floats) -> Ranking:
    """Return the `pois` with the highest `scores` in each row, without probabilities. -1 in `pois` is padding."""
    order = np.argsort(np.where(pois >= 0, -scores, np.inf), axis=1, kind="stable")[:, :_RANKING_SIZE]
    return Ranking.create_empty(len(pois), order.shape[1])._replace(pois=np.take_along_axis(pois, order, axis=1))


def _is_near_home(stays: LabelledStays, xyz_m: Floats) -> Bools:
    """A user's home is the median position of their stays that have at least 3 hours between 00:00 and 06:00."""
    is_night = compute_overlap_hours(stays.rows, 0, 6) >= 3
    positions = pl.DataFrame(xyz_m).with_columns(user=stays.user_index, is_night=is_night)
    home_m = positions.select(pl.nth(0, 1, 2).filter("is_night").median().over("user")).to_numpy()
    is_near_home: Bools = np.linalg.norm(xyz_m - home_m, axis=1) <= _HOME_RADIUS_M
    return is_near_home
