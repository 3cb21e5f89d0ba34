"""Pair features that are looked up in the per-POI tables, on the network's device. Each returns the shape (pairs,)."""

from collections.abc import Mapping
from typing import Any

from poiformer.backends import Tensor, get_backend
from poiformer.features.definitions.feature import Feature, Signal
from poiformer.priors.kde import HOURS_PER_DAY
from poiformer.priors.profiles import ProfileColumn

TIME_FEATURES = ("hour", "weekday", "has_departure", "log_dwell")  # the stay features that the lookups read
_MAX_DWELL_Z_SCORE = 5


class LookupInputs[T: Tensor = Any]:
    """The table rows of each pair's POI, and the time features of its stay."""

    def __init__(self, profile: T, log_kde: T, stay: Mapping[str, T]) -> None:
        self.profile = profile  # (pairs, profile columns), see ProfileColumn
        self.log_kde = log_kde  # (pairs, HOURS_PER_DAY + 1); the last column is for the whole day
        self.stay = stay  # (pairs,) for each of TIME_FEATURES
        self.backend = get_backend(profile)
        self._hour = self.backend.as_index(stay["hour"])
        self._next_hour = self.backend.where(self._hour < HOURS_PER_DAY - 1, self._hour + 1, 0)
        self._next_hour_weight = stay["hour"] - self.backend.as_float(self._hour)
        self.arrival_log_kde = self.interpolate_hourly(log_kde, 0)

    def interpolate_hourly(self, table: T, midnight_column: int) -> T:
        """Interpolate linearly between the two hourly columns of `table` that enclose the stay's arrival."""
        before = self.backend.as_float(self.backend.gather_columns(table, midnight_column + self._hour))
        after = self.backend.as_float(self.backend.gather_columns(table, midnight_column + self._next_hour))
        return before + (after - before) * self._next_hour_weight


def _make_profile_feature(column: ProfileColumn, signal: Signal) -> Feature[LookupInputs]:
    return Feature(lambda inputs: inputs.profile[:, column], signal)


def _compute_dwell_precision[T: Tensor](inputs: LookupInputs[T]) -> T:
    return inputs.profile[:, ProfileColumn.DWELL_PRECISION] * inputs.stay["has_departure"]


def _compute_dwell_misfit[T: Tensor](inputs: LookupInputs[T]) -> T:
    """Return the absolute z-score of the stay's log dwell under the POI's profile."""
    deviation = inputs.stay["log_dwell"] - inputs.profile[:, ProfileColumn.DWELL_MEAN]
    return inputs.backend.abs(deviation * _compute_dwell_precision(inputs)).clip(0, _MAX_DWELL_Z_SCORE)


def _compute_log_hour_ratio[T: Tensor](inputs: LookupInputs[T]) -> T:
    return inputs.interpolate_hourly(inputs.profile, ProfileColumn.FIRST_HOUR.value)


def _get_log_weekday_ratio[T: Tensor](inputs: LookupInputs[T]) -> T:
    column = ProfileColumn.FIRST_WEEKDAY.value + inputs.backend.as_index(inputs.stay["weekday"])
    return inputs.backend.gather_columns(inputs.profile, column)


LOOKUP_FEATURES: dict[str, Feature[LookupInputs]] = {
    "log_visits": _make_profile_feature(ProfileColumn.LOG_VISITS, "popularity"),
    "log_visitors": _make_profile_feature(ProfileColumn.LOG_VISITORS, "popularity"),
    "log_category_visits": _make_profile_feature(ProfileColumn.LOG_CATEGORY_VISITS, "popularity"),
    "dwell_misfit": Feature(_compute_dwell_misfit, "time"),
    "dwell_precision": Feature(_compute_dwell_precision, "time"),
    "log_hour_ratio": Feature(_compute_log_hour_ratio, "time"),
    "log_weekday_ratio": Feature(_get_log_weekday_ratio, "time"),
    "log_kde": Feature(lambda inputs: inputs.arrival_log_kde, "KDE"),
    # The density at the arrival, relative to the mean over the day.
    "log_kde_hour": Feature(lambda inputs: inputs.arrival_log_kde - inputs.log_kde[:, HOURS_PER_DAY], "KDE"),
}
