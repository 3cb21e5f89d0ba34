"""The initial weights of the full method. `scripts/pretrain.py` fits them on simulated cities."""

from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import safe_open

from poiformer.model.artifact import ModelSettings
from poiformer.priors.categories import UNKNOWN_CATEGORY
from poiformer.utils.arrays import Floats

PRETRAINED_PATH = Path(__file__).with_name("pretrained.safetensors")
_WEIGHTS_BY_CATEGORY = ("embedding.vectors", "prior.head.weight", "prior.head.bias")


def build_layout_metadata(settings: ModelSettings) -> dict[str, str]:
    """Return the file's metadata: the features and POI classes that index the rows and columns of the weights."""
    features = settings.features
    levels = (features.token, features.stay, features.spot, features.pair, features.link, features.lookup)
    return {"layout": " ".join(chain(*levels, settings.classes))}


def load_pretrained_weights(settings: ModelSettings) -> dict[str, Floats]:
    with safe_open(PRETRAINED_PATH, "numpy") as file:
        if file.metadata() != build_layout_metadata(settings):
            raise ValueError(
                f"{PRETRAINED_PATH.name} was fitted for other features or POI classes than `settings` has: "
                "regenerate it with scripts/pretrain.py"
            )
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    # Pretraining has no vocabulary, so each of its categories starts as a copy of UNKNOWN_CATEGORY.
    for name in _WEIGHTS_BY_CATEGORY:
        repeats = np.ones(len(weights[name]), int)
        repeats[UNKNOWN_CATEGORY] += len(settings.vocabulary)
        weights[name] = weights[name].repeat(repeats, axis=0)
    return weights
