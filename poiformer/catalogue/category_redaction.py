"""Matching of the terms of --redact against category sets."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from poiformer.catalogue.nonsensitive_categories import Specificity, classify_category
from poiformer.catalogue.sensitive_categories import (
    EDUCATION,
    GROUPS,
    HIGHER_EDUCATION,
    build_pattern,
    is_unknown_code,
    list_lineage,
)
from poiformer.errors import InvalidOptionError
from poiformer.utils.arrays import Bools

log = logging.getLogger(__name__)
ALL_GROUPS = "sensitive"


class CategorySets:
    """A catalogue's distinct lists of categories. The methods return masks with one entry per category set."""

    def __init__(self, category_sets: pl.Series) -> None:
        self._is_empty: Bools = (category_sets.list.len() == 0).to_numpy()
        entries = category_sets.to_frame("name").with_row_index("set_index").explode("name").drop_nulls()
        self._entries = entries.with_columns(is_primary=pl.col("set_index").is_first_distinct())
        self._names = entries["name"].unique().sort()
        self._lineages = pl.Series([" / ".join(list_lineage(name)) for name in self._names], dtype=pl.String)

    def match_term(self, term: str) -> Bools:
        """Select the sets that match `term`, which is a phrase or the name of a built-in list."""
        groups = _get_groups(term)
        if not groups:
            is_match = self.match_phrases([term])
            if not is_match.any():  # a misspelled term must not publish what it was meant to withhold
                raise InvalidOptionError(
                    f"--redact {term!r} matches no category of the catalogue, "
                    f"and is not a built-in list ({ALL_GROUPS}, {', '.join(GROUPS)})"
                )
            return is_match
        is_match = self.match_phrases(",".join(GROUPS[group] for group in groups).split(","))
        if "schools" in groups:
            is_match |= self._match_education()
        if not is_match.any():
            log.warning("--redact %s matches no category of the catalogue", term)
        return is_match

    def match_phrases(self, phrases: Iterable[str]) -> Bools:
        """Select the sets in which a category, or an ancestor of one, has any of `phrases`."""
        return self._select_sets(self._find_names(phrases))

    def find_unclassified(self, terms: Sequence[str]) -> tuple[Bools, pl.Series]:
        """Select the sets for which a match with `terms` cannot be ruled out, and return the category at fault in each.

        A set is unclassified if it is empty, has an unknown category, or starts with a generic one. The returned
        category is null for an empty or classified set. A term that is not a built-in list uses the catalogue's own
        vocabulary, so only empty sets are unclassified for it.
        """
        list_terms = [term for term in terms if _get_groups(term)]
        no_names = self._names.clear(len(self._is_empty))
        if not list_terms:
            return self._is_empty, no_names
        self._check_named_categories(list_terms[0])
        specificity = pl.col("name").replace_strict({name: classify_category(name).name for name in self._names})
        is_generic_primary = pl.col("is_primary") & (specificity == Specificity.GENERIC.name)
        unclassified = self._entries.filter((specificity == Specificity.UNKNOWN.name) | is_generic_primary)
        unclassified = unclassified.unique("set_index", keep="first", maintain_order=True)
        names = no_names.scatter(unclassified["set_index"], unclassified["name"])
        return self._is_empty | names.is_not_null().to_numpy(), names

    def _match_education(self) -> Bools:
        """Select the sets whose EDUCATION category comes first, or that have one and no HIGHER_EDUCATION category."""
        education_names = self._find_names(EDUCATION.split(","))
        higher_names = self._find_names(HIGHER_EDUCATION.split(","))
        higher_names = higher_names.filter(~higher_names.is_in(education_names.implode()))
        is_primary_education = self._select_sets(education_names, pl.col("is_primary"))
        return is_primary_education | (self._select_sets(education_names) & ~self._select_sets(higher_names))

    def _find_names(self, phrases: Iterable[str]) -> pl.Series:
        return self._names.filter(self._lineages.str.contains(build_pattern(phrases)))

    def _select_sets(self, names: pl.Series, *conditions: pl.Expr) -> Bools:
        entries = self._entries.filter(pl.col("name").is_in(names.implode()), *conditions)
        is_selected = np.zeros(len(self._is_empty), bool)
        is_selected[entries["set_index"].to_numpy()] = True
        return is_selected

    def _check_named_categories(self, term: str) -> None:
        """Raise InvalidOptionError if the catalogue has no category names, since `term` would withhold every POI."""
        if self._names.is_empty():
            raise InvalidOptionError(
                f"--redact {term} needs categories, but the catalogue has none. Train on a catalogue with categories."
            )
        if all(map(is_unknown_code, self._names)):
            raise InvalidOptionError(
                f"--redact {term} cannot judge coded categories such as {', '.join(map(repr, self._names[:3]))}: give "
                "the catalogue category names or NAICS codes, or pass --redact the exact categories to withhold"
            )


def _get_groups(term: str) -> list[str]:
    """Return the built-in lists that `term` names."""
    return [group for group in GROUPS if term.lower() in (group, ALL_GROUPS)]
