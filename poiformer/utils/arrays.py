"""Type aliases for NumPy arrays by element type. A comment or a docstring at each use gives the shape."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]
type Structs = NDArray[np.void]  # a structured dtype
type Array = NDArray[Any]  # any dtype


def concat_ranges(starts: Ints, counts: Ints) -> Ints:
    """Return the concatenation of `range(start, start + count)` for each pair of `starts` and `counts`."""
    indices: Ints = np.repeat(starts + counts - counts.cumsum(), counts) + np.arange(counts.sum())
    return indices
