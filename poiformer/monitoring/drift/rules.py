"""The drift rules: compare a feed's signals with those of the training stays, or with defaults, and report faults."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from poiformer.catalogue.coverage import COVERAGE_RADIUS_M
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.inference.predictor import Predictor
from poiformer.model.artifact import ModelSettings
from poiformer.model.feed_profile import FeedProfile, SignalEstimate
from poiformer.monitoring.drift.signals import NEAR_POI_RADIUS_M, REMOTE_RADIUS_M, measure_feed
from poiformer.monitoring.drift.spatial_shift import SpatialShift, estimate_spatial_shift
from poiformer.monitoring.drift.time_shift import TimeShift, estimate_time_shift
from poiformer.utils.arrays import Bools

WarningCode = Literal[
    "shared_id",
    "outside_catalogue",
    "rounded",
    "shifted",
    "noisy",
    "wrong_clock",
    "wrong_dwell",
    "wrong_accuracy",
    "nights_in_shops",
]
_Z_THRESHOLD = 3.5  # a difference is significant above this many standard errors
_COMPASS_POINTS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")


@dataclass(frozen=True)
class FeedWarning:
    """A probable fault in the feed. `evaluate --json` prints these fields."""

    code: WarningCode | Literal["inaccurate_catalogue"]
    message: str


class DriftReport(NamedTuple):
    profile: FeedProfile
    warnings: list[FeedWarning]  # at most one for each code
    spatial_shift: SpatialShift | None
    time_shift: TimeShift | None


def detect_drift(predictor: Predictor, stays: LabelledStays, eval_mask: Bools) -> DriftReport:
    """Check the stays in `eval_mask` against the model's training profile or, if it has none, against defaults."""
    training_profile = predictor.artifact.settings.feed_profile
    feed = measure_feed(predictor, stays, eval_mask)
    spatial_shift = None
    if "near_poi" in feed.profile.signals:
        spatial_shift = estimate_spatial_shift(predictor.artifact, stays, feed.sample_indices)
    time_shift = estimate_time_shift(stays, feed.measured_mask, training_profile)

    signals = _SignalComparison(feed.profile, training_profile)
    warnings = [
        *_check_user_ids(signals),
        *_check_coverage(signals),
        *_check_nights(signals),
        *_check_positions(signals, spatial_shift),
        *_check_accuracy(signals),
        *_check_clock(signals, time_shift),
        *_check_dwell(signals),
    ]
    if any(warning.code == "wrong_dwell" for warning in warnings) or signals["at_midnight"] > 0.3:
        # Wrong times make any user appear to be in two places at once.
        warnings = [warning for warning in warnings if warning.code != "shared_id"]
    return DriftReport(feed.profile, warnings, spatial_shift, time_shift)


def check_catalogue(settings: ModelSettings) -> list[FeedWarning]:
    """Return a warning if training found the POIs' positions to be inaccurate. It does not depend on later stays."""
    if settings.catalogue_error_m is None:
        return []
    message = (
        f"The points where many users' stays coincide do not match the POIs' positions, which may be "
        f"{settings.catalogue_error_m:.0f} m off along each axis. Neighbouring POIs cannot be told apart, so the "
        "model lowers its probabilities. Use a better catalogue, or label a few stays at each POI and train again."
    )
    return [FeedWarning("inaccurate_catalogue", message)]


class _SignalComparison:
    """A feed's signals and their training values. A missing signal is NaN, so every comparison with it is false."""

    def __init__(self, feed: FeedProfile, training: FeedProfile | None) -> None:
        self._feed = feed.signals
        self._training = training.signals if training else {}
        self.has_training_profile = bool(training and training.hourly_shares)

    def __getitem__(self, name: str) -> float:
        return self._feed[name].mean if name in self._feed else math.nan

    def get_training_mean(self, name: str, default: float = math.nan) -> float:
        return self._training[name].mean if name in self._training else default

    def compute_change(self, name: str, default_baseline: float = math.nan) -> float:
        """Return the feed's mean minus the training mean, or minus `default_baseline`; 0 if it is not significant."""
        current = self._feed.get(name)
        if current is None:
            return 0
        baseline = self._training.get(name, SignalEstimate(default_baseline, 0))
        change = current.mean - baseline.mean
        return change if abs(change) > _Z_THRESHOLD * math.hypot(current.standard_error, baseline.standard_error) else 0

    def format_share(self, name: str) -> str:
        training_share = f" (in training, {self.get_training_mean(name):.0%})" if name in self._training else ""
        return f"{self[name]:.0%}{training_share}"


def _check_user_ids(signals: _SignalComparison) -> Iterator[FeedWarning]:
    if signals["shared_ids"] >= 0.02:
        yield FeedWarning(
            "shared_id",
            f"{signals['shared_ids']:.0%} of the stays belong to users who are often in two places at once. One "
            "user_id is probably shared by many devices, such as a default value or a zeroed advertising id: exclude "
            "those ids.",
        )


def _check_coverage(signals: _SignalComparison) -> Iterator[FeedWarning]:
    if signals["outside"] > 0.1 + signals.get_training_mean("outside", 0):
        yield FeedWarning(
            "outside_catalogue",
            f"{signals.format_share('outside')} of the stays lie over {COVERAGE_RADIUS_M // 1000} km from every POI. "
            "The catalogue does not cover the area of these users, or the coordinates are not WGS84 degrees.",
        )
    elif signals.compute_change("remote", 0.4) > 0.12:
        yield FeedWarning(
            "outside_catalogue",
            f"{signals.format_share('remote')} of the stays have no POI within {REMOTE_RADIUS_M} m. The catalogue "
            "probably lacks a part of the area.",
        )


def _check_nights(signals: _SignalComparison) -> Iterator[FeedWarning]:
    if signals.compute_change("nights_in_shops", 0.1) > 0.1 or signals["nights_in_shops"] > 0.4:
        yield FeedWarning(
            "nights_in_shops",
            f"{signals.format_share('nights_in_shops')} of the nights are attributed to shops, restaurants and similar "
            "POIs. The times or the positions may be wrong, or the model has not learned that there are homes among "
            "these POIs: train it on these stays.",
        )


def _check_positions(signals: _SignalComparison, shift: SpatialShift | None) -> Iterator[FeedWarning]:
    """Check for rounding, noise and shift. Rounding suppresses the other two, since it can mimic both."""
    if signals.compute_change("on_grid", 0) > 0.2 or signals.compute_change("repeated", 0.25) > 0.2:
        if signals["on_grid"] > 0.2:
            evidence = f"{signals.format_share('on_grid')} have four decimals or fewer"
        else:
            evidence = f"{signals.format_share('repeated')} repeat an earlier one exactly"
        yield FeedWarning(
            "rounded",
            f"Positions look rounded: {evidence}. They were truncated, or snapped to a grid or to each user's "
            "locations: send them as measured.",
        )
        return

    has_training_profile = signals.has_training_profile
    noise_ratio = math.exp(signals.compute_change("log_return_m"))
    # The user's other locations bound the return distance, so it grows less if it is already large.
    is_noisy = noise_ratio > (1.15 if signals.get_training_mean("log_return_m") > math.log(40) else 1.35)
    is_noisy |= not has_training_profile and signals["log_return_m"] > math.log(65)
    if is_noisy:
        comparison = f", {noise_ratio:.1f} times as far as in training" if has_training_profile else ""
        yield FeedWarning(
            "noisy",
            f"Positions are noisy: a return to a location lies about {math.exp(signals['log_return_m']):.0f} m from "
            f"the earlier stay there{comparison}. They may come from another source, such as cell towers or single "
            "fixes: train on stays from that source.",
        )

    shift_m = math.hypot(shift.east_m, shift.north_m) if shift else 0
    if shift and shift_m >= 15 and shift.gain > 0.15 and shift.z_score > 4.5:
        direction = _COMPASS_POINTS[round(math.atan2(shift.east_m, shift.north_m) / (math.pi / 4)) % 8]
        yield FeedWarning(
            "shifted",
            f"Stays lie about {shift_m:.0f} m {direction} of the catalogue's POIs. The stays or the POIs probably use "
            "another datum, such as China's GCJ-02, or were offset for privacy: both must be WGS84.",
        )
    elif not (is_noisy or signals["outside"] > 0.3):
        decrease = -signals.compute_change("near_poi", 0.05)
        if decrease > (signals.get_training_mean("near_poi") / 2 if has_training_profile else 0.03):
            frequency = "far less often than in training" if has_training_profile else "no more often than by chance"
            yield FeedWarning(
                "shifted",
                f"Stays are not aligned with the catalogue: they lie within {NEAR_POI_RADIUS_M} m of a POI "
                f"{frequency}. Positions may be shifted or randomized, or the catalogue may lack the POIs that these "
                "users visit.",
            )


def _check_accuracy(signals: _SignalComparison) -> Iterator[FeedWarning]:
    log_ratio = signals.compute_change("log_accuracy_m")
    if abs(log_ratio) > math.log(2):
        yield FeedWarning(
            "wrong_accuracy",
            f"accuracy_m is about {math.exp(log_ratio):.2g} times what it was in training. Its unit or its source has "
            "probably changed: it must be the radius in metres that contains 68% of fixes.",
        )


def _check_clock(signals: _SignalComparison, shift: TimeShift | None) -> Iterator[FeedWarning]:
    if signals.compute_change("at_midnight", 0) > 0.3:
        yield FeedWarning(
            "wrong_clock",
            f"{signals.format_share('at_midnight')} of the stays begin exactly at midnight. Timestamps were probably "
            "truncated to dates.",
        )
    elif shift and abs(shift.lag_h) > _compute_lag_threshold_h(shift, signals.has_training_profile):
        direction = "later" if shift.lag_h > 0 else "earlier"
        baseline = "in training" if signals.has_training_profile else "is usual"
        yield FeedWarning(
            "wrong_clock",
            f"The daily pattern of arrivals is about {abs(shift.lag_h):.0f} h {direction} than {baseline}. Local times "
            "were probably written as UTC, or read in the wrong time zone: check the UTC offsets and --timezone.",
        )


def _compute_lag_threshold_h(shift: TimeShift, has_training_profile: bool) -> float:
    """Return the lag above which to warn. It is higher against the default pattern, and for a feed of a few days."""
    if not has_training_profile:
        min_lag_h = 3.0
    elif shift.span_days >= 6:
        min_lag_h = 0.8
    else:
        min_lag_h = 1.8
    return max(_Z_THRESHOLD * shift.standard_error_h, min_lag_h)


def _check_dwell(signals: _SignalComparison) -> Iterator[FeedWarning]:
    log_ratio = signals.compute_change("log_dwell_h")
    if signals.compute_change("has_departure") < -0.5:
        yield FeedWarning(
            "wrong_dwell",
            f"Only {signals.format_share('has_departure')} of the stays have a departure. Its field was probably "
            "renamed or dropped: see --column.",
        )
    elif abs(log_ratio) > math.log(2.5) or abs(signals["log_dwell_h"] + 0.3) > 3:
        typical_dwell_min = 60 * (math.exp(signals["log_dwell_h"]) - 0.02)
        comparison = f", {math.exp(log_ratio):.2g} times as long as in training" if log_ratio else ""
        yield FeedWarning(
            "wrong_dwell",
            f"A typical stay lasts {typical_dwell_min:,.1f} minutes{comparison}. The duration may be in a unit other "
            "than minutes, or the stay detector may have changed.",
        )
