"""The parameters that are fitted on validation users, after the network's weights."""

from collections.abc import Sequence
from copy import replace

import numpy as np

from poiformer.backends import Tensor, get_backend
from poiformer.backends.numpy_backend import as_float, gather_columns, log_softmax
from poiformer.model.network import MASKED_LOGIT, Network
from poiformer.training.example_store import HALF_PRECISION_FIELDS, Examples
from poiformer.utils.arrays import Array

_INVERSE_TEMPERATURE_GRID = np.logspace(-1.5, 0.3, 91, dtype=np.float32)
_BATCH_SIZE = 4096


def calibrate_temperature(network: Network, validation: Examples) -> Network:
    """Return `network` with the softmax temperature that maximizes the likelihood of `validation`."""
    logits = _compute_logits(network, validation)
    target_slot: Array = validation.target_slot
    weights = validation.weight * is_target_feasible(logits, target_slot)

    def compute_log_likelihood(inverse_temperature: np.float32) -> float:
        return float(gather_columns(log_softmax(logits * inverse_temperature), target_slot) @ weights)

    best = max(_INVERSE_TEMPERATURE_GRID, key=compute_log_likelihood)
    return replace(network, weights={**network.weights, "sharpness": np.array(best)})


def select_feasible_radius(network: Network, validation: Examples, radii_m: Sequence[float]) -> Network:
    """Return `network` with the `feasible_radius_m` among `radii_m` that has the best top-1 accuracy on `validation`.

    The paper does not specify the radius within which it ranks POIs.
    """

    def count_correct(variant: Network) -> int:
        return int(np.count_nonzero(_compute_logits(variant, validation).argmax(1) == validation.target_slot))

    variants = (replace(network, config=replace(network.config, feasible_radius_m=radius_m)) for radius_m in radii_m)
    return max(variants, key=count_correct)


def is_target_feasible[T: Tensor](logits: T, target_slot: T) -> T:
    """Return (stays,) whether the network can predict the target.

    The paper's equation 6 can predict neither a POI beyond its radius nor no POI.
    """
    return get_backend(logits).gather_columns(logits, target_slot) > MASKED_LOGIT / 25


def _compute_logits(network: Network, examples: Examples) -> Array:
    logits = []
    for indices in np.array_split(np.arange(len(examples)), len(examples) // _BATCH_SIZE + 1):
        part = examples.select(indices)
        batch = part.batch._replace(**{name: as_float(getattr(part.batch, name)) for name in HALF_PRECISION_FIELDS})
        logits.append(network(batch, as_float(part.lookup_features)).logits)
    return np.concat(logits)
