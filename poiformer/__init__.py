"""Attribute stays and GPS pings to the points of interest (POIs) that a person visited.

Start with `train` or `load`, which return a `Model`, and call its `attribute` method.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from poiformer.errors import PoiformerError

if TYPE_CHECKING:
    from poiformer.api.commands import evaluate, refresh, rollback, train
    from poiformer.api.detection import find_stays
    from poiformer.api.model import Model, load
    from poiformer.foot_traffic.aggregation import traffic
    from poiformer.io.sources import Pings

__all__ = [
    "Model",
    "Pings",
    "PoiformerError",
    "evaluate",
    "find_stays",
    "load",
    "refresh",
    "rollback",
    "traffic",
    "train",
]
_EXPORT_MODULES = {
    "train": "poiformer.api.commands",
    "refresh": "poiformer.api.commands",
    "rollback": "poiformer.api.commands",
    "evaluate": "poiformer.api.commands",
    "load": "poiformer.api.model",
    "Model": "poiformer.api.model",
    "find_stays": "poiformer.api.detection",
    "traffic": "poiformer.foot_traffic.aggregation",
    "Pings": "poiformer.io.sources",
}


def __getattr__(name: str) -> Any:
    # The exports are imported lazily, so that each command loads only the libraries that it uses.
    if name in _EXPORT_MODULES:
        return getattr(import_module(_EXPORT_MODULES[name]), name)
    raise AttributeError(f"module 'poiformer' has no attribute {name!r}")
