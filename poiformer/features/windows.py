"""Context windows. A target is a stay to be scored, and its window is the range of the user's stays that it reads."""

from typing import NamedTuple, Self

import numpy as np

from poiformer.schema.row_layout import LOOKBACK_STAYS
from poiformer.utils.arrays import Bools, Ints, Structs, concat_ranges
from poiformer.utils.jit import inlined


class Windows(NamedTuple):
    """A batch of windows. Window i has the target `rows[target[i]]` and the context `rows[start[i]:stop[i]]`."""

    rows: Structs
    earlier_rows: Structs  # read instead of `rows` before each target, so that evaluation can reveal only past labels
    start: Ints
    target: Ints
    stop: Ints

    @classmethod
    def from_targets(
        cls, rows: Structs, user_start: Ints, target: Ints, user_stop: Ints, lookahead_count: Ints | int
    ) -> Self:
        """Build the window of each `target`, whose user has the stays `rows[user_start:user_stop]`, in time order.

        `lookahead_count` is 0 for the provisional pass, and by default LOOKAHEAD_STAYS for the final pass.
        """
        start = np.maximum(user_start, target - LOOKBACK_STAYS)
        target = np.ascontiguousarray(target)  # Numba would compile every kernel again for another memory layout
        return cls(rows, rows, start, target, np.minimum(user_stop, target + 1 + lookahead_count))

    @classmethod
    def from_user_rows(cls, rows: Structs, user_index: Ints, lookahead_count: Ints | int) -> Self:
        """Build a window for every row. `user_index` has one entry for each row, and must be sorted."""
        user_start = np.searchsorted(user_index, user_index)
        user_stop = np.searchsorted(user_index, user_index, side="right")
        return cls.from_targets(rows, user_start, np.arange(len(rows)), user_stop, lookahead_count)

    def get_covered_indices(self) -> Ints:
        """Return the indices of the rows that are in any window. `target` must be sorted."""
        start = np.maximum(self.start, np.concatenate([[0], self.stop[:-1]]))
        return concat_ranges(start, self.stop - start)

    def select(self, selector: slice | Ints | Bools) -> Self:
        """Return a subset of the windows, over the same rows."""
        return self._replace(start=self.start[selector], target=self.target[selector], stop=self.stop[selector])


class Window(NamedTuple):
    """One element of Windows, for use in a kernel."""

    rows: Structs
    earlier_rows: Structs
    start: int
    target: int
    stop: int


@inlined
def get_window(windows: Windows, index: int) -> Window:
    return Window(windows.rows, windows.earlier_rows, windows.start[index], windows.target[index], windows.stop[index])


@inlined
def limit_lookahead(window: Window, max_count: int) -> Window:
    """Return `window` with at most `max_count` later stays."""
    stop = min(window.stop, window.target + 1 + max_count)
    return Window(window.rows, window.earlier_rows, window.start, window.target, stop)
