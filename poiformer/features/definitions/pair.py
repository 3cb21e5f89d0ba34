"""Features of one outcome of one stay. Each returns the shape (pairs,).

`m` is the batch's Measurements, and OUTCOME_DTYPE describes the fields of `m.outcomes`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from poiformer.features.candidates import get_outcome_extent
from poiformer.features.definitions.feature import Feature, Signal
from poiformer.features.measurements import Measurements
from poiformer.features.slots import NO_POI_SLOT, UNLISTED_SLOT
from poiformer.geo.distance import compute_disc_distance_m
from poiformer.priors.observation import PEAK_DENSITY_COLUMN, compute_likelihood, lookup_density


def _make_field_feature(field: str, signal: Signal, scored: bool = True) -> Feature[Measurements]:
    return Feature(lambda m: m.outcomes[field], signal, scored)


def _make_candidate_feature(compute: Callable[[Measurements], Any], signal: Signal) -> Feature[Measurements]:
    """Return a feature that is `compute` for the candidates, and 0 for the other two outcomes."""
    return Feature(lambda m: compute(m) * m.is_candidate, signal)


def _compute_log_distance(m: Measurements) -> Any:
    """Return the log distance to the POI's edge, in 68% radii of the stay's noise."""
    return np.log(0.1 + m.outcomes["distance_m"] / (m.noise.typical_radius_m * m.noise_scale))


def _compute_log_likelihood(m: Measurements) -> Any:
    """Return the log likelihood, relative to that of a stay at distance 0."""
    return np.log(m.density / m.noise.integrals[:, PEAK_DENSITY_COLUMN].take(m.outcomes["size_class"]) + 1e-6)


def _compute_bias_gain(m: Measurements) -> Any:
    """Return the change in log likelihood if a point or disc is moved to its visitors' centre; 0 for an outline."""
    distance_m = compute_disc_distance_m((*m.visitor_centre_m, 0), m.outcomes["radius_m"])
    gain = np.log(lookup_density(m.noise, distance_m, m.outcomes["size_class"], m.noise_scale) / m.density)
    return gain * (m.outcomes["outline_index"] < 0)


def _compute_log_extent(m: Measurements) -> Any:
    """Return the log ratio of the area over which a venue's stays spread to the area for a point."""
    venue_peak_density = compute_likelihood(m.noise, 0.0, get_outcome_extent(m.outcomes), m.noise_scale)
    return np.log(m.noise.peak_density / m.noise_scale**2 / venue_peak_density)


def _compute_log_offset(m: Measurements, east_m: Any, north_m: Any) -> Any:
    """Return the log length of an offset, in 68% radii of the typical noise."""
    return 0.5 * np.log(0.1 + (east_m**2 + north_m**2) / m.noise.typical_radius_m**2)


def _compute_log_centre_distance(m: Measurements) -> Any:
    return _compute_log_offset(m, m.outcomes["east_m"], m.outcomes["north_m"])


def _compute_log_cluster_spot_distance(m: Measurements) -> Any:
    """Return the log distance from the centre of the user's cluster to the centre of the POI's visitors."""
    cluster_east_m = m.summaries["cluster_east_m"].take(m.outcomes["stay"])
    cluster_north_m = m.summaries["cluster_north_m"].take(m.outcomes["stay"])
    return _compute_log_offset(m, m.visitor_centre_m[0] - cluster_east_m, m.visitor_centre_m[1] - cluster_north_m)


def _compute_log_cluster_distance(m: Measurements) -> Any:
    return np.log(0.1 + m.outcomes["cluster_distance_m"] / m.noise.typical_radius_m)


PAIR_FEATURES: dict[str, Feature[Measurements]] = {
    "base": _make_field_feature("base", "history"),  # the network learns a residual on top of it
    "context_free": _make_field_feature("context_free", "distance"),
    "is_no_poi": Feature(lambda m: m.outcomes["slot"] == NO_POI_SLOT, "category"),
    "is_unlisted": Feature(lambda m: m.outcomes["slot"] == UNLISTED_SLOT, "category"),
    "distance_m": _make_field_feature("distance_m", "distance", scored=False),  # for the paper's method
    "log_distance": _make_candidate_feature(_compute_log_distance, "distance"),
    "log_likelihood": _make_candidate_feature(_compute_log_likelihood, "distance"),
    "bias_gain": _make_candidate_feature(_compute_bias_gain, "distance"),
    "log_extent": _make_candidate_feature(_compute_log_extent, "distance"),
    "doubt": _make_candidate_feature(lambda m: 1 - m.detail["confidence"], "popularity"),  # P(the POI does not exist)
    "log_prior": _make_candidate_feature(lambda m: np.log(np.minimum(m.outcomes["prior"], 1)), "popularity"),
    "log_time_ratio": _make_field_feature("log_time_ratio", "time"),
    "own_category": Feature(lambda m: np.log(1 + m.outcomes["same_category_count"]), "history"),
    "run_gain": _make_field_feature("run_gain", "history"),
    "log_cluster_distance": _make_candidate_feature(_compute_log_cluster_distance, "history"),
    "cluster_time": _make_field_feature("cluster_time", "history"),
    "cluster_fit": _make_field_feature("cluster_fit", "history"),
    "is_inside": _make_candidate_feature(lambda m: m.outcomes["distance_m"] == 0, "distance"),
    "in_building": _make_candidate_feature(lambda m: m.traits["in_building"], "distance"),
    "log_centre_distance": _make_candidate_feature(_compute_log_centre_distance, "distance"),
    "log_spot_distance": _make_candidate_feature(lambda m: _compute_log_offset(m, *m.visitor_centre_m), "distance"),
    "log_cluster_spot_distance": _make_candidate_feature(_compute_log_cluster_spot_distance, "history"),
    "has_hours": Feature(lambda m: m.outcomes["week_index"] >= 0, "time"),
    "closed_share": _make_field_feature("closed_share", "time"),
    "cluster_closed": _make_field_feature("cluster_closed", "history"),
    "is_nameless": _make_candidate_feature(lambda m: m.traits["is_nameless"], "popularity"),
    "is_tenant": _make_candidate_feature(lambda m: m.traits["parent"] >= 0, "category"),
    "log_tenants": _make_candidate_feature(lambda m: np.log1p(m.traits["tenants"], dtype=np.float32), "category"),
}
