"""Limits the thread pools of numerical libraries to one thread, and restores the caller's settings afterwards.

By default, torch, scikit-learn and BLAS split each operation over all cores, and their threads busy-wait for each
other. The network's operations are too small to gain from that, and when another process holds a core, most of the CPU
time goes into waiting. Parallel work goes through `run_ordered` instead.

Each context manager also works as a decorator. Blocks in different threads may overlap.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController

_blas_lock = threading.Lock()  # held by the block that has set the limit
_torch_lock = threading.Lock()
_torch_thread_counts: list[int] = []  # one for each active block; the first is the caller's setting


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the BLAS libraries that are already loaded.

    The limit is process-wide. A block that starts while another is active does nothing, since it would save and later
    restore the other's limit.
    """
    if not _blas_lock.acquire(blocking=False):
        yield
        return
    try:
        with ThreadpoolController().select(user_api="blas").limit(limits=1):
            yield
    finally:
        _blas_lock.release()


@contextmanager
def limit_openmp_threads() -> Iterator[None]:
    """Limit the OpenMP runtimes that are already loaded, in the calling thread."""
    with ThreadpoolController().select(user_api="openmp").limit(limits=1):
        yield


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Import torch, and limit its intra-op parallelism in the calling thread.

    `limit_openmp_threads` is not enough, because torch keeps a thread count of its own and sets one in its static MKL.
    This block must not be nested in that one or in itself.
    """
    import torch

    with _torch_lock:
        # A new thread inherits the count that any thread set last, which is 1 while another block is active.
        _torch_thread_counts.append(torch.get_num_threads())
        original_count = _torch_thread_counts[0]
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _torch_lock:
            _torch_thread_counts.pop()
            torch.set_num_threads(original_count)
