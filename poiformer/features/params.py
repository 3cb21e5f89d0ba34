"""The constants that features depend on. A manifest stores them, so a change here affects only new models."""

from typing import Any, NamedTuple

from poiformer.catalogue.catalogue import PoiArrays
from poiformer.features.slots import MAX_CANDIDATES
from poiformer.priors.categories import MAX_CATEGORIES_PER_POI
from poiformer.priors.noise import DENSITY_TABLE_SIZE, SIGMAS_M
from poiformer.priors.observation import NoiseParams
from poiformer.priors.pois import PoiPriors
from poiformer.priors.time_prior import DWELL_EDGES_MS, PERIOD_MS, TIME_EVIDENCE_STAYS
from poiformer.schema.row_layout import LOOKAHEAD_STAYS, LOOKBACK_STAYS


class FeatureParams(NamedTuple):
    """A model is served with the values that it was trained with. The defaults apply to new models."""

    # A POI whose weight is below this share of the best one's is not a candidate.
    min_relative_weight: float = 1e-3
    # A user's other stays count as nearby within this share of the search radius.
    nearby_radius_share: float = 0.75
    em_rounds: int = 3
    # The weight of the prior grows by this for each nearby stay, since more stays include more first visits.
    concentration_per_stay: float = 0.1
    mean_shift_steps: int = 4
    time_evidence_stays: float = TIME_EVIDENCE_STAYS
    # The maximum pause between two stays of a run, and their maximum distance in 68% radii of the noise.
    run_pause_ms: int = 600_000
    run_distance_radii: float = 3.0
    # The first `min_candidates` are never pruned. Any other is pruned if it is this far below the best outcome.
    min_candidates: int = 5
    prune_margin_nats: float = 6.5
    min_log_probability: float = -14.0
    # The penalty for a POI that is closed throughout a stay. It is finite, because opening hours can be stale.
    closed_penalty_nats: float = 3.0
    # The weight of the cluster fit in the base score, if the noise consists of offset alone.
    cluster_blend: float = 1.0
    # The noise scale is multiplied by `WindowSummary.user_noise` to this power. For models trained without real stays.
    user_noise_exponent: float = 0.0
    # The factor on the odds of no POI for a stay of under two minutes, beyond what its time bin gives.
    short_stay_odds: float = 8.0
    # The same factor for a user without departures. For models trained without real stays.
    check_in_odds: float = 1.0
    # Like `run_pause_ms`, for the stays of a cluster. A large negative value disables joining.
    cluster_pause_ms: float = 600_000
    # How far a cluster's centre may lie outside a venue, in standard deviations of that centre.
    cluster_edge_sigmas: float = 1.0
    # An outline is approximated as a disc if its radius is below this share of its distance from the stay.
    disc_approximation_ratio: float = 0.4
    # A location is frequent if this many earlier stays are within the distance of a run. 0 disables the rule.
    frequent_location_min_stays: int = 5
    # The upper bound on that distance. With large noise, it would otherwise include many other POIs.
    frequent_location_max_radius_m: float = 40.0
    # At a spot with many nights, up to this share of the candidates' prior is by area instead of by popularity.
    resident_prior_share: float = 0.8
    # The nearby stays are pooled into this many spots. Models that were trained without pooling get more.
    spot_count: int = 12
    # The transformer has a token for the target, and for this many stays before and after it.
    earlier_token_count: int = 3
    later_token_count: int = 2

    def count_tokens(self) -> int:
        return self.earlier_token_count + 1 + self.later_token_count


# The manifest key of each field of FeatureParams. The keys are hashed into the model's version, so they never change.
STORED_PARAM_NAMES = {name: name for name in FeatureParams._fields} | {
    "min_relative_weight": "negligible_weight",
    "nearby_radius_share": "nearby_share",
    "concentration_per_stay": "novelty_per_stay",
    "run_distance_radii": "run_reach",
    "min_candidates": "always_kept",
    "prune_margin_nats": "hopeless",
    "min_log_probability": "least_log_probability",
    "closed_penalty_nats": "closed_nats",
    "user_noise_exponent": "own_noise_power",
    "short_stay_odds": "brief_odds",
    "cluster_edge_sigmas": "cluster_rim",
    "disc_approximation_ratio": "rough_share",
    "frequent_location_min_stays": "familiar_stays",
    "frequent_location_max_radius_m": "familiar_m",
}

# These constants determine array sizes, so one process cannot serve two values, and a model that was trained with other
# values is rejected. The manifest stores them under these keys.
ARRAY_SHAPES: dict[str, Any] = {
    "earlier_stays": LOOKBACK_STAYS,
    "later_stays": LOOKAHEAD_STAYS,
    "max_candidates": MAX_CANDIDATES,
    "categories_per_poi": MAX_CATEGORIES_PER_POI,
    "period_ms": PERIOD_MS,
    "dwell_edges_ms": list(DWELL_EDGES_MS),
    "noise_sigmas_m": SIGMAS_M.round(3).tolist(),
    "density_steps": DENSITY_TABLE_SIZE,
}


class ModelArrays(NamedTuple):
    """The parts of a model that the kernels read."""

    pois: PoiArrays
    priors: PoiPriors
    noise: NoiseParams
    params: FeatureParams
