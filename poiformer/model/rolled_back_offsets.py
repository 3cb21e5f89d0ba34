"""The topic offsets whose refresh was rolled back. `refresh --broker` must not count them again.

They are stored in a file beside the manifest, so that a restored model keeps its version.
"""

from pathlib import Path

import msgspec

from poiformer.errors import CorruptModelError
from poiformer.model.manifest import Manifest
from poiformer.utils.atomic_write import open_replacement

_ROLLED_BACK_FILE = "rolled-back.json"


class RolledBackRange(msgspec.Struct, frozen=True):
    """Stored by field name."""

    model_version: str  # of the model that was rolled back
    topic_id: int
    partition: int
    start: int
    stop: int  # exclusive


def read_rolled_back_ranges(directory: Path) -> list[RolledBackRange]:
    path = directory / _ROLLED_BACK_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[RolledBackRange]) if path.exists() else []
    except msgspec.DecodeError as error:
        raise CorruptModelError(f"{path} is corrupt: {error}; restore or delete it") from None


def record_rollback(directory: Path, replaced: Manifest, restored: Manifest) -> None:
    """Add the offsets that only `replaced` has consumed, and remove those of an earlier rollback of `restored`."""
    ranges = [
        offset_range
        for offset_range in read_rolled_back_ranges(directory)
        if offset_range.model_version != restored.model_version
    ]
    for topic_id, stop_by_partition in replaced.settings.consumed_offsets.items():
        for partition, stop in stop_by_partition.items():
            start = restored.settings.consumed_offsets.get(topic_id, {}).get(partition, 0)
            if start < stop:
                ranges.append(RolledBackRange(replaced.model_version, topic_id, partition, start, stop))
    if ranges:
        with open_replacement(directory / _ROLLED_BACK_FILE) as file:
            file.write(msgspec.json.format(msgspec.json.encode(ranges)))
    else:
        (directory / _ROLLED_BACK_FILE).unlink(missing_ok=True)
