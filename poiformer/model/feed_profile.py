"""Summary statistics of a feed of stays. A manifest stores those of the training stays, for drift detection."""

import msgspec


class SignalEstimate(msgspec.Struct, frozen=True):
    mean: float
    standard_error: float = msgspec.field(name="error")  # with each user as one observation


class FeedProfile(msgspec.Struct, frozen=True):
    # By signal name; see `poiformer.monitoring.drift.signals`. A signal that cannot be measured is absent.
    signals: dict[str, SignalEstimate]
    # (2, 24): each local hour's share of the arrivals on weekdays, and at weekends. Empty if there are too few stays.
    hourly_shares: tuple[tuple[float, ...], ...] = msgspec.field(name="hours")
