"""The definition of one feature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

# The groups into which `explain` decomposes a score.
Signal = Literal["distance", "popularity", "time", "history", "KDE", "sequence", "category"]


@dataclass(frozen=True)
class Feature[Input]:
    compute: Callable[[Input], Any]  # returns one value for each token, stay or pair
    signal: Signal | None = None  # required for pair and lookup features
    scored: bool = True  # False if other parts of the network read the column, but it is not an input of the scorer
    retired: bool = False  # True if only stored models still use it
