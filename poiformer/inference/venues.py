"""Predicts the venue, such as a mall, for a stay that is probably inside it but has no single probable tenant."""

import numpy as np

from poiformer.catalogue.catalogue import PoiArrays
from poiformer.features.batch import FeatureBatch
from poiformer.features.slots import FIRST_CANDIDATE_SLOT, NO_POI_SLOT, UNLISTED_SLOT
from poiformer.schema.pois import MAX_EPOCH_DAY
from poiformer.utils.arrays import Floats, Ints
from poiformer.utils.jit import kernel

MERGED_PROBABILITY = -1.0  # marks a pair whose probability was moved to its venue
_MAX_TENANT_PROBABILITY = 0.2  # a top candidate with at least this probability remains the prediction
_MIN_VENUE_PROBABILITY = 0.6  # of the venue and its tenants together


def merge_tenants_into_venues(
    pois: PoiArrays, batch: FeatureBatch, probabilities: Floats
) -> tuple[FeatureBatch, Floats]:
    """Return copies of `batch` and `probabilities` (pairs,) in which the tenants of such stays are merged.

    The stay's top pair becomes the venue's, with the total probability of the venue and its tenants. Their other
    pairs get MERGED_PROBABILITY. A venue that has a closing date is never merged into.
    """
    pair_poi = batch.pair_poi.copy()
    probabilities = probabilities.copy()
    stay_offsets = np.append(np.flatnonzero(batch.pair_slot == NO_POI_SLOT), len(probabilities))
    _merge_tenants(pois, stay_offsets, pair_poi, probabilities)
    return batch._replace(pair_poi=pair_poi), probabilities


@kernel
def _merge_tenants(pois: PoiArrays, stay_offsets: Ints, pair_poi: Ints, probabilities: Floats) -> None:
    for stay in range(len(stay_offsets) - 1):
        start = stay_offsets[stay] + FIRST_CANDIDATE_SLOT
        stop = stay_offsets[stay + 1]
        if start >= stop:
            continue
        top_pair = start + probabilities[start:stop].argmax()
        top_poi = pair_poi[top_pair]
        venue = top_poi if pois.traits[top_poi]["tenants"] else pois.traits[top_poi]["parent"]
        if probabilities[top_pair] >= _MAX_TENANT_PROBABILITY:
            continue
        if venue < 0 or pois.detail[venue]["closed_day"] != MAX_EPOCH_DAY:
            continue
        listed_probability = 0.0
        for pair in range(start, stop):
            is_in_venue = pair_poi[pair] == venue or pois.traits[pair_poi[pair]]["parent"] == venue
            listed_probability += probabilities[pair] * is_in_venue
        # Assume that the venue has the same share of the unlisted POIs' probability as of the candidates'.
        unlisted_probability = (
            probabilities[stay_offsets[stay] + UNLISTED_SLOT]
            * listed_probability
            / (probabilities[start:stop].sum() + 1e-12)
        )
        venue_probability = listed_probability + unlisted_probability
        if venue_probability >= _MIN_VENUE_PROBABILITY:
            for pair in range(start, stop):
                if pair_poi[pair] == venue or pois.traits[pair_poi[pair]]["parent"] == venue:
                    probabilities[pair] = MERGED_PROBABILITY
            pair_poi[top_pair] = venue
            probabilities[top_pair] = venue_probability
