"""The model's category vocabulary, and the mapping from category sets to categories.

A category set is a distinct list of categories. POIs with the same list share one set.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from poiformer.catalogue.catalogue import Catalogue
from poiformer.catalogue.classes import UNKNOWN
from poiformer.utils.arrays import Array, Floats, Ints

MAX_VOCABULARY_SIZE = 1024
MAX_CATEGORIES_PER_POI = 8

# Set indices. The catalogue's sets follow two reserved sets.
NO_POI_SET = 0
MASKED_SET = 1
FIRST_CATALOGUE_SET = 2

# Category indices. Each reserved set consists of one reserved category with the same index.
UNKNOWN_CATEGORY = 2  # for POIs without any category in the vocabulary
_FIRST_VOCABULARY_CATEGORY = UNKNOWN_CATEGORY + 1

_NO_CLASS = -1


def choose_vocabulary(catalogue: Catalogue) -> tuple[str, ...]:
    """Return up to MAX_VOCABULARY_SIZE category names, in descending order of their POI count."""
    poi_counts = np.bincount(catalogue.arrays.detail["category_set"], minlength=len(catalogue.category_sets))
    counts = pl.DataFrame({"name": catalogue.category_sets, "poi_count": poi_counts}).explode("name").drop_nulls()
    ranked = counts.group_by("name").sum().sort("poi_count", "name", descending=[True, False])
    return tuple(ranked["name"].head(MAX_VOCABULARY_SIZE))


@dataclass(frozen=True)
class Categories:
    """The categories of each set, in this order: the reserved ones, the vocabulary, and the POI classes, if any."""

    shares: sparse.csr_array  # (sets, categories); each row sums to 1, and the class columns are empty
    classes: tuple[str, ...]
    class_index_by_set: Ints  # (sets,) index into `classes`, or -1 for a set without a class

    @classmethod
    def from_catalogue(cls, catalogue: Catalogue, vocabulary: tuple[str, ...], classes: tuple[str, ...] = ()) -> Self:
        category_by_name = {name: _FIRST_VOCABULARY_CATEGORY + index for index, name in enumerate(vocabulary)}
        category_lists = [[NO_POI_SET], [MASKED_SET]]
        for names in catalogue.category_sets.to_list():
            categories = [category_by_name[name] for name in names if name in category_by_name]
            category_lists.append(categories[:MAX_CATEGORIES_PER_POI] or [UNKNOWN_CATEGORY])
        sizes = np.array([len(categories) for categories in category_lists])
        csr_parts = (np.repeat(1 / sizes, sizes), np.concatenate(category_lists), np.concatenate([[0], sizes.cumsum()]))
        category_count = _FIRST_VOCABULARY_CATEGORY + len(vocabulary) + len(classes)
        shares = sparse.csr_array(csr_parts, (len(category_lists), category_count), np.float32)

        class_by_name = {name: index for index, name in enumerate(classes)}
        default_class = class_by_name.get(UNKNOWN, _NO_CLASS)
        catalogue_classes = [class_by_name.get(name, default_class) for name in catalogue.classes]
        return cls(shares, classes, np.array([_NO_CLASS] * FIRST_CATALOGUE_SET + catalogue_classes))

    @property
    def set_count(self) -> int:
        return int(self.shares.shape[0])

    def __len__(self) -> int:
        return int(self.shares.shape[1])

    @cached_property
    def membership(self) -> sparse.csr_array:
        """A (sets, categories) indicator of each set's categories, its class, and UNKNOWN_CATEGORY.

        Every catalogue set is a member of UNKNOWN_CATEGORY, so that category has the statistics of all POIs.
        """
        sets = np.arange(FIRST_CATALOGUE_SET, self.set_count)
        unknown = sparse.csr_array((sets, (sets, np.full_like(sets, UNKNOWN_CATEGORY))), self.shares.shape)
        return (self.shares + self._build_class_indicator() + unknown > 0).astype(np.float32)

    def _build_class_indicator(self) -> sparse.csr_array:
        sets = np.flatnonzero(self.class_index_by_set >= 0)
        coordinates = (sets, len(self) - len(self.classes) + self.class_index_by_set[sets])
        return sparse.csr_array((np.ones(len(sets), np.float32), coordinates), self.shares.shape)

    def sum_by_category(self, by_set: Array) -> Floats:
        """Reduce `by_set` (sets, ...) to (categories, ...). A set counts in full for each entry of `membership`."""
        totals: Floats = self.membership.T @ by_set
        return totals

    def average_by_set(self, by_category: Floats) -> Floats:
        """Reduce `by_category` (categories, ...) to (sets, ...), by the mean over each set's categories."""
        means: Floats = self.shares @ by_category
        return means

    def to_padded_arrays(self) -> tuple[Ints, Floats]:
        """Return each set's category indices, including its class, and their shares.

        Both have the shape (sets, size of the largest set). Padding has a share of 0.
        """
        members = self.shares + self._build_class_indicator() if self.classes else self.shares
        sizes = np.diff(members.indptr)
        is_used = np.arange(sizes.max()) < sizes[:, None]
        categories = np.zeros(is_used.shape, np.int64)
        categories[is_used] = members.indices
        shares = np.zeros(is_used.shape, np.float32)
        shares[is_used] = members.data
        return categories, shares / (1 + (self.class_index_by_set >= 0))[:, None].astype(np.float32)


def get_category_sets(catalogue: Catalogue, pois: Ints | slice = slice(None)) -> Ints:
    """Return the set index of each of `pois`, in the model's numbering, which includes the reserved sets."""
    sets: Ints = catalogue.arrays.detail["category_set"][pois].astype(np.int64) + FIRST_CATALOGUE_SET
    return sets


def get_label_category_sets(catalogue: Catalogue, labels: Ints) -> Ints:
    """Return the set index of each of `labels`: that of the POI, or NO_POI_SET for a negative label."""
    return np.where(labels >= 0, get_category_sets(catalogue, labels), NO_POI_SET)
