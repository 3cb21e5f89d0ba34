"""Sufficient statistics of attributed stays. All POI statistics derive from these sums, and a refresh adds to them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.geo.coordinates import compute_offsets_m, to_xyz_m
from poiformer.priors.categories import NO_POI_SET, Categories, get_category_sets, get_label_category_sets
from poiformer.priors.kde import HOURS_PER_DAY, compute_hour_weights
from poiformer.priors.local_time import (
    DAYS_PER_WEEK,
    compute_log_dwell,
    get_dwell_ms,
    get_local_hour,
    get_local_weekday,
)
from poiformer.priors.time_prior import TIME_BIN_COUNT, count_time_bins, get_time_bin
from poiformer.schema.row_layout import get_lat_lon
from poiformer.utils.arrays import Bools, Floats, Ints, Structs

# The columns of `VisitCounts.by_poi`, in stored order. In the first two groups, each stay has a weight of 1.
HOUR_COLUMNS = slice(0, HOURS_PER_DAY)
WEEKDAY_COLUMNS = slice(HOURS_PER_DAY, HOURS_PER_DAY + DAYS_PER_WEEK)
# In the others, all stays of one visitor at the POI share a weight of 1.
VISITORS_COLUMN = WEEKDAY_COLUMNS.stop
DWELL_WEIGHT_COLUMN = VISITORS_COLUMN + 1  # the weight of the stays with a known dwell
LOG_DWELL_COLUMN = VISITORS_COLUMN + 2
LOG_DWELL_SQUARED_COLUMN = VISITORS_COLUMN + 3
EAST_M_COLUMN = VISITORS_COLUMN + 4  # the offset of the stays from the POI
NORTH_M_COLUMN = VISITORS_COLUMN + 5
SUM_COLUMN_COUNT = NORTH_M_COLUMN + 1

MIN_VISITORS = 3  # a sum over fewer visitors could describe an individual
_MAX_OFFSET_M = 300


@dataclass(frozen=True)
class VisitCounts:
    pois: Ints  # sorted indices of the POIs that have a visit
    by_poi: Floats  # (len(pois), SUM_COLUMN_COUNT)
    by_time_bin: Floats  # (categories, TIME_BIN_COUNT)
    pooled: Floats  # (categories, SUM_COLUMN_COUNT) the sums that `suppress_small_counts` removed from `by_poi`

    @classmethod
    def create_empty(cls, categories: Categories) -> Self:
        return cls(
            np.empty(0, np.int64),
            np.empty((0, SUM_COLUMN_COUNT), np.float32),
            np.zeros((len(categories), TIME_BIN_COUNT), np.float32),
            np.zeros((len(categories), SUM_COLUMN_COUNT), np.float32),
        )

    @classmethod
    def from_stays(
        cls,
        catalogue: Catalogue,
        categories: Categories,
        rows: Structs,
        user_index: Ints,
        label_draws: Ints,
        visitor_weights: Floats | None = None,
    ) -> Self:
        """Count the stays in `rows`, and average the counts over the draws.

        `label_draws` (draws, stays) holds equally likely labels for each stay: a POI index, or -1 for no POI.
        `visitor_weights` (draws, stays) scales the per-visitor sums. It is 0 for a visitor who was counted before.
        """
        pois = np.unique(label_draws[label_draws >= 0]).astype(np.int64)
        dwell_ms = get_dwell_ms(rows)
        log_dwell = compute_log_dwell(np.maximum(dwell_ms, 0))
        xyz_m = to_xyz_m(*get_lat_lon(rows))
        time_bins = get_time_bin(rows)
        previous_hour, next_hour, next_hour_weight = compute_hour_weights(get_local_hour(rows))
        weekday_column = WEEKDAY_COLUMNS.start + get_local_weekday(rows)

        sums = np.zeros(len(pois) * SUM_COLUMN_COUNT)
        by_set = np.zeros((categories.set_count, TIME_BIN_COUNT), np.float32)
        for draw_index, labels in enumerate(label_draws):
            by_set += count_time_bins(get_label_category_sets(catalogue, labels), time_bins, len(by_set))
            visits = np.flatnonzero(labels >= 0)
            poi_rows = np.searchsorted(pois, labels[visits])
            # A visitor's stays share a weight of 1, so that frequent visitors do not dominate dwell and offset.
            visitor_keys = user_index[visits] * len(pois) + poi_rows
            _, visitor_index, stay_counts = np.unique(visitor_keys, return_inverse=True, return_counts=True)
            visitor_weight = 1 if visitor_weights is None else visitor_weights[draw_index, visits]
            weight = visitor_weight / stay_counts[visitor_index]
            dwell_weight = weight * (dwell_ms[visits] >= 0)
            offsets_m = compute_offsets_m(catalogue.get_xyz_m(labels[visits]), xyz_m[visits])
            east_m, north_m = np.clip(offsets_m, -_MAX_OFFSET_M, _MAX_OFFSET_M).T
            for column, increment in (
                (previous_hour[visits], 1 - next_hour_weight[visits]),
                (next_hour[visits], next_hour_weight[visits]),
                (weekday_column[visits], 1.0),
                (VISITORS_COLUMN, weight),
                (DWELL_WEIGHT_COLUMN, dwell_weight),
                (LOG_DWELL_COLUMN, dwell_weight * log_dwell[visits]),
                (LOG_DWELL_SQUARED_COLUMN, dwell_weight * log_dwell[visits] ** 2),
                (EAST_M_COLUMN, weight * east_m),
                (NORTH_M_COLUMN, weight * north_m),
            ):
                np.add.at(sums, poi_rows * SUM_COLUMN_COUNT + column, increment)
        by_poi = (sums / len(label_draws)).astype(np.float32).reshape(-1, SUM_COLUMN_COUNT)
        by_time_bin = categories.sum_by_category(by_set) / len(label_draws)
        return cls(pois, by_poi, by_time_bin, cls.create_empty(categories).pooled)

    def __add__(self, other: Self) -> Self:
        pois = np.union1d(self.pois, other.pois)
        by_poi = np.zeros((len(pois), SUM_COLUMN_COUNT), np.float32)
        for operand in (self, other):
            by_poi[np.searchsorted(pois, operand.pois)] += operand.by_poi
        return type(self)(pois, by_poi, self.by_time_bin + other.by_time_bin, self.pooled + other.pooled)

    def replace_contribution(self, old: Self, new: Self) -> Self:
        """Return `self - old + new`. Counts are clipped at 0, since `old` only approximates what was added earlier."""
        delta = new + type(self)(old.pois, -old.by_poi, -old.by_time_bin, -old.pooled)
        is_changed = delta.by_poi.any(axis=1)
        total = self + type(self)(delta.pois[is_changed], delta.by_poi[is_changed], delta.by_time_bin, delta.pooled)
        for sums in (total.by_poi, total.pooled):
            sums[sums[:, DWELL_WEIGHT_COLUMN] <= 0, DWELL_WEIGHT_COLUMN:EAST_M_COLUMN] = 0
            sums[:, :LOG_DWELL_COLUMN].clip(0, out=sums[:, :LOG_DWELL_COLUMN])
        is_visited = total.by_poi[:, VISITORS_COLUMN] > 0
        return type(self)(total.pois[is_visited], total.by_poi[is_visited], total.by_time_bin.clip(0), total.pooled)

    def suppress_small_counts(
        self, catalogue: Catalogue, categories: Categories, distinct_visitors: Floats | None = None
    ) -> Self:
        """Return counts that a model may store: a POI with fewer than MIN_VISITORS keeps only its visitor count.

        Its other sums are pooled with those of the other suppressed POIs in its category set, if together they reach
        MIN_VISITORS. If the counts were made with `visitor_weights`, pass the actual number of people at each POI as
        `distinct_visitors` (POIs,).
        """
        sets = get_category_sets(catalogue, self.pois)
        visitors = self.by_poi[:, VISITORS_COLUMN] if distinct_visitors is None else distinct_visitors[self.pois]
        is_suppressed = is_below_min_visitors(visitors)
        by_poi = self.by_poi * ~is_suppressed[:, None]
        by_poi[:, VISITORS_COLUMN] = self.by_poi[:, VISITORS_COLUMN]

        pooled_by_set = np.zeros((categories.set_count, SUM_COLUMN_COUNT), np.float32)
        np.add.at(pooled_by_set, sets[is_suppressed], self.by_poi[is_suppressed])
        pooled_visitors = np.bincount(sets[is_suppressed], visitors[is_suppressed], categories.set_count)
        pooled_by_set[is_below_min_visitors(pooled_visitors)] = 0
        pooled_by_set[:, VISITORS_COLUMN] = 0
        pooled_by_set[:, EAST_M_COLUMN:] = 0

        category_visitors = categories.sum_by_category(np.bincount(sets, visitors, categories.set_count))
        is_rare_category = is_below_min_visitors(category_visitors)
        is_rare_category[NO_POI_SET] = False  # "no POI" is not a location, so it cannot identify anyone
        by_time_bin = self.by_time_bin * ~is_rare_category[:, None]
        return type(self)(self.pois, by_poi, by_time_bin, self.pooled + categories.sum_by_category(pooled_by_set))

    def count_untimed_visits(self) -> Floats:
        """Return, for each of `pois`, a lower bound on the number of visits whose hours were suppressed."""
        untimed: Floats = np.maximum(self.by_poi[:, VISITORS_COLUMN] - self.by_poi[:, HOUR_COLUMNS].sum(axis=1), 0)
        return untimed

    def reindex_pois(self, new_index: Ints, has_moved: Bools) -> Self:
        """Return the counts for another catalogue, in which `pois[i]` has the index `new_index[i]`, or -1 if removed.

        The offset sums of a POI are reset where `has_moved` is true.
        """
        retained = np.argsort(new_index)[np.count_nonzero(new_index < 0) :]
        by_poi = self.by_poi[retained]
        by_poi[has_moved[retained], EAST_M_COLUMN:] = 0
        return type(self)(new_index[retained], by_poi, self.by_time_bin, self.pooled)


def is_below_min_visitors(visitors: Floats) -> Bools:
    return visitors < MIN_VISITORS - 0.001  # the tolerance allows for rounding in sums of fractions
