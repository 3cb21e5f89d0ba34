"""Stays with their labels in a separate array, so that a label cannot leak into the model's inputs by accident."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.features.windows import Windows
from poiformer.schema.row_layout import CONFIRMED, strip_labels
from poiformer.utils.arrays import Bools, Ints, Structs

# The labels that are not a POI index.
NO_POI_LABEL = -1  # confirmed to be at no catalogued place
UNLABELLED = -2


@dataclass(frozen=True)
class LabelledStays:
    rows: Structs  # (stays,) sorted by user and time, with the labels stripped
    user_index: Ints  # (stays,)
    labels: Ints  # (stays,) a POI index, NO_POI_LABEL or UNLABELLED

    @classmethod
    def from_rows(cls, rows: Structs, user_index: Ints, catalogue: Catalogue) -> Self:
        """Take the labels from the confirmations in `rows`. A POI that `catalogue` lacks may be a typo: ignore it."""
        poi_indices = catalogue.find_keys(rows["poi_key"])
        is_labelled = (rows["label"] == CONFIRMED) & ((poi_indices >= 0) | (rows["poi_key"] == 0))
        return cls(strip_labels(rows), user_index, np.where(is_labelled, poi_indices, UNLABELLED))

    @classmethod
    def concat(cls, groups: Iterable[Self]) -> Self:
        """Concatenate `groups` that have no user in common, and renumber their users."""
        groups = list(groups)
        user_offsets = np.cumsum([0, *(group.user_index[-1] + 1 for group in groups)])
        return cls(
            np.concatenate([group.rows for group in groups]),
            np.concatenate([group.user_index + offset for group, offset in zip(groups, user_offsets, strict=False)]),
            np.concatenate([group.labels for group in groups]),
        )

    def __getitem__(self, selector: Ints | Bools) -> Self:
        return type(self)(self.rows[selector], self.user_index[selector], self.labels[selector])

    def compute_user_offsets(self) -> Ints:
        """Return (users + 1,): the index of each user's first stay, and then the number of stays."""
        return np.flatnonzero(np.concatenate([[True], self.user_index[1:] != self.user_index[:-1], [True]]))

    def apply_labels(self, catalogue: Catalogue, is_visible: Bools | bool = True) -> Structs:
        """Return a copy of `rows` in which the labels that `is_visible` selects are confirmations."""
        rows = self.rows.copy()
        is_confirmed = (self.labels != UNLABELLED) & is_visible
        labels = self.labels[is_confirmed]
        rows["label"][is_confirmed] = CONFIRMED
        rows["poi_key"][is_confirmed] = np.where(labels >= 0, catalogue.arrays.detail["key"][labels], 0)
        return rows

    def build_windows(self, rows: Structs, lookahead_count: Ints | int) -> Windows:
        """Return a window for each stay over `rows`, which is aligned with `self.rows`."""
        return Windows.from_user_rows(rows, self.user_index, lookahead_count)
