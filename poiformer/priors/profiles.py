"""POI profiles: the number of visitors, the distribution of visits by hour and weekday, and the dwell."""

from enum import IntEnum, auto

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.priors.categories import UNKNOWN_CATEGORY, Categories, get_category_sets
from poiformer.priors.counts import (
    DWELL_WEIGHT_COLUMN,
    HOUR_COLUMNS,
    LOG_DWELL_COLUMN,
    LOG_DWELL_SQUARED_COLUMN,
    SUM_COLUMN_COUNT,
    VISITORS_COLUMN,
    WEEKDAY_COLUMNS,
    VisitCounts,
)
from poiformer.priors.kde import HOURS_PER_DAY, smooth_hours
from poiformer.priors.local_time import DAYS_PER_WEEK
from poiformer.utils.arrays import Floats

_CATEGORY_PRIOR_VISITORS = 20.0
_POI_PRIOR_VISITORS = 4.0
_MIN_LOG_DWELL_VARIANCE = 0.05

# The columns of a visit pattern: the shares by hour and by weekday, then the mean and the mean square of log dwell.
_SHARE_COLUMNS = slice(HOURS_PER_DAY + DAYS_PER_WEEK)
_DWELL_MOMENT_COLUMNS = slice(HOURS_PER_DAY + DAYS_PER_WEEK, None)
_UNIFORM_PATTERN = np.array(
    [[*[1 / HOURS_PER_DAY] * HOURS_PER_DAY, *[1 / DAYS_PER_WEEK] * DAYS_PER_WEEK, 0, 1]], np.float32
)


class ProfileColumn(IntEnum):
    """The columns of a profile, in the order in which a model stores them."""

    LOG_VISITS = 0
    LOG_VISITORS = auto()
    LOG_CATEGORY_VISITS = auto()  # the visits of an average POI with the same categories
    DWELL_MEAN = auto()  # of log dwell
    DWELL_PRECISION = auto()  # 1 / standard deviation of log dwell
    FIRST_HOUR = 5  # for each hour, log(share of this profile's visits / share of all visits)
    FIRST_WEEKDAY = FIRST_HOUR + HOURS_PER_DAY  # the same for each weekday


def build_profiles(catalogue: Catalogue, categories: Categories, counts: VisitCounts) -> Floats:
    """Return one profile for each category set, followed by one for each of `counts.pois`."""
    by_poi = counts.by_poi
    sets = get_category_sets(catalogue, counts.pois)
    by_set = np.zeros((categories.set_count, SUM_COLUMN_COUNT), np.float32)
    np.add.at(by_set, sets, by_poi)
    by_category = categories.sum_by_category(by_set) + counts.pooled
    poi_counts = categories.sum_by_category(np.bincount(get_category_sets(catalogue), minlength=len(by_set)))
    mean_visits = categories.average_by_set(by_category[:, HOUR_COLUMNS].sum(axis=1) / (poi_counts + 1))

    # Every POI is a member of UNKNOWN_CATEGORY, so that row holds the sums over all POIs.
    overall_pattern = _estimate_patterns(by_category[UNKNOWN_CATEGORY, None], _UNIFORM_PATTERN, 1.0)
    set_patterns = categories.average_by_set(_estimate_patterns(by_category, overall_pattern, _CATEGORY_PRIOR_VISITORS))
    patterns = np.concatenate([set_patterns, _estimate_patterns(by_poi, set_patterns[sets], _POI_PRIOR_VISITORS)])
    dwell_mean, dwell_mean_square = patterns[:, _DWELL_MOMENT_COLUMNS].T
    dwell_variance = np.maximum(dwell_mean_square - dwell_mean**2, _MIN_LOG_DWELL_VARIANCE)
    sums = np.concatenate([np.zeros_like(by_set), by_poi])
    visits = np.maximum(sums[:, HOUR_COLUMNS].sum(axis=1), sums[:, VISITORS_COLUMN])

    profiles = np.empty((len(sums), ProfileColumn.FIRST_WEEKDAY + DAYS_PER_WEEK), np.float32)
    profiles[:, ProfileColumn.LOG_VISITS] = np.log(0.2 + visits)
    profiles[:, ProfileColumn.LOG_VISITORS] = np.log(0.2 + sums[:, VISITORS_COLUMN])
    profiles[:, ProfileColumn.LOG_CATEGORY_VISITS] = np.log(0.1 + np.concatenate([mean_visits, mean_visits[sets]]))
    profiles[:, ProfileColumn.DWELL_MEAN] = dwell_mean
    profiles[:, ProfileColumn.DWELL_PRECISION] = dwell_variance**-0.5
    profiles[:, ProfileColumn.FIRST_HOUR :] = np.log(patterns[:, _SHARE_COLUMNS] / overall_pattern[:, _SHARE_COLUMNS])
    return profiles


def _estimate_patterns(sums: Floats, prior: Floats, prior_visitors: float) -> Floats:
    """Return the visit pattern of each row of `sums`, shrunk towards the pattern `prior`:

    (evidence × observed + prior_visitors × prior) / (evidence + prior_visitors)
    """
    visits = sums[:, HOUR_COLUMNS].sum(axis=1, keepdims=True)
    # The geometric mean counts a repeat visit as some evidence, but less than a new visitor.
    evidence = np.sqrt(visits * sums[:, VISITORS_COLUMN, None])
    counts = np.column_stack([smooth_hours(sums[:, HOUR_COLUMNS], 1.0), sums[:, WEEKDAY_COLUMNS]])
    share_sums = counts * evidence / (visits + 1e-9) + prior_visitors * prior[:, _SHARE_COLUMNS]
    observed_dwell_sums = sums[:, LOG_DWELL_COLUMN : LOG_DWELL_SQUARED_COLUMN + 1]
    dwell_sums = observed_dwell_sums + prior_visitors * prior[:, _DWELL_MOMENT_COLUMNS]
    return np.column_stack(
        [share_sums / (evidence + prior_visitors), dwell_sums / (sums[:, DWELL_WEIGHT_COLUMN, None] + prior_visitors)]
    )
