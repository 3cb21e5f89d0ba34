"""Features of each stay that the transformer reads. Each returns the shape (stays, tokens).

`m` is the batch's Measurements, and TOKEN_DTYPE describes the fields of `m.tokens`.
"""

from typing import Any

import numpy as np

from poiformer.features.definitions.feature import Feature
from poiformer.features.measurements import Measurements
from poiformer.utils.arrays import Structs

_MAX_GAP_H = 400
_MAX_DISTANCE_KM = 100


def _make_field_feature(field: str) -> Feature[Measurements]:
    return Feature(lambda m: m.tokens[field])


def compute_log_gap(tokens: Structs) -> Any:
    """Return the log of the hours between the arrival of each of `tokens` and that of its target."""
    return np.log(0.01 + np.minimum(tokens["gap_h"], _MAX_GAP_H))


def _compute_log_distance(m: Measurements) -> Any:
    return np.log(0.01 + np.minimum(m.tokens["distance_km"], _MAX_DISTANCE_KM)) / 3 * m.tokens["is_neighbour"]


# These features have dedicated encoders, or form the attention mask. The others are direct inputs of the transformer,
# so they are scaled to a standard deviation of about 1.
POSITION_TOKEN_FEATURES = ("x_km", "y_km", "z_km")  # the full method has `log_distance` and the spots instead
ENCODED_TOKEN_FEATURES = (*POSITION_TOKEN_FEATURES, "arrival_days", "departure_days", "present")
TOKEN_FEATURES: dict[str, Feature[Measurements]] = {
    **{name: _make_field_feature(name) for name in ENCODED_TOKEN_FEATURES},
    "has_departure": _make_field_feature("has_departure"),
    "log_dwell": Feature(lambda m: m.tokens["log_dwell"] / 2),
    "log_gap": Feature(lambda m: compute_log_gap(m.tokens) / 3 * m.tokens["is_neighbour"]),
    "log_distance": Feature(_compute_log_distance),
    "certainty": _make_field_feature("certainty"),
}
