"""Priors that need no stays: arrival times and dwell by purpose, and relative visitor counts by POI class.

A purpose is the activity of a stay, such as "work" or "meal". Its times come from the diaries in time_use.toml, and
each POI class has a mixture of purposes.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.catalogue.classes import HOME, MALL, UNKNOWN, load_poi_classes
from poiformer.priors.time_prior import DWELL_CLASS_COUNT, PERIOD_COUNT
from poiformer.utils.arrays import Bools, Floats

WAIT = "wait"
RIDE = "ride"
DUTY_PURPOSES = ("work", "school")
# The diaries record no stops in transit. These shares of each known dwell class are estimates from general knowledge.
_TRANSIT_DWELL_SHARES = {WAIT: (0.8, 0.19, 0.01, 0, 0, 0), RIDE: (0.25, 0.5, 0.17, 0.07, 0.01, 0)}
_TRANSIT_STAY_COUNTS = {WAIT: 4000, RIDE: 800}  # on the scale of the diaries' counts
# The mixture of purposes for stays at no POI.
NO_POI_PURPOSES = {"home": 0.5, "friend": 0.12, "work": 0.08, "other": 0.1, WAIT: 0.2}
# The share of the stays at no POI that are on a street, by dwell class. The first class is unknown dwell.
STREET_SHARE_BY_DWELL_CLASS = np.array([0.1, 0.6, 0.2, 0.05, 0.02, 0.02, 0.01])

_SMOOTHING_STAYS = 10
# Each class gets this share of generic purposes, since hours differ between countries and categories can be wrong.
_GENERIC_PURPOSE_SHARE = 0.03
_REFERENCE_AREA_M2 = 150.0  # a typical shop
_AREA_FACTOR_BOUNDS = (0.3, 50.0)
_NAMELESS_FACTOR = 0.15
# A catalogue with this share of homes and unclassified buildings is assumed to list every building.
_COMPLETE_CATALOGUE_HOME_SHARE = 0.25


class _PurposeCounts(msgspec.Struct):
    """One table of time_use.toml, whose header describes the fields."""

    stays: list[list[int]]
    next: list[int]


class TimeUse(NamedTuple):
    purposes: tuple[str, ...]
    stay_counts: Floats  # (purposes,)
    bin_shares: Floats  # (purposes, DWELL_CLASS_COUNT - 1, PERIOD_COUNT); sums to 1 for each purpose
    transition_ratios: Floats  # (purposes, purposes); entry [a, b] is P(b follows a) / P(b)

    def encode_purposes(self, shares: Mapping[str, float]) -> Floats:
        """Convert `shares` by purpose name to a vector in the order of `purposes`."""
        return np.array([shares.get(name, 0.0) for name in self.purposes])


@cache
def load_time_use() -> TimeUse:
    """Read time_use.toml, add the transit purposes, and smooth the counts."""
    path = Path(__file__).with_name("time_use.toml")
    table = msgspec.toml.decode(path.read_bytes(), type=dict[str, _PurposeCounts])
    counts = np.array([entry.stays for entry in table.values()])
    arrival_shares = counts.sum(axis=(0, 1)) / counts.sum()
    transit_counts = [
        _TRANSIT_STAY_COUNTS[name] * np.outer(dwell_shares, arrival_shares)
        for name, dwell_shares in _TRANSIT_DWELL_SHARES.items()
    ]
    counts = np.concatenate([counts, transit_counts])
    stay_counts = counts.sum(axis=(1, 2))
    # Some purposes, such as "museum", have few stays, so each is smoothed towards independence of dwell and period.
    independent = counts.sum(axis=2, keepdims=True) * (counts.sum(axis=1, keepdims=True) + arrival_shares)
    counts = counts + _SMOOTHING_STAYS * independent / independent.sum(axis=(1, 2), keepdims=True)
    bin_shares = counts / counts.sum(axis=(1, 2), keepdims=True)

    transition_counts = np.array([entry.next for entry in table.values()])
    marginal_shares = (transition_counts.sum(axis=0) + 1) / (transition_counts + 1).sum()
    smoothed = transition_counts + 10 * _SMOOTHING_STAYS * marginal_shares
    transition_ratios = np.ones((len(counts), len(counts)))
    transition_ratios[: len(table), : len(table)] = smoothed / smoothed.sum(axis=1, keepdims=True) / marginal_shares
    return TimeUse((*table, *_TRANSIT_DWELL_SHARES), stay_counts, bin_shares, transition_ratios)


def compute_default_time_shares(classes: Sequence[str]) -> Floats:
    """Return the share of each time bin, (1 + len(classes), TIME_BIN_COUNT). Row 0 is for stays at no POI.

    In each row, the bins of unknown dwell sum to 1, and so do the bins of known dwell.
    """
    time_use = load_time_use()
    poi_classes = load_poi_classes()
    purposes_by_row = [NO_POI_PURPOSES, *(poi_classes[name].purposes for name in classes)]
    mixtures = np.array([time_use.encode_purposes(purposes) for purposes in purposes_by_row])
    generic_mixture = time_use.encode_purposes(poi_classes[UNKNOWN].purposes)
    mixtures = (1 - _GENERIC_PURPOSE_SHARE) * mixtures + _GENERIC_PURPOSE_SHARE * generic_mixture
    dwell_shares = np.tensordot(mixtures / mixtures.sum(axis=1, keepdims=True), time_use.bin_shares, 1) + 1e-5
    # A stay without a departure may be a check-in, made at any time of the visit, so its period is less informative.
    arrival_shares = dwell_shares.sum(axis=1, keepdims=True)
    shares: Floats = np.concatenate([(arrival_shares + arrival_shares.mean(axis=0)) / 2, dwell_shares], axis=1)
    return shares.reshape(len(mixtures), DWELL_CLASS_COUNT * PERIOD_COUNT).astype(np.float32)


def estimate_relative_visitors(catalogue: Catalogue) -> Floats:
    """Return each POI's expected visitor count as a multiple of the catalogue's mean, from its class and area:

        √appeal × (area / 150 m²) ^ growth

    The square root discounts the class's `appeal`, which is a rough estimate. A POI without a name gets fewer
    visitors, and so does a mall with tenants, since its visitors count for the tenants.
    """
    classes = load_poi_classes()
    traits = catalogue.arrays.traits
    sets = catalogue.arrays.detail["category_set"]
    appeal, growth = np.array([(classes[name].appeal, classes[name].growth) for name in catalogue.classes])[sets].T
    area_m2 = catalogue.compute_footprint_area_m2()
    area_factor = np.where(area_m2 > 0, np.clip((area_m2 / _REFERENCE_AREA_M2) ** growth, *_AREA_FACTOR_BOUNDS), 1)
    visitors: Floats = np.sqrt(appeal) * area_factor * np.where(traits["is_nameless"], _NAMELESS_FACTOR, 1)
    visitors /= 1 + catalogue.has_class(MALL)[sets] * traits["tenants"].astype(float)
    visitors /= visitors.mean()
    return visitors


def compute_workplace_weight(purposes: Mapping[str, float]) -> float:
    """Return the prior weight of a POI with these `purposes` as a workplace. The square root discounts the estimate."""
    return float(np.sqrt(sum(purposes.get(duty, 0) for duty in DUTY_PURPOSES) + _GENERIC_PURPOSE_SHARE / 10))


def find_possible_homes(catalogue: Catalogue) -> Bools:
    """Return a mask of the POIs that are residences, or that have a footprint and an unknown class."""
    sets = catalogue.arrays.detail["category_set"]
    is_unclassified_building = catalogue.has_class(UNKNOWN)[sets] & (catalogue.compute_footprint_area_m2() > 0)
    is_possible_home: Bools = catalogue.has_class(HOME)[sets] | is_unclassified_building
    return is_possible_home


def estimate_unlisted_share(catalogue: Catalogue) -> float:
    """Estimate the share of homes and workplaces that `catalogue` lacks.

    The result is 1 for a catalogue of businesses only, and near 0 for one of all buildings.
    """
    return float(np.clip(1 - find_possible_homes(catalogue).mean() / _COMPLETE_CATALOGUE_HOME_SHARE, 0.01, 1))
