"""A trained model in memory: settings, catalogue, POI statistics and network weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from poiformer.catalogue.catalogue import Catalogue
from poiformer.features.feature_set import FeatureSet
from poiformer.features.featurizer import Featurizer
from poiformer.geo.spatial_index import CellIndex
from poiformer.model.config import NetworkConfig
from poiformer.model.feed_profile import FeedProfile
from poiformer.model.ledger import Ledger
from poiformer.model.lookups import LookupTables
from poiformer.model.network import Network
from poiformer.priors.categories import Categories
from poiformer.priors.counts import VisitCounts
from poiformer.priors.kde import Bandwidth
from poiformer.priors.observation import ObservationModel
from poiformer.priors.pois import PoiPriors, PoiStatistics
from poiformer.priors.visitor_density import VisitorDensity, VisitorKernel
from poiformer.priors.visitor_positions import VisitorPositions
from poiformer.utils.arrays import Floats, Ints

LabelCoverage = Literal["complete", "partial", "absent", "no stays"]  # of the training stays


class ModelSettings(msgspec.Struct, frozen=True):
    """The part of a model that is not an array.

    The manifest stores it, and its keys are hashed into the model's version. To rename a field here or in a nested
    type, keep its stored name with `msgspec.field(name=...)`.
    """

    network: NetworkConfig
    observation: ObservationModel = msgspec.field(name="conditions")
    bandwidth: Bandwidth
    origin_m: tuple[float, float, float] | None  # the Earth-centred origin of token positions, for the method "paper"
    vocabulary: tuple[str, ...]  # the categories that have an embedding of their own
    labels: LabelCoverage
    stay_count: int = msgspec.field(name="stays")  # counted in the POI statistics
    effort: float
    features: FeatureSet
    classes: tuple[str, ...] = ()  # the names of the POI classes; empty for the method "paper"
    feed_profile: FeedProfile | None = msgspec.field(default=None, name="feed")  # of the training stays
    # By topic id and partition, the offset up to which refreshes have consumed the topic.
    consumed_offsets: dict[int, dict[int, int]] = msgspec.field(default_factory=dict, name="read_until")
    visitor_kernel: VisitorKernel | None = None  # None if the model does not learn the positions of visitors
    catalogue_error_m: float | None = None  # set if unlabelled stays showed that the POIs' positions are inaccurate

    def build_categories(self, catalogue: Catalogue) -> Categories:
        return Categories.from_catalogue(catalogue, self.vocabulary, self.classes)

    def build_featurizer(
        self, catalogue: Catalogue, index: CellIndex, priors: PoiPriors, visitor_density: VisitorDensity | None
    ) -> Featurizer:
        noise = self.observation.build_noise_params(float(priors.popularity.mean()))
        uses_history = self.network.ablation != "history"
        return Featurizer(self.features, catalogue, index, priors, noise, self.origin_m, uses_history, visitor_density)

    def build_visitor_density(self, statistics: PoiStatistics) -> VisitorDensity | None:
        if self.visitor_kernel is None:
            return None
        return VisitorDensity.build(
            statistics.catalogue, statistics.positions, self.visitor_kernel, self.observation.noise
        )

    def compute_log_kde(self, statistics: PoiStatistics, poi_indices: Ints | None = None) -> Floats:
        """Return the table `LookupTables.log_kde`, evaluated at `poi_indices`, or at all POIs if that is None."""
        return statistics.compute_log_kde(self.bandwidth, self.network.method == "paper", poi_indices)


class ModelSource(NamedTuple):
    """Where a model, or the model that it was refreshed from, was last loaded or saved."""

    directory: Path  # resolved
    version: str


@dataclass(frozen=True)
class ModelArtifact:
    settings: ModelSettings
    catalogue: Catalogue
    index: CellIndex
    counts: VisitCounts
    positions: VisitorPositions
    priors: PoiPriors
    visitor_density: VisitorDensity | None
    profiles: Floats  # see `LookupTables`
    log_kde: Floats  # see `LookupTables`
    weights: dict[str, Floats]
    ledger: Ledger = field(default_factory=Ledger)
    version: str = "unsaved"  # a digest of the fields above, set when the model is saved or loaded
    source: ModelSource | None = None

    @classmethod
    def from_statistics(
        cls, settings: ModelSettings, statistics: PoiStatistics, index: CellIndex, weights: dict[str, Floats]
    ) -> Self:
        return cls(
            settings=settings,
            catalogue=statistics.catalogue,
            index=index,
            counts=statistics.counts,
            positions=statistics.positions,
            visitor_density=settings.build_visitor_density(statistics),
            priors=statistics.compute_priors(settings.observation.noise),
            profiles=statistics.compute_profiles(),
            log_kde=settings.compute_log_kde(statistics),
            weights=weights,
        )

    def replace_statistics(
        self, settings: ModelSettings, statistics: PoiStatistics, index: CellIndex, ledger: Ledger
    ) -> Self:
        """Return an unsaved model built from the arguments, with this model's `weights` and `source`."""
        artifact = self.from_statistics(settings, statistics, index, self.weights)
        return replace(artifact, ledger=ledger, source=self.source)

    def build_categories(self) -> Categories:
        return self.settings.build_categories(self.catalogue)

    def build_network(self) -> Network:
        set_members, set_shares = self.build_categories().to_padded_arrays()
        return Network(self.settings.network, self.settings.features, set_members, set_shares, self.weights)

    def build_lookup_tables(self) -> LookupTables:
        return LookupTables(self.settings.features, self.priors.profile_row, self.profiles, self.log_kde)
