"""The network is written once, and runs on NumPy's arrays or on torch's tensors.

Serving on a CPU takes NumPy, which spares the seconds and the memory that loading torch takes. Training, explaining
and the GPU take torch. The two share their operators and most methods, and the two modules here have the rest.
"""

from importlib import import_module
from typing import Any

import numpy as np

from poiformer.backends import numpy_backend

type Tensor = Any  # of either library


def get_backend(tensor: Tensor) -> Any:
    return numpy_backend if isinstance(tensor, np.ndarray) else import_module("poiformer.backends.torch_backend")
