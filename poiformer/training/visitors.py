"""Counts each user at most once as a visitor of a POI, across training and all refreshes.

A pair is a user and a POI. Its weight is the number of label draws, out of DRAW_COUNT, in which the user has a stay
there. The ledger stores each pair's weight under a keyed digest, and a refresh adds only the change of that weight.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.model.digest_key import DigestKey
from poiformer.model.ledger import Ledger
from poiformer.utils.arrays import Bools, Floats, Ints


class VisitorEntries(NamedTuple):
    """Rows for the ledger's three arrays of visitors."""

    digests: Ints
    weights: Ints
    stay_counts: Ints  # 0 deletes the pair


class Votes(NamedTuple):
    """How the stays of one selection count towards the sums in which each visitor has one vote."""

    scales: Floats  # (draws, stays) the factor of each stay's vote
    distinct_visitors: Floats  # (POIs,) among these stays, whether counted before or not


class _PairCounts(NamedTuple):
    weights: Ints  # (pairs,)
    stay_counts: Ints  # (pairs,) summed over draws


class _Pairs:
    """The pairs that occur in any of `all_draws`, each of which is (draws, stays) POI indices, negative for none."""

    def __init__(self, catalogue: Catalogue, user_index: Ints, *all_draws: Ints) -> None:
        self._catalogue = catalogue
        self._user_base_codes = user_index.astype(np.int64) * len(catalogue)
        self._codes = reduce(
            np.union1d, ((self._user_base_codes + labels)[labels >= 0] for draws in all_draws for labels in draws)
        )
        self._users, self._pois = np.divmod(self._codes, len(catalogue))

    def _find_pairs(self, labels: Ints, is_selected: Bools) -> Ints:
        """Return the pair index of each selected stay whose label is a POI."""
        indices: Ints = self._codes.searchsorted((self._user_base_codes + labels)[is_selected & (labels >= 0)])
        return indices

    def count_stays(self, draws: Ints, is_selected: Bools) -> _PairCounts:
        weights = np.zeros(len(self._codes), np.int64)
        stay_counts = np.zeros(len(self._codes), np.int64)
        for labels in draws:
            counts = np.bincount(self._find_pairs(labels, is_selected), minlength=len(self._codes))
            weights += counts > 0
            stay_counts += counts
        return _PairCounts(weights, stay_counts)

    def compute_digests(self, user_ids: Sequence[str], key: DigestKey, removed_poi_keys: Ints) -> Ints:
        """Return each pair's digest. It changes with every removal of the POI, since that deletes the POI's counts."""
        poi_keys = self._catalogue.arrays.detail["key"][self._pois].astype(np.int64)
        removal_counts = removed_poi_keys.searchsorted(poi_keys, "right") - removed_poi_keys.searchsorted(poi_keys)
        columns = zip(poi_keys.tolist(), removal_counts.tolist(), self._users.tolist(), strict=True)
        messages = (f"{poi_key} {count} {user_ids[user]}".encode() for poi_key, count, user in columns)
        return key.compute_digests(messages, b"visitor")

    def scale_votes(self, draws: Ints, is_selected: Bools, weights: Ints, target_weights: Floats) -> Votes:
        """Return votes by which each pair sums to `target_weights`, not `weights`, over the selected stays."""
        pair_scales = target_weights / np.maximum(weights, 1)
        scales = np.zeros(draws.shape)
        for draw_scales, labels in zip(scales, draws, strict=True):
            draw_scales[is_selected & (labels >= 0)] = pair_scales[self._find_pairs(labels, is_selected)]
        return Votes(scales[:, is_selected], np.bincount(self._pois, weights / len(draws), len(self._catalogue)))


class Selection(NamedTuple):
    """Stays as they count before a refresh, or after it."""

    draws: Ints  # (draws, stays) labels
    is_counted: Bools
    differs: Bools  # counted here, and absent or different in the other selection


def list_visitors(
    catalogue: Catalogue, key: DigestKey, user_index: Ints, user_ids: Sequence[str], draws: Ints
) -> VisitorEntries:
    """Return the entries of a newly trained model, whose stays were counted under the labels `draws`."""
    pairs = _Pairs(catalogue, user_index, draws)
    digests = pairs.compute_digests(user_ids, key, np.empty(0, np.int64))
    return VisitorEntries(digests, *pairs.count_stays(draws, np.ones(len(user_index), bool)))


def recount_visitors(
    ledger: Ledger,
    catalogue: Catalogue,
    key: DigestKey,
    user_index: Ints,
    user_ids: Sequence[str],
    old: Selection,
    new: Selection,
    is_migrated: Bools,
) -> tuple[Votes, Votes, VisitorEntries]:
    """Return the votes to subtract for `old`, the votes to add for `new`, and the entries that change.

    `is_migrated` marks the stays of `old` that the ledger's visitors do not include yet.
    """
    pairs = _Pairs(catalogue, user_index, old.draws, new.draws)
    digests = pairs.compute_digests(user_ids, key, ledger.removed_poi_keys)
    stored = _lookup_visitors(ledger, digests)
    migrated = pairs.count_stays(old.draws, is_migrated)
    old_weights = np.maximum(stored.weights, migrated.weights)
    old_stay_counts = stored.stay_counts + migrated.stay_counts

    # The pair keeps its weight, capped at the number of its stays that remain, whether in this input or not.
    input_old = pairs.count_stays(old.draws, old.is_counted)
    input_new = pairs.count_stays(new.draws, new.is_counted)
    removed_counts = pairs.count_stays(old.draws, old.differs).stay_counts
    added_counts = pairs.count_stays(new.draws, new.differs).stay_counts
    remaining_counts = np.maximum(old_stay_counts - removed_counts, 0)
    differs = (removed_counts > 0) | (added_counts > 0)
    new_weights = np.where(
        differs, np.maximum(np.minimum(old_weights, remaining_counts), input_new.weights), old_weights
    )
    new_stay_counts = np.maximum(remaining_counts + added_counts, new_weights)

    # The input stays' share of a vote is subtracted and added again, which updates its dwell and offset.
    input_share = np.minimum(input_old.stay_counts / np.maximum(old_stay_counts, 1), 1)
    renewed = np.minimum.reduce([old_weights, new_weights, input_old.weights, input_new.weights]) * input_share
    change = new_weights - old_weights
    is_written = differs | (migrated.weights > 0)
    return (
        pairs.scale_votes(old.draws, old.is_counted, input_old.weights, renewed + np.maximum(-change, 0)),
        pairs.scale_votes(new.draws, new.is_counted, input_new.weights, renewed + np.maximum(change, 0)),
        VisitorEntries(digests[is_written], new_weights[is_written], new_stay_counts[is_written]),
    )


def update_visitors(ledger: Ledger, updates: Sequence[VisitorEntries]) -> Ledger:
    """Return `ledger` with `updates` in place of its entries with the same digests."""
    stored = VisitorEntries(ledger.visitors, ledger.visitor_weights, ledger.visitor_stay_counts)
    digests, weights, stay_counts = map(np.concatenate, zip(*updates, stored, strict=True))
    _, indices = np.unique(digests, return_index=True)  # of each first occurrence
    indices = indices[stay_counts[indices] > 0]
    return replace(
        ledger,
        visitors=digests[indices],
        visitor_weights=weights[indices].astype(np.uint8),
        visitor_stay_counts=stay_counts[indices].astype(np.int32),
    )


def _lookup_visitors(ledger: Ledger, digests: Ints) -> _PairCounts:
    """Return the stored counts of the pairs with `digests`, and zeros for a pair that is not in `ledger`."""
    indices = ledger.visitors.searchsorted(digests)
    is_stored = ledger.visitors.searchsorted(digests, "right") > indices
    stored = _PairCounts(np.zeros(len(digests), np.int64), np.zeros(len(digests), np.int64))
    stored.weights[is_stored] = ledger.visitor_weights[indices[is_stored]]
    stored.stay_counts[is_stored] = ledger.visitor_stay_counts[indices[is_stored]]
    return stored
