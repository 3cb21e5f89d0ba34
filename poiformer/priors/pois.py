"""Convert visit counts to the per-POI tables for scoring. A POI with few visitors is shrunk towards its categories."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.priors.categories import MASKED_SET, NO_POI_SET, UNKNOWN_CATEGORY, Categories, get_category_sets
from poiformer.priors.counts import EAST_M_COLUMN, HOUR_COLUMNS, VISITORS_COLUMN, VisitCounts
from poiformer.priors.default_priors import compute_default_time_shares, estimate_relative_visitors
from poiformer.priors.kde import HOURS_PER_DAY, Bandwidth, compute_intensity, compute_intensity_floor
from poiformer.priors.noise import NoiseModel
from poiformer.priors.profiles import build_profiles
from poiformer.priors.time_prior import BIN_GROUPS, CATEGORY_PRIOR_STAYS, MIN_TIME_RATIO, compute_time_ratios
from poiformer.priors.visitor_positions import VisitorPositions
from poiformer.utils.arrays import Floats, Ints

_REFERENCE_RADIUS_M = 50.0  # without POI classes, a venue of this radius is expected to have twice a point's visitors
_CLASS_PRIOR_STAYS = 100
_APPEAL_PRIOR_POIS = 10
_MIN_CONFIDENCE = 0.02
_UNSEEN_VISITORS_BOUNDS = (0.1, 1.0)


class PoiPriors(NamedTuple):
    """The POI statistics that kernels read."""

    popularity: Floats  # (POIs,) in visitors
    time_ratio: Floats  # (category sets, TIME_BIN_COUNT)
    log_time_ratio: Floats
    profile_row: Ints  # (POIs + 1,) index into the profiles; a POI without visits has the profile of its category set
    bias_m: Floats  # (profiles, 2) the mean offset of the stays, east and north of the POI


def estimate_popularity(
    catalogue: Catalogue, categories: Categories, visitors: Floats, relative_visitors: Floats | None = None
) -> Floats:
    """Return each POI's smoothed visitor count:

        visitors + unseen_visitors × appeal × confidence × relative_visitors

    `unseen_visitors` is the Good-Turing estimate for a POI without visitors. `relative_visitors` is the expectation
    from the POI's class and size, and defaults to `estimate_relative_visitors`. `appeal` is the ratio of observed to
    expected visitors in the POI's categories.
    """
    sets = get_category_sets(catalogue)
    # These are soft counts, because `visitors` is fractional where stays have no labels.
    unvisited_count = np.exp(-visitors).sum()
    singleton_count = (visitors * np.exp(-visitors)).sum()
    unseen_visitors = np.clip(singleton_count / (unvisited_count + 1e-9), *_UNSEEN_VISITORS_BOUNDS)
    if categories.classes:
        if relative_visitors is None:
            relative_visitors = estimate_relative_visitors(catalogue)
        poi_weights = relative_visitors
    else:
        relative_visitors = 1 + np.sqrt(catalogue.compute_footprint_area_m2() / np.pi) / _REFERENCE_RADIUS_M
        poi_weights = None
    by_set = [np.bincount(sets, weights, categories.set_count) for weights in (np.sqrt(visitors), poi_weights)]
    observed, expected = categories.sum_by_category(np.column_stack(by_set)).T
    mean_observed = np.sqrt(visitors).mean()
    if mean_observed:
        appeal = (observed / mean_observed + _APPEAL_PRIOR_POIS) / (expected + _APPEAL_PRIOR_POIS)
    else:
        appeal = np.ones(len(categories))
    poi_appeal = categories.average_by_set(appeal)[sets]
    confidence = np.maximum(catalogue.arrays.detail["confidence"], _MIN_CONFIDENCE)
    popularity: Floats = visitors + unseen_visitors * poi_appeal * confidence * relative_visitors
    return popularity.astype(np.float32)


def compute_time_ratios_by_set(categories: Categories, counts_by_category: Floats) -> Floats:
    """Return P(time bin | category set) / P(time bin), with the shape (category sets, TIME_BIN_COUNT)."""
    if categories.classes:
        ratios = np.hstack(
            [_compute_hierarchical_ratios(categories, counts_by_category[:, bins], bins) for bins in BIN_GROUPS]
        )
    else:
        ratios = categories.average_by_set(compute_time_ratios(counts_by_category))
    ratios[MASKED_SET] = 1
    return ratios


def _compute_hierarchical_ratios(categories: Categories, counts: Floats, bins: slice) -> Floats:
    """Return the time ratios of each set for one of BIN_GROUPS, given the `counts` of those `bins` by category.

    A class's prior is its default shares, and a category's prior is its class's shares. At both levels:

        share = (count + n × prior share) / (total count + n)
    """
    default_shares = compute_default_time_shares(categories.classes)[:, bins]
    class_counts = counts[[NO_POI_SET, *range(len(categories) - len(categories.classes), len(categories))]]
    class_totals = class_counts.sum(axis=1, keepdims=True) + _CLASS_PRIOR_STAYS
    class_shares = (class_counts + _CLASS_PRIOR_STAYS * default_shares) / class_totals
    overall = class_counts.sum(axis=0) + _CLASS_PRIOR_STAYS * (default_shares[0] + default_shares[1:].mean(axis=0))

    category_counts = counts * (np.arange(len(counts)) > UNKNOWN_CATEGORY)[:, None]  # without the reserved categories
    category_totals = category_counts.sum(axis=1, keepdims=True) + CATEGORY_PRIOR_STAYS
    prior_weights = categories.average_by_set(CATEGORY_PRIOR_STAYS / category_totals)
    prior_shares = class_shares[categories.class_index_by_set + 1]
    shares = categories.average_by_set(category_counts / category_totals) + prior_weights * prior_shares
    ratios: Floats = np.maximum(shares / (overall / overall.sum()), MIN_TIME_RATIO)
    return ratios.astype(np.float32)


@dataclass(frozen=True)
class PoiStatistics:
    """Visit counts and visitor positions, with the catalogue and categories that they refer to."""

    catalogue: Catalogue
    categories: Categories
    counts: VisitCounts
    positions: VisitorPositions = field(default_factory=VisitorPositions.create_empty)

    def suppress_small_counts(self) -> Self:
        return replace(self, counts=self.counts.suppress_small_counts(self.catalogue, self.categories))

    def compute_priors(self, noise: NoiseModel) -> PoiPriors:
        counts = self.counts
        set_count = self.categories.set_count
        visitors = np.zeros(len(self.catalogue))
        visitors[counts.pois] = counts.by_poi[:, VISITORS_COLUMN]
        time_ratios = compute_time_ratios_by_set(self.categories, counts.by_time_bin)
        profile_row = np.append(get_category_sets(self.catalogue), MASKED_SET).astype(np.int32)
        profile_row[counts.pois] = set_count + np.arange(len(counts.pois))
        # The visitors' mean offset is shrunk towards 0 by the ratio of the scatter's variance to the offset's.
        prior_visitors = 0.3 * noise.compute_radius_m(0.68) ** 2 / max(noise.bias_m, 0.1) ** 2
        offset_sums_m = counts.by_poi[:, EAST_M_COLUMN:] * noise.get_axis_scales()
        bias_m = offset_sums_m / (visitors[counts.pois, None] + prior_visitors)
        bias_m = np.concatenate([np.zeros((set_count, 2)), bias_m]).astype(np.float32)
        popularity = estimate_popularity(self.catalogue, self.categories, visitors)
        return PoiPriors(popularity, time_ratios, np.log(time_ratios), profile_row, bias_m)

    def compute_profiles(self) -> Floats:
        return build_profiles(self.catalogue, self.categories, self.counts)

    def compute_log_kde(self, bandwidth: Bandwidth, sum_categories: bool, query_pois: Ints | None = None) -> Floats:
        """Return the log density per km² and hour at each POI, with the shape (POIs + 1, HOURS_PER_DAY + 1).

        The last column is the log of the mean density over the day. If `query_pois` is given, all other rows are 0.
        A POI gets the mean over its categories, so that their number has no effect. With `sum_categories` it gets
        their sum, as in the paper.
        """
        counts = self.counts
        query_pois = np.arange(len(self.catalogue)) if query_pois is None else query_pois
        table = np.zeros((len(self.catalogue) + 1, HOURS_PER_DAY + 1), np.float16)
        query_shares = self.categories.shares[get_category_sets(self.catalogue, query_pois)].tocsc()
        source_membership = self.categories.membership[get_category_sets(self.catalogue, counts.pois)].tocsc()
        hourly_visits = counts.by_poi[:, HOUR_COLUMNS] + counts.count_untimed_visits()[:, None] / HOURS_PER_DAY
        for category in np.flatnonzero(np.diff(query_shares.indptr)):
            entries = slice(*query_shares.indptr[category : category + 2])
            pois = query_pois[query_shares.indices[entries]]
            sources = source_membership.indices[slice(*source_membership.indptr[category : category + 2])]
            source_visits = hourly_visits[sources]
            sources_m = self.catalogue.get_xyz_m(counts.pois[sources])
            intensity = compute_intensity(sources_m, source_visits, self.catalogue.get_xyz_m(pois), bandwidth)
            density = (intensity + compute_intensity_floor(bandwidth)) / (source_visits.sum() + 1)
            log_density = np.log(np.column_stack([density, density.mean(axis=1)]))
            table[pois] += log_density if sum_categories else log_density * query_shares.data[entries, None]
        return table
