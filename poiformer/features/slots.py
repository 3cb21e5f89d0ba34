"""The indices of a stay's outcomes and spots within a batch."""

# Outcomes
NO_POI_SLOT = 0  # the stay is at no catalogued POI
UNLISTED_SLOT = 1  # the stay is at a POI that is not among the candidates
FIRST_CANDIDATE_SLOT = 2
MAX_CANDIDATES = 32
SLOT_COUNT = FIRST_CANDIDATE_SLOT + MAX_CANDIDATES

# Spots are groups of the user's stays near the target.
MAX_SPOTS = 32  # the upper bound on `FeatureParams.spot_count`
