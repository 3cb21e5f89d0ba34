"""The options that control the content of visits. Importing this module loads neither torch nor Numba."""

from collections.abc import Sequence
from dataclasses import dataclass

from poiformer.errors import InvalidOptionError
from poiformer.features.slots import MAX_CANDIDATES


@dataclass(frozen=True)
class VisitOptions:
    top_k: int = 5  # the maximum number of candidates in a visit
    redact: Sequence[str] = ()  # the terms of --redact
    generation: int = 0  # has no effect

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= MAX_CANDIDATES:
            raise InvalidOptionError(f"--top-k must be between 1 and {MAX_CANDIDATES}, got {self.top_k}")
