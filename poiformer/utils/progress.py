"""The interface through which long-running jobs report progress, independently of how it is displayed."""

from collections.abc import Callable

# Called with the number of items completed since the previous call.
type ProgressCallback = Callable[[int], None]
# Called at the start of a stage with its name and its total item count, which is None if unknown.
type ProgressReporter = Callable[[str, int | None], ProgressCallback]


def ignore_progress(stage: str, total: int | None) -> ProgressCallback:
    """The ProgressReporter that displays nothing."""
    return lambda completed_count: None
