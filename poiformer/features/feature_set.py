"""The features that a model reads, their order, and their constants. The model's manifest stores all three."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from poiformer.features.definitions.feature import Feature
from poiformer.features.definitions.lookup import LOOKUP_FEATURES
from poiformer.features.definitions.pair import PAIR_FEATURES
from poiformer.features.definitions.retired import RETIRED_PAIR_FEATURES
from poiformer.features.definitions.spot import LINK_FEATURES, SPOT_FEATURES
from poiformer.features.definitions.stay import STAY_FEATURES
from poiformer.features.definitions.token import POSITION_TOKEN_FEATURES, TOKEN_FEATURES
from poiformer.features.params import ARRAY_SHAPES, STORED_PARAM_NAMES, FeatureParams

_DEFINITIONS_BY_LEVEL: dict[str, Mapping[str, Feature[Any]]] = {
    "token": TOKEN_FEATURES,
    "stay": STAY_FEATURES,
    "pair": PAIR_FEATURES | RETIRED_PAIR_FEATURES,
    "spot": SPOT_FEATURES,
    "link": LINK_FEATURES,
    "lookup": LOOKUP_FEATURES,
}
_PAPER_PARAMS: dict[str, float] = {"frequent_location_min_stays": 0, "earlier_token_count": 8, "later_token_count": 4}


class FeatureSet(msgspec.Struct, frozen=True):
    """The feature names of each level, in column order. The manifest stores this struct under these field names."""

    token: tuple[str, ...]
    stay: tuple[str, ...]
    pair: tuple[str, ...]
    lookup: tuple[str, ...]
    params: dict[str, int | float]  # FeatureParams, keyed by the values of STORED_PARAM_NAMES
    shapes: dict[str, Any]  # ARRAY_SHAPES
    # Both are empty for a network without attention over spots.
    spot: tuple[str, ...] = ()
    link: tuple[str, ...] = ()

    @classmethod
    def create_default(cls, is_paper: bool = False, **overrides: float) -> Self:
        """Return the features for a new model. `overrides` set FeatureParams, by field name or by stored name."""
        names = {
            level: tuple(name for name, feature in definitions.items() if not feature.retired)
            for level, definitions in _DEFINITIONS_BY_LEVEL.items()
        }
        if is_paper:
            names |= {"spot": (), "link": ()}
            overrides = _PAPER_PARAMS | overrides
        else:
            names["token"] = tuple(name for name in names["token"] if name not in POSITION_TOKEN_FEATURES)
        values = FeatureParams()._asdict() | overrides
        params = {STORED_PARAM_NAMES.get(name, name): value for name, value in values.items()}
        return cls(**names, params=params, shapes=ARRAY_SHAPES)

    def list_unsupported(self) -> list[str]:
        """Return the stored names of the features, parameters and shapes that this release cannot serve."""
        names = [
            name
            for level, definitions in _DEFINITIONS_BY_LEVEL.items()
            for name in getattr(self, level)
            if name not in definitions
        ]
        names += [name for name in self.params if name not in STORED_PARAM_NAMES.values()]
        return names + [name for name, value in self.shapes.items() if ARRAY_SHAPES.get(name) != value]

    def build_params(self) -> FeatureParams:
        """Convert `params`, which must have every value of STORED_PARAM_NAMES, to FeatureParams."""
        values: Any = self.params
        return FeatureParams(**{name: values[stored_name] for name, stored_name in STORED_PARAM_NAMES.items()})

    def get_definitions(self, *levels: str) -> list[Feature[Any]]:
        """Return the definitions of the features at `levels`, in column order."""
        return [_DEFINITIONS_BY_LEVEL[level][name] for level in levels for name in getattr(self, level)]
