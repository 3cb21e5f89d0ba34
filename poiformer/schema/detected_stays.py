"""The identity of a stay that was detected in pings. Its `stay_id` is `p` and the time of its first fix in epoch ms."""

import math
import re

from poiformer.schema.earth import METRES_PER_DEGREE

DETECTED_ID_PATTERN = r"^p([0-9]{12,13})$"
_match_detected_id = re.compile(DETECTED_ID_PATTERN).fullmatch
_MAX_CENTRE_SHIFT_M = 60.0  # additional fixes move the centre of a stay by less than this


def format_detected_id(first_fix_ms: int) -> str:
    return f"p{first_fix_ms}"


def parse_first_fix_ms(stay_id: str) -> int:
    """Return the epoch ms encoded in `stay_id`, or 0 if it is not the id of a detected stay."""
    match = _match_detected_id(stay_id)
    return int(match[1]) if match else 0


def is_same_location(first_e7: tuple[int, ...], second_e7: tuple[int, ...]) -> bool:
    """Return whether two positions, each a latitude and a longitude in 1e-7 degrees, can belong to one stay."""
    north_deg = (first_e7[0] - second_e7[0]) / 1e7
    east_deg = math.remainder((first_e7[1] - second_e7[1]) / 1e7, 360) * math.cos(math.radians(first_e7[0] / 1e7))
    return METRES_PER_DEGREE * math.hypot(north_deg, east_deg) <= _MAX_CENTRE_SHIFT_M
