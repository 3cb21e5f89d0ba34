"""Computes the lookup features from the POIs' profile and KDE tables, on the network's device."""

from collections.abc import Callable
from typing import NamedTuple

from poiformer.backends import Tensor, get_backend
from poiformer.features.batch import FeatureBatch
from poiformer.features.definitions.lookup import TIME_FEATURES, LookupInputs
from poiformer.features.feature_set import FeatureSet
from poiformer.utils.arrays import Array


class LookupTables[T: Tensor = Array](NamedTuple):
    """Tables indexed by POI have one extra row, for the outcomes that are not candidates."""

    features: FeatureSet
    profile_row: T  # (POIs + 1,) indices into `profiles`
    profiles: T  # (profiles, ProfileColumn)
    log_kde: T  # (POIs + 1, HOURS_PER_DAY + 1) float16

    def map_tensors[U: Tensor](self, convert: Callable[[T], U]) -> LookupTables[U]:
        return LookupTables(self.features, convert(self.profile_row), convert(self.profiles), convert(self.log_kde))

    def __call__(self, batch: FeatureBatch[T]) -> T:  # (pairs, lookup features)
        backend = get_backend(batch.stays)
        time_features = {
            name: backend.take(batch.stays[:, self.features.stay.index(name)], batch.pair_stay)
            for name in TIME_FEATURES
        }
        inputs = LookupInputs(
            backend.take(self.profiles, backend.take(self.profile_row, batch.pair_poi)),
            backend.take(self.log_kde, batch.pair_poi),
            time_features,
        )
        return backend.stack([feature.compute(inputs) for feature in self.features.get_definitions("lookup")]).T
