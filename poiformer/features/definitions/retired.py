"""The pair features that summarize the user's history for models of formats 1 and 5, whose networks have no attention.

Those models were trained on sums over the user's nearby stays. These sums run over the spots instead, at a cost that
docs/accuracy.md gives. Each feature is log(1 + sum), with the shape (pairs,).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from poiformer.features.definitions.feature import Feature
from poiformer.features.history import LinkField
from poiformer.features.measurements import Measurements
from poiformer.features.nearby import Similarity
from poiformer.features.slots import NO_POI_SLOT
from poiformer.features.spots import SpotField

_MAX_LOG_EVIDENCE = 600


def _sum_over_stays(m: Measurements, link_values: Any) -> Any:
    return np.einsum("ps,ps->p", link_values, m.link_stay_counts)


def _make_feature(compute_sum: Callable[[Measurements], Any]) -> Feature[Measurements]:
    return Feature(lambda m: np.log(1 + compute_sum(m) * m.is_candidate), "history", retired=True)


def _make_similarity_feature(similarity: Similarity) -> Feature[Measurements]:
    return _make_feature(lambda m: np.einsum("ps,ps->p", m.link_expected_counts, m.take_spot_field(similarity)))


def _make_kernel_feature(precision: float) -> Feature[Measurements]:
    """Return a kernel sum over the distances to the candidate. `precision` is 1 / width², in 68% radii."""
    return _make_feature(lambda m: _sum_over_stays(m, 1 / (1 + precision * m.link_squared_radii) ** 2))


def _make_evidence_feature(visit_weight: float) -> Feature[Measurements]:
    """Return the log evidence that the user visits the candidate with `visit_weight`, rather than never."""

    def compute_sum(m: Measurements) -> Any:
        return np.minimum(_sum_over_stays(m, np.log(1 + visit_weight * m.link_likelihood_ratios)), _MAX_LOG_EVIDENCE)

    return _make_feature(compute_sum)


def _compute_log_confirmed_count(m: Measurements) -> Any:
    """Count the stays confirmed at a candidate, or the cluster's stays confirmed at no POI."""
    is_at_outcome = (m.links[LinkField.RESPONSIBILITY] > 0.5) * m.take_spot_field(SpotField.IS_CONFIRMED)
    no_poi_count = m.summaries["cluster_confirmed_no_poi"].take(m.outcomes["stay"])
    return np.log1p(np.where(m.outcomes["slot"] == NO_POI_SLOT, no_poi_count, _sum_over_stays(m, is_at_outcome)))


RETIRED_PAIR_FEATURES: dict[str, Feature[Measurements]] = {
    "own_first_count": _make_feature(lambda m: _sum_over_stays(m, m.links[LinkField.INITIAL_RESPONSIBILITY])),
    "own_count": _make_feature(lambda m: _sum_over_stays(m, m.links[LinkField.RESPONSIBILITY])),
    "own_narrow": _make_kernel_feature(4),
    "own_wide": _make_kernel_feature(0.5),
    "own_once": _make_evidence_feature(1),
    "own_often": _make_evidence_feature(8),
    **{f"own_{similarity.name.lower()}": _make_similarity_feature(similarity) for similarity in Similarity},
    "own_confirmed": Feature(_compute_log_confirmed_count, "history", retired=True),
}
