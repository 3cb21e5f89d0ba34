"""Keyed digests of the stays and visitors that a model has counted. Only a refresh reads them."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from poiformer.model.digest_key import DigestKey
from poiformer.utils.arrays import Ints

TAG_MASK = 0xFFFF


def _create_empty_array() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Ledger:
    """A stay's entry is its digest XOR a tag; see `poiformer.training.fingerprints`. Entries and digests are sorted."""

    key_id: str | None = None  # None if the ledger is empty or its digests are unkeyed
    stays: Ints = field(default_factory=_create_empty_array)
    # The entries of the stays that were counted without recording their `visitors`; see `migrate_ledger`.
    migrated_stays: Ints = field(default_factory=_create_empty_array)
    visitors: Ints = field(default_factory=_create_empty_array)  # a digest of each counted (user, POI) pair
    visitor_weights: Ints = field(default_factory=_create_empty_array)  # the number of draws with that pair
    visitor_stay_counts: Ints = field(default_factory=_create_empty_array)  # the pair's stays, summed over draws
    removed_poi_keys: Ints = field(default_factory=_create_empty_array)  # one for each removal from the catalogue

    @property
    def has_unkeyed_digests(self) -> bool:
        """Loading a model does not read the key file, so a migrated ledger is unkeyed until `bind_key` is called."""
        return self.key_id is None and len(self.migrated_stays) > 0

    def bind_key(self, key: DigestKey) -> Self:
        """Return the ledger under `key`, with any unkeyed entries converted. A keyed ledger is returned unchanged."""
        if self.key_id is not None:
            return self
        return replace(self, key_id=key.key_id, migrated_stays=np.sort(apply_key(self.migrated_stays, key)))


def apply_key(fingerprints: Ints, key: DigestKey) -> Ints:
    """Return the keyed digest of each fingerprint's high 48 bits, XOR its low 16 bits.

    So apply_key(fingerprint ^ tag) == apply_key(fingerprint) ^ tag, and unkeyed entries convert without their stays.
    """
    high_bits = (fingerprints & ~TAG_MASK).astype("<i8").tobytes()
    messages = (high_bits[start : start + 8] for start in range(0, len(high_bits), 8))
    return key.compute_digests(messages, b"stay") ^ (fingerprints & TAG_MASK)
