"""The fix: the part of a ping that the detector uses, packed into 16 bytes.

Time is divided into slots of SLOT_MS, and the detector reads one fix per slot: the minimum by the fields of FIX, in
order. The choice therefore depends neither on the order in which pings arrive nor on duplicates.
"""

from typing import Any

import numpy as np

from poiformer.utils.jit import formula

SLOT_MS = 30_000
_MAX_FINE_ACCURACY_DM = 500  # a fix with a larger accuracy radius is coarse, and sorts after the others of its slot
FIX = np.dtype([("rank", "<i8"), ("lat_e7", "<i4"), ("lon_e7", "<i4")])


@formula
def encode_rank(time_ms: Any, accuracy_dm: Any) -> Any:
    """Pack a fix's time and accuracy into its sort key. `accuracy_dm` is in decimetres, and 0 if unknown.

    From the highest bit down, the key holds the slot, a coarse flag (1 bit), the time within the slot (15 bits) and
    `accuracy_dm` (16 bits).
    """
    # Arithmetic replaces a comparison here, so that the arguments can also be Polars expressions.
    is_coarse = (accuracy_dm + 2**16 - 1 - _MAX_FINE_ACCURACY_DM) // 2**16
    return time_ms // SLOT_MS * 2**32 + is_coarse * 2**31 + time_ms % SLOT_MS * 2**16 + accuracy_dm


@formula
def decode_slot(rank: Any) -> Any:
    return rank // 2**32


@formula
def decode_time_ms(rank: Any) -> Any:
    return decode_slot(rank) * SLOT_MS + rank // 2**16 % 2**15


@formula
def decode_accuracy_m(rank: Any) -> Any:
    return rank % 2**16 / 10
