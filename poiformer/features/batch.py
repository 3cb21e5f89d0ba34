"""The network's input. The feature columns are those of the model's FeatureSet, in the same order."""

from typing import NamedTuple

from poiformer.backends import Tensor
from poiformer.utils.arrays import Array


class FeatureBatch[T: Tensor = Array](NamedTuple):
    """A pair is one outcome of one stay. The number of pairs varies by stay, so the pairs are concatenated."""

    tokens: T  # (stays, tokens, token features)
    token_set: T  # (stays, tokens) int32 category set
    stays: T  # (stays, stay features)
    spots: T  # (stays, spots, spot features)
    pairs: T  # (pairs, pair features)
    links: T  # (pairs, spots, link features)
    pair_poi: T  # (pairs,) int32 POI index; the number of POIs for an outcome that is not a candidate
    pair_set: T  # (pairs,) int32 category set
    pair_stay: T  # (pairs,) int32 index into `stays`
    pair_slot: T  # (pairs,) int32, below SLOT_COUNT


PER_STAY_FIELDS = ("tokens", "token_set", "stays", "spots")  # the other fields have one row for each pair
