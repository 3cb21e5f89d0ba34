"""Detects advertising ids that occur in both upper and lower case, as they do in feeds that merge several sources."""

import logging

import polars as pl

log = logging.getLogger(__name__)

_UUID_PATTERN = r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
_UUID_LENGTH = 36
_MAX_TRACKED_IDS = 2_000_000  # bounds the memory


class IdCaseCheck:
    def __init__(self) -> None:
        self._uuids = pl.Series(dtype=pl.String)
        self._distinct_count = 0  # of `_uuids` when it was last deduplicated

    def add(self, user_ids: pl.Series) -> None:
        candidates = user_ids.filter(user_ids.str.len_bytes() == _UUID_LENGTH)
        if len(candidates) and self._distinct_count < _MAX_TRACKED_IDS:
            self._uuids.append(candidates.unique())
            if len(self._uuids) > 2 * self._distinct_count:
                self._uuids = self._uuids.unique()
                self._distinct_count = len(self._uuids)

    def warn(self, source_name: str) -> None:
        if not self._distinct_count:
            return
        uuids = self._uuids.filter(self._uuids.str.contains(_UUID_PATTERN)).unique()
        if duplicate_count := len(uuids) - uuids.str.to_lowercase().n_unique():
            message = (
                "%s: %s user ids occur in both upper and lower case, and each spelling counts as a separate user. "
                "Convert the UUIDs to one case"
            )
            log.warning(message, source_name, f"{duplicate_count:,}")
