"""Scoring on a thread pool. The threads share one model, and the kernels and the network release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

from threadpoolctl import ThreadpoolController

from poiformer.features.windows import Windows
from poiformer.inference.predictor import Predictor
from poiformer.inference.ranking import Ranking

TASK_SIZE = 8000  # stays. It is independent of the thread count, so that the results are bit-identical for any count.

_get_threadpool_controller = cache(ThreadpoolController)


def rank_parallel(predictor: Predictor, windows: Windows, k: int, merge_tenants: bool = True) -> Ranking:
    """Run `Predictor.rank_candidates` on all cores."""
    chunks = map(windows.select, split_into_tasks(len(windows.target)))
    return Ranking.concat(run_ordered(partial(predictor.rank_candidates, chunk, k, merge_tenants) for chunk in chunks))


def split_into_tasks(stay_count: int) -> list[slice]:
    """Return slices of TASK_SIZE that cover `stay_count` stays. There is one even for no stays."""
    return [slice(start, start + TASK_SIZE) for start in range(0, max(stay_count, 1), TASK_SIZE)]


def run_ordered[Result](tasks: Iterable[Callable[[], Result]], jobs: int | None = None) -> Iterator[Result]:
    """Run `tasks` on `jobs` threads, by default one for each core, and yield the results in the order of `tasks`.

    `tasks` is consumed lazily, only a few tasks for each thread ahead of the caller.
    """
    jobs = jobs or os.process_cpu_count() or 1
    # The network's matrices are too small to benefit from BLAS threads.
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        if jobs == 1:
            yield from (task() for task in tasks)
            return
        executor = ThreadPoolExecutor(jobs, "poiformer-job")
        futures = deque[Future[Result]]()
        try:
            for task in tasks:
                futures.append(executor.submit(task))
                if len(futures) > 2 * jobs + 2:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)
