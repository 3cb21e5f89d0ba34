"""The ledger entries by which a model recognizes the stays that it has counted.

An entry has eight bytes: the keyed digest of the stay's fingerprint, XOR a 16-bit tag that records how the stay was
counted. A refresh can therefore subtract a stay again, or recount it under a new label.
"""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from poiformer.catalogue.catalogue import Catalogue
from poiformer.inference.labelled_stays import NO_POI_LABEL, LabelledStays
from poiformer.model.ledger import TAG_MASK
from poiformer.utils.arrays import Bools, Ints

NOT_IN_LEDGER = -1  # in place of a tag
UNTAGGED = 0  # the tag of every stay that was counted before model format 5

# Any other tag is a label tag in the low 15 bits, and one flag.
LABEL_MASK = 0x7FFF
HAS_DEPARTURE_FLAG = 0x8000
UNLABELLED_TAG = 1
_NO_POI_TAG = 2
_FIRST_POI_TAG = 3  # a POI's tag is a hash of its key, from this value up


class FingerprintedStays(NamedTuple):
    """Stays to count in a model's statistics, with what the ledger needs to count each once."""

    stays: LabelledStays
    user_ids: Sequence[str]  # indexed by `stays.user_index`
    fingerprints: Ints
    is_current: Bools  # False for a stay that has been withdrawn, erased or replaced
    may_be_new: Bools  # False for a stay that an earlier refresh has read

    @classmethod
    def from_frame(cls, stays: LabelledStays, frame: pl.DataFrame) -> Self:
        """Treat all `stays` as current and possibly new. `frame` has their records, in the same order."""
        all_true = np.ones(frame.height, bool)
        user_ids = frame["user_id"].unique(maintain_order=True).to_list()
        return cls(stays, user_ids, compute_fingerprints(frame), all_true, all_true)

    def compute_tags(self, catalogue: Catalogue) -> Ints:
        has_departure = self.stays.rows["departure_ms"] > 0
        tags: Ints = compute_label_tags(catalogue, self.stays.labels) + HAS_DEPARTURE_FLAG * has_departure
        return tags


def compute_fingerprints(stays: pl.DataFrame) -> Ints:
    """Return a digest of each stay's user, arrival and position. It is unkeyed: store it only through `apply_key`."""
    position_e7 = (pl.col("lat", "lon") * 1e7).round().cast(pl.Int64)
    messages = stays.select(pl.concat_str("user_id", "arrival_ms", position_e7, separator="\0").cast(pl.Binary))
    digests = [blake2b(message, digest_size=8).digest() for message in messages.to_series()]
    return np.frombuffer(b"".join(digests), "<i8")


def compute_label_tags(catalogue: Catalogue, labels: Ints) -> Ints:
    """Return the bits under LABEL_MASK for `labels`, an array of any shape."""
    poi_tags = _FIRST_POI_TAG + catalogue.arrays.detail["key"][labels.clip(0)] % (LABEL_MASK - _FIRST_POI_TAG)
    return np.where(labels >= 0, poi_tags, np.where(labels == NO_POI_LABEL, _NO_POI_TAG, UNLABELLED_TAG))


def find_stored_tags(entries: Ints, digests: Ints) -> Ints:
    """Return the tag of each of `digests` in the sorted `entries`, or NOT_IN_LEDGER."""
    if not len(entries):
        return np.full(len(digests), NOT_IN_LEDGER)
    tags = entries[np.minimum(entries.searchsorted(digests & ~TAG_MASK), len(entries) - 1)] ^ digests
    return np.where(tags & ~TAG_MASK, NOT_IN_LEDGER, tags)
