"""Bandwidth selection for the kernel density estimates (KDEs) of visits over space and time of day."""

import numpy as np

from poiformer.priors.categories import get_category_sets
from poiformer.priors.counts import HOUR_COLUMNS
from poiformer.priors.kde import HOURS_PER_DAY, Bandwidth, compute_intensity, compute_intensity_floor
from poiformer.priors.pois import PoiStatistics
from poiformer.utils.arrays import Floats

_DEFAULT_BANDWIDTH = Bandwidth(500.0, 1.5)
_SPACE_GRID_M = (250.0, 500.0, 1000.0, 2000.0)
_TIME_GRID_H = (1.0, 1.5, 2.5)
_MAX_CATEGORIES = 12  # the validation uses those with the most visited POIs
_MIN_POIS_PER_CATEGORY = 8
_MAX_VALIDATION_POIS = 1000  # for each category


def select_bandwidth_by_validation(statistics: PoiStatistics) -> Bandwidth:
    """Return the bandwidth under which half of a category's POIs best predict the visits to the other half.

    The split is by POI because the KDE only has to supply the neighbours' evidence: a POI's own visits reach the scorer
    through its profile.
    """
    counts = statistics.counts
    membership = statistics.categories.shares[get_category_sets(statistics.catalogue, counts.pois)].tocsc()
    pois_by_category = sorted(np.split(membership.indices, membership.indptr[1:-1]), key=len)[-_MAX_CATEGORIES:]
    pois_by_category = [pois for pois in pois_by_category if len(pois) >= _MIN_POIS_PER_CATEGORY]
    if not pois_by_category:
        return _DEFAULT_BANDWIDTH
    xyz_m = statistics.catalogue.get_xyz_m(counts.pois)
    hourly_visits = counts.by_poi[:, HOUR_COLUMNS]
    hourly_visits = hourly_visits / np.sqrt(hourly_visits.sum(axis=1, keepdims=True))  # or a few busy POIs dominate
    intensity_floor = compute_intensity_floor(_DEFAULT_BANDWIDTH) / 10

    def compute_log_likelihood(bandwidth: Bandwidth) -> float:
        total = 0.0
        for pois in pois_by_category:
            training = pois[::2]
            validation = pois[1 :: 2 * (len(pois) // (2 * _MAX_VALIDATION_POIS) + 1)]
            intensity = compute_intensity(xyz_m[training], hourly_visits[training], xyz_m[validation], bandwidth)
            total += float((hourly_visits[validation] * np.log(intensity + intensity_floor)).sum())
        return total

    best = max((_DEFAULT_BANDWIDTH._replace(space_m=space_m) for space_m in _SPACE_GRID_M), key=compute_log_likelihood)
    return max((best._replace(time_h=time_h) for time_h in _TIME_GRID_H), key=compute_log_likelihood)


def select_bandwidth_by_scotts_rule(statistics: PoiStatistics) -> Bandwidth:
    """Return the paper's bandwidth (section 3.2.6): one factor on standardized position and hour, by Scott's rule."""
    hourly_visits: Floats = statistics.counts.by_poi[:, HOUR_COLUMNS]
    if len(hourly_visits) < 2:
        return _DEFAULT_BANDWIDTH
    xyz_m = statistics.catalogue.get_xyz_m(statistics.counts.pois)
    variances_m2 = np.cov(xyz_m.T, aweights=hourly_visits.sum(axis=1), ddof=0).diagonal()
    std_m = np.sqrt(variances_m2.sum() / 2)
    std_h = np.sqrt(np.cov(np.arange(HOURS_PER_DAY), aweights=hourly_visits.sum(axis=0), ddof=0))
    factor = np.maximum(hourly_visits.sum() / len(statistics.categories), 1) ** (-1 / 7)
    # The bounds keep the result usable for a catalogue that spans a continent, or a single street.
    return Bandwidth(float(np.clip(factor * std_m, 50, 3000)), float(max(factor * std_h, 1.0)))
