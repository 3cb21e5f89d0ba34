"""The transformer's tokens: the target and its neighbouring stays in time."""

import numpy as np

from poiformer.catalogue.catalogue import find_key
from poiformer.features.params import ModelArrays
from poiformer.features.windows import Windows, get_window, limit_lookahead
from poiformer.geo.coordinates import Vector, compute_norm, compute_point_m, get_vector, subtract_vectors
from poiformer.priors.categories import FIRST_CATALOGUE_SET, MASKED_SET, NO_POI_SET
from poiformer.priors.local_time import DAYS_PER_WEEK, compute_log_dwell, get_days_since_monday, get_dwell_ms
from poiformer.utils.arrays import Floats, Structs
from poiformer.utils.jit import kernel
from poiformer.utils.time_units import DAY_MS, HOUR_MS

# The measurements of one token. In a padding token, the category set is MASKED_SET and all other fields are 0.
TOKEN_DTYPE = np.dtype(
    [
        ("present", "?"),
        ("is_neighbour", "?"),  # present and not the target, whose position and categories are masked
        ("category_set", "i4"),  # of the initial or confirmed POI
        ("certainty", "f4"),  # the probability of that POI; 1 if confirmed
        ("x_km", "f4"),  # relative to the origin
        ("y_km", "f4"),
        ("z_km", "f4"),
        ("distance_km", "f4"),  # from the target
        ("gap_h", "f4"),  # between its arrival and the target's
        ("arrival_days", "f4"),  # local time since Monday 00:00
        ("departure_days", "f4"),
        ("has_departure", "?"),
        ("log_dwell", "f4"),
        ("pause_h", "f4"),  # from its departure to the next stay's arrival; valid only if both exist
    ],
    align=True,
)


def build_tokens(model: ModelArrays, windows: Windows, targets_m: Floats, origin_m: Vector | None) -> Structs:
    """Return (stays, tokens) records of TOKEN_DTYPE, in time order.

    Positions are relative to `origin_m` or, if that is None, to the target's position in `targets_m` (stays, 3).
    """
    tokens = np.zeros((len(targets_m), model.params.count_tokens()), TOKEN_DTYPE)
    tokens["category_set"] = MASKED_SET
    origins_m = targets_m if origin_m is None else np.tile(origin_m, (len(targets_m), 1))
    _fill_tokens(model, windows, targets_m, origins_m, tokens)
    return tokens


@kernel
def _fill_tokens(model: ModelArrays, windows: Windows, targets_m: Floats, origins_m: Floats, tokens: Structs) -> None:
    for stay_index in range(len(tokens)):
        window = limit_lookahead(get_window(windows, stay_index), model.params.later_token_count)
        rows, earlier_rows, start, target, stop = window
        first_row = target - model.params.earlier_token_count
        for row_index in range(max(start, first_row), stop):
            row = earlier_rows[row_index] if row_index < target else rows[row_index]
            token = tokens[stay_index, row_index - first_row]
            dwell_ms = get_dwell_ms(row, model.noise.uses_dwell)
            arrival_days = get_days_since_monday(row)
            token["present"] = True
            token["arrival_days"] = token["departure_days"] = arrival_days
            if dwell_ms >= 0:
                token["has_departure"] = True
                token["log_dwell"] = compute_log_dwell(dwell_ms)
                token["departure_days"] = (arrival_days + dwell_ms / DAY_MS) % DAYS_PER_WEEK
                token["pause_h"] = (rows[min(row_index + 1, stop - 1)]["arrival_ms"] - row["departure_ms"]) / HOUR_MS
            if row_index == target:
                continue
            position_m = compute_point_m(row["lat_e7"] / 1e7, row["lon_e7"] / 1e7)
            x_m, y_m, z_m = subtract_vectors(position_m, get_vector(origins_m, stay_index))
            token["is_neighbour"] = True
            token["certainty"] = row["certainty"] / 255
            token["x_km"] = x_m / 1000
            token["y_km"] = y_m / 1000
            token["z_km"] = z_m / 1000
            token["distance_km"] = compute_norm(subtract_vectors(position_m, get_vector(targets_m, stay_index))) / 1000
            token["gap_h"] = abs(row["arrival_ms"] - rows[target]["arrival_ms"]) / HOUR_MS
            poi = find_key(model.pois, row["poi_key"])
            if poi >= 0:
                token["category_set"] = FIRST_CATALOGUE_SET + model.pois.detail[poi]["category_set"]
            elif row["poi_key"] == 0:
                token["category_set"] = NO_POI_SET
