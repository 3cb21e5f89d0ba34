"""The output record and its revision number.

The class names and docstrings are part of the published schemas in docs/schemas/.
"""

from datetime import date, datetime
from typing import Any, Literal

import msgspec

SCHEMA_VERSION = 1
# Consumers may hold revisions from earlier releases, which added a journal offset to a multiple of 2^45 no greater than
# this one. Clock-based revisions exceed all of those. They stay below 2^53, up to which JSON parsers keep integers
# exact, until the year 2527.
_BASE_REVISION = 255 << 45
Status = Literal["provisional", "final"]
Outcome = Literal["poi", "no_poi"]
Role = Literal["home", "work", "passing"]


class Candidate(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    poi_id: str
    probability: float


class Visit(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The answer for one stay. Keep the highest revision per user_id and stay_id."""

    schema_version: int
    user_id: str
    stay_id: str | None
    revision: int
    status: Literal["provisional", "final", "deleted", "erased"]
    arrival: datetime | None = None
    departure: datetime | None = None
    timezone: str | None = None
    local_date: date | None = None
    outcome: Outcome | None = None
    poi_id: str | None = None
    poi_name: str | None = None
    categories: list[str] | None = None
    probability: float | None = None
    no_poi_probability: float | None = None
    confirmed: bool | None = None
    candidates: list[Candidate] | None = None
    model_version: str | None = None
    parent_poi_id: str | None = None
    brand: str | None = None
    role: Role | None = None


def compute_revision(clock_ms: Any, is_final: Any) -> Any:
    """Return the revision of one visit, or an array of revisions if the arguments are arrays.

    `clock_ms` is the time at which a worker ingested the stay's last change, or at which a batch run started.
    """
    return _BASE_REVISION + 2 * clock_ms + is_final


def build_notice(user_id: str, stay_id: str | None, clock_ms: int) -> Visit:
    """Return the visit that announces the withdrawal of `stay_id`, or the user's erasure if `stay_id` is None."""
    status: Literal["deleted", "erased"] = "erased" if stay_id is None else "deleted"
    return Visit(SCHEMA_VERSION, user_id, stay_id, compute_revision(clock_ms, is_final=True), status)
