"""Selects the device that runs the network. A GPU is used only after it has reproduced the CPU's results."""

import ctypes
import logging
import sys
from collections.abc import Callable
from typing import Literal

import numpy as np

from poiformer.errors import GpuUnavailableError
from poiformer.model.config import Device
from poiformer.utils.arrays import Floats

log = logging.getLogger(__name__)

type ResolvedDevice = Literal["cpu", "cuda"]
CPU: ResolvedDevice = "cpu"
CUDA: ResolvedDevice = "cuda"
TOLERANCE = 1e-4  # the maximum absolute difference between a probability on the GPU and on the CPU
_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def has_gpu() -> bool:
    """Return whether torch finds a CUDA device. Without NVIDIA's driver, return False without importing torch."""
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def check_device_available(device: Device) -> None:
    if device == "cuda" and not has_gpu():
        raise GpuUnavailableError("no CUDA device is available: use --device cpu or auto")


def resolve_device(device: Device, score_trial_batch: Callable[[ResolvedDevice], Floats]) -> ResolvedDevice:
    """Return the device to use. If the GPU fails the trial, "auto" falls back to the CPU and "cuda" raises.

    `score_trial_batch` returns the probabilities of one fixed batch, computed on the device that it is passed.
    """
    check_device_available(device)
    if device == "cpu" or not has_gpu():
        return CPU
    expected = score_trial_batch(CPU)
    try:
        max_difference = float(np.abs(score_trial_batch(CUDA) - expected).max())
    except Exception as error:  # torch also lists GPUs that it has no kernels for, and raises many types of error there
        first_line = str(error).partition("\n")[0]
        failure = f"failed on a trial batch ({type(error).__name__}: {first_line})"
    else:
        if max_difference <= TOLERANCE:
            log.info("Using the GPU, which matched the CPU on a trial batch within %.0e", TOLERANCE)
            return CUDA
        failure = f"differed from the CPU by {max_difference:.1e} on a trial batch (tolerance {TOLERANCE:.0e})"
    if device == "cuda":
        raise GpuUnavailableError(f"the GPU {failure}: use --device cpu or auto")
    log.warning("Using the CPU, since the GPU %s", failure)
    return CPU
