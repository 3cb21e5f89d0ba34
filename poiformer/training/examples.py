"""Builds the network's training examples. A user's features come from statistics that exclude that user."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np

from poiformer.features.batch import FeatureBatch
from poiformer.features.featurizer import Featurizer
from poiformer.features.slots import NO_POI_SLOT, UNLISTED_SLOT
from poiformer.geo.spatial_index import CellIndex
from poiformer.inference.labelled_stays import UNLABELLED, LabelledStays
from poiformer.inference.parallel import run_ordered
from poiformer.model.artifact import ModelSettings
from poiformer.model.lookups import LookupTables
from poiformer.priors.counts import VisitCounts
from poiformer.priors.pois import PoiStatistics
from poiformer.training.augmentation import Augmentation
from poiformer.training.example_store import HALF_PRECISION_FIELDS, Examples
from poiformer.utils.arrays import Bools, Floats, Ints

FOLD_COUNT = 10
_BATCH_SIZE = 2048
_LABELLED_WEIGHT = 2.0  # relative to an unlabelled stay
_HALF_WEIGHT_CLUSTER_SIZE = 4  # stays
# Synthetic users are numerous, and the network learns to recognize homes from their large clusters.
_MIN_SYNTHETIC_WEIGHT = 0.4


@dataclass(frozen=True)
class ExampleBuilder:
    settings: ModelSettings
    index: CellIndex
    stays: LabelledStays

    def build_examples(
        self, statistics: PoiStatistics, augmentations: list[Augmentation], is_target: Bools
    ) -> Iterator[Examples]:
        """Yield, for each of `augmentations`, an example for each stay in `is_target`. All stays serve as context.

        `statistics` must exclude those stays' users, or the network would learn to rely on counts of its own label.
        """
        if not is_target.any():
            return
        user_index = self.stays.user_index
        stay_indices = np.flatnonzero(np.isin(user_index, user_index[is_target]))
        settings = self.settings
        priors = statistics.compute_priors(settings.observation.noise)
        featurizer = settings.build_featurizer(
            statistics.catalogue, self.index, priors, settings.build_visitor_density(statistics)
        )
        targets = np.flatnonzero(is_target[stay_indices])
        tasks = (
            partial(_build_batches, featurizer, augmentation, stay_indices, targets) for augmentation in augmentations
        )
        batches_by_augmentation = list(run_ordered(tasks))

        # The KDE is computed only for POIs that are candidates. The highest index stands for the other outcomes.
        pair_pois = np.concat([batch.pair_poi for batches in batches_by_augmentation for batch in batches])
        candidate_pois = np.flatnonzero(np.bincount(pair_pois))[:-1]
        tables: LookupTables = LookupTables(
            settings.features,
            priors.profile_row,
            statistics.compute_profiles(),
            settings.compute_log_kde(statistics, candidate_pois),
        )

        is_unlabelled = self.stays.labels[stay_indices][targets] == UNLABELLED
        label_weights = np.where(is_unlabelled, 1, _LABELLED_WEIGHT).astype(np.float32)
        for augmentation, batches in zip(augmentations, batches_by_augmentation, strict=True):
            labels = augmentation.stays.labels[stay_indices][targets]
            for batch_slice, batch in zip(_split_into_batches(len(targets)), batches, strict=True):
                yield Examples(
                    batch=batch,
                    lookup_features=np.ascontiguousarray(tables(batch), np.float16),
                    target_slot=_find_target_slots(batch, labels[batch_slice]),
                    weight=label_weights[batch_slice] * self._compute_cluster_weights(batch),
                )

    def _compute_cluster_weights(self, batch: FeatureBatch) -> Floats:
        """Return (stays,) weights that fall with cluster size, since a user's stays at one place are redundant."""
        cluster_size = np.exp(batch.stays[:, self.settings.features.stay.index("log_cluster_size")])
        min_weight = _MIN_SYNTHETIC_WEIGHT * (self.settings.labels == "no stays")
        weights: Floats = np.maximum(1 / (1 + cluster_size / _HALF_WEIGHT_CLUSTER_SIZE), min_weight)
        return weights


def compute_out_of_fold_statistics(
    statistics: PoiStatistics, counts_by_fold: list[VisitCounts], fold: int
) -> PoiStatistics:
    """Return `statistics` with the counts of all folds but `fold`, suppressed as in a stored model."""
    counts = reduce(add, counts_by_fold[:fold] + counts_by_fold[fold + 1 :])
    return replace(statistics, counts=counts).suppress_small_counts()


def _split_into_batches(stay_count: int) -> list[slice]:
    return [slice(start, start + _BATCH_SIZE) for start in range(0, stay_count, _BATCH_SIZE)]


def _build_batches(
    featurizer: Featurizer, augmentation: Augmentation, stay_indices: Ints, targets: Ints
) -> list[FeatureBatch]:
    """Compute the features of `targets`, which index into the augmented stays at `stay_indices`."""
    stays = augmentation.stays[stay_indices]
    is_confirmed_in_lookahead = augmentation.is_confirmed_in_lookahead[stay_indices]
    rows = stays.apply_labels(featurizer.catalogue, is_confirmed_in_lookahead)
    featurizer.assign_initial_pois(rows)

    lookback_only = np.flatnonzero(augmentation.is_confirmed_in_lookback[stay_indices] & ~is_confirmed_in_lookahead)
    confirmed_rows = stays[lookback_only].apply_labels(featurizer.catalogue)
    featurizer.assign_initial_pois(confirmed_rows)
    lookback_rows = rows.copy()
    lookback_rows[lookback_only] = confirmed_rows

    windows = stays.build_windows(rows, augmentation.lookahead_counts[stay_indices])
    windows = windows.select(targets)._replace(earlier_rows=lookback_rows)
    return [
        _to_stored_layout(featurizer.build_batch(windows.select(batch_slice)))
        for batch_slice in _split_into_batches(len(targets))
    ]


def _to_stored_layout(batch: FeatureBatch) -> FeatureBatch:
    """Return `batch` with row-major arrays, and HALF_PRECISION_FIELDS in float16."""
    halved = {name: getattr(batch, name).astype(np.float16, order="C") for name in HALF_PRECISION_FIELDS}
    return FeatureBatch(*map(np.ascontiguousarray, batch._replace(**halved)))


def _find_target_slots(batch: FeatureBatch, labels: Ints) -> Ints:
    """Return the slot of each stay's label: UNLISTED_SLOT for a POI that is not among the candidates."""
    slots = np.where(labels >= 0, UNLISTED_SLOT, NO_POI_SLOT)
    is_true_pair = batch.pair_poi == labels[batch.pair_stay]
    slots[batch.pair_stay[is_true_pair]] = batch.pair_slot[is_true_pair]
    return slots
