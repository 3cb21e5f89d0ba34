"""Updates a model's catalogue and POI statistics without retraining its network."""

from collections import Counter
from collections.abc import Iterable
from copy import replace
from typing import NamedTuple

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.errors import RefreshRejectedError
from poiformer.geo.spatial_index import CellIndex
from poiformer.inference.labelled_stays import NO_POI_LABEL, UNLABELLED, LabelledStays
from poiformer.inference.parallel import rank_parallel
from poiformer.inference.predictor import Predictor
from poiformer.inference.ranking import Ranking
from poiformer.model.artifact import ModelArtifact
from poiformer.model.digest_key import DigestKey
from poiformer.model.ledger import Ledger, apply_key
from poiformer.priors.counts import VISITORS_COLUMN, VisitCounts
from poiformer.priors.pois import PoiStatistics
from poiformer.priors.visitor_positions import VisitorPositions
from poiformer.schema.row_layout import LOOKAHEAD_STAYS
from poiformer.training.em import DRAW_COUNT
from poiformer.training.fingerprints import (
    HAS_DEPARTURE_FLAG,
    LABEL_MASK,
    NOT_IN_LEDGER,
    UNLABELLED_TAG,
    UNTAGGED,
    FingerprintedStays,
    compute_label_tags,
    find_stored_tags,
)
from poiformer.training.thread_limits import limit_blas_threads
from poiformer.training.visitors import Selection, VisitorEntries, Votes, recount_visitors, update_visitors
from poiformer.utils.arrays import Bools, Ints, Structs
from poiformer.utils.progress import ProgressReporter

_RANKING_SIZE = 12  # the candidates from which an unlabelled stay's label is sampled
_MOVED_THRESHOLD_M = 1.0
_RELOCATED_THRESHOLD_M = 100.0  # a POI that moved further loses the positions of its visitors
_LOST_THRESHOLD_M = 1000.0  # a POI that moved further counts as lost, like a removed one
_MAX_LOST_SHARE = 0.25  # of the POIs or of their visitors, unless `allow_loss`


@limit_blas_threads()
def refresh_catalogue(artifact: ModelArtifact, catalogue: Catalogue, allow_loss: bool) -> tuple[ModelArtifact, str]:
    """Return `artifact` with `catalogue` in place of its own, and a sentence that summarizes the changes.

    POIs keep their statistics by id. A new POI starts from those of its categories.
    """
    old_catalogue = artifact.catalogue
    old_keys = old_catalogue.arrays.detail["key"]
    counts = artifact.counts
    new_indices = catalogue.find_keys(old_keys)
    is_removed = new_indices < 0
    shift_m = np.linalg.norm(catalogue.get_xyz_m(new_indices) - old_catalogue.get_xyz_m(), axis=1)
    is_moved = ~is_removed & (shift_m > _MOVED_THRESHOLD_M)
    is_lost = is_removed | (shift_m > _LOST_THRESHOLD_M)
    added_count = len(catalogue) - (~is_removed).sum()
    summary = f"{added_count:,} POIs added, {is_moved.sum():,} moved and {is_removed.sum():,} removed"

    if len(counts.pois) and is_removed[counts.pois].all():
        raise RefreshRejectedError(
            f"the new catalogue has none of the model's {len(counts.pois):,} visited POI ids: train a new model instead"
        )
    visitors = counts.by_poi[:, VISITORS_COLUMN]
    lost_visitor_share = visitors[is_lost[counts.pois]].sum() / max(float(visitors.sum()), 1)
    if max(is_lost.mean(), lost_visitor_share) > _MAX_LOST_SHARE and not allow_loss:
        raise RefreshRejectedError(
            f"the new catalogue removes, or moves by over {_LOST_THRESHOLD_M:,.0f} m, {is_lost.mean():.0%} of the "
            f"model's POIs, with {lost_visitor_share:.0%} of its visitors ({summary}), and the limit is "
            f"{_MAX_LOST_SHARE:.0%}: if that is intended, pass --allow-loss"
        )

    removed_keys = old_keys[counts.pois[is_removed[counts.pois]]].astype(np.int64)
    all_removed_keys = np.sort(np.append(artifact.ledger.removed_poi_keys, removed_keys))
    ledger = replace(artifact.ledger, removed_poi_keys=all_removed_keys)
    settings = artifact.settings
    counts = counts.reindex_pois(new_indices[counts.pois], is_moved[counts.pois])
    positions = artifact.positions.reindex_pois(np.where(shift_m > _RELOCATED_THRESHOLD_M, -1, new_indices))
    statistics = PoiStatistics(catalogue, settings.build_categories(catalogue), counts, positions)
    statistics = statistics.suppress_small_counts()
    index = CellIndex.build(catalogue.shapes, settings.observation.noise.compute_search_radius_m())
    return artifact.replace_statistics(settings, statistics, index, ledger), f"{summary}."


@limit_blas_threads()
def refresh_statistics(
    predictor: Predictor, groups: Iterable[FingerprintedStays], key: DigestKey, progress: ProgressReporter
) -> tuple[ModelArtifact, str]:
    """Return the model of `predictor` with the stays of `groups` counted, and a summary of the changes.

    The stays' current counts are added, and the counts that they contributed earlier are subtracted. A stay counts for
    its confirmed POI, or else for POIs sampled by probability. Earlier samples are not stored, so the labels to
    subtract are sampled again. `key` must be the ledger's key, if it has one.
    """
    artifact = predictor.artifact
    if artifact.settings.labels == "no stays":
        raise RefreshRejectedError(
            "this model was trained without stays and would ignore their statistics: train a new model with --stays"
        )
    update = _StatisticsUpdate(predictor, key)
    advance = progress("Counting visits", None)
    for group in groups:
        advance(len(group.fingerprints))
        update.add_group(group)
    return update.build_artifact(), update.format_summary()


class _LedgerDiff(NamedTuple):
    """A group of stays compared with the ledger. Each array has one entry per stay."""

    old_entries: Ints  # as stored; meaningful only where `was_counted`
    new_entries: Ints
    old_tags: Ints  # with UNTAGGED replaced by the most probable tag
    was_counted: Bools
    is_counted: Bools  # after the refresh
    is_changed: Bools  # counted before and after, under different tags
    is_migrated: Bools  # in `Ledger.migrated_stays`
    keeps_old_label: Bools  # counted before, and unlabelled in this copy

    @property
    def is_added(self) -> Bools:
        return self.is_counted & ~self.was_counted

    @property
    def is_removed(self) -> Bools:
        return self.was_counted & ~self.is_counted


def _compare_with_ledger(
    group: FingerprintedStays, ledger: Ledger, key: DigestKey, artifact: ModelArtifact
) -> _LedgerDiff:
    digests = apply_key(group.fingerprints, key)
    migrated_tags = find_stored_tags(ledger.migrated_stays, digests)
    is_migrated = migrated_tags != NOT_IN_LEDGER
    stored_tags = np.where(is_migrated, migrated_tags, find_stored_tags(ledger.stays, digests))
    was_counted = stored_tags != NOT_IN_LEDGER
    tags = group.compute_tags(artifact.catalogue)

    # An untagged stay's old label is known only if the model was trained without labels. Otherwise assume no change.
    assumed_tags = (tags & HAS_DEPARTURE_FLAG) | UNLABELLED_TAG if artifact.settings.labels == "absent" else tags
    old_tags = np.where(stored_tags == UNTAGGED, assumed_tags, stored_tags)

    # A feed may send a copy of a stay without its label or departure. Such a copy removes neither.
    keeps_old_label = was_counted & (group.stays.labels == UNLABELLED)
    new_tags = np.where(keeps_old_label, (tags & HAS_DEPARTURE_FLAG) | (old_tags & LABEL_MASK), tags)
    new_tags |= old_tags & (HAS_DEPARTURE_FLAG * was_counted)

    is_counted = group.is_current & (was_counted | group.may_be_new)
    return _LedgerDiff(
        old_entries=digests ^ stored_tags,
        new_entries=digests ^ new_tags,
        old_tags=old_tags,
        was_counted=was_counted,
        is_counted=is_counted,
        is_changed=is_counted & was_counted & (old_tags != new_tags),
        is_migrated=is_migrated,
        keeps_old_label=keeps_old_label,
    )


class _StatisticsUpdate:
    """Accumulates the counts and ledger entries to subtract and to add, over groups of stays that share no user."""

    def __init__(self, predictor: Predictor, key: DigestKey) -> None:
        self._predictor = predictor
        self._key = key
        self._rng = np.random.default_rng(0)
        self._artifact = predictor.artifact
        self._categories = self._artifact.build_categories()
        self._ledger = self._artifact.ledger.bind_key(key)
        self._old_counts = VisitCounts.create_empty(self._categories)
        self._new_counts = VisitCounts.create_empty(self._categories)
        self._old_positions = VisitorPositions.create_empty()
        self._new_positions = VisitorPositions.create_empty()
        self._old_visitors = np.zeros(len(self._artifact.catalogue))
        self._new_visitors = np.zeros(len(self._artifact.catalogue))
        self._deleted_entries = [self._ledger.stays[:0]]
        self._inserted_entries = [self._ledger.stays[:0]]
        self._visitor_updates: list[VisitorEntries] = []
        self._stay_counts = Counter[str]()

    def add_group(self, group: FingerprintedStays) -> None:
        diff = _compare_with_ledger(group, self._ledger, self._key, self._artifact)
        self._stay_counts.update(
            added=int(diff.is_added.sum()),
            removed=int(diff.is_removed.sum()),
            changed=int(diff.is_changed.sum()),
            unchanged=int((diff.was_counted & diff.is_counted & ~diff.is_changed).sum()),
        )
        if not (diff.is_added | diff.is_removed | diff.is_changed | diff.is_migrated).any():
            return

        stays = group.stays
        old_labels, new_labels, samples = _recover_labels(self._predictor, stays, diff, self._rng)
        old_draws = np.where(old_labels == UNLABELLED, samples, old_labels)
        new_draws = np.where(new_labels == UNLABELLED, samples, new_labels)
        self._old_positions += self._collect_positions(stays, old_labels, diff.was_counted)
        self._new_positions += self._collect_positions(stays, new_labels, diff.is_counted)
        old = Selection(old_draws, diff.was_counted, diff.is_removed | diff.is_changed)
        new = Selection(new_draws, diff.is_counted, diff.is_added | diff.is_changed)
        old_votes, new_votes, visitor_entries = recount_visitors(
            self._ledger,
            self._artifact.catalogue,
            self._key,
            stays.user_index,
            group.user_ids,
            old,
            new,
            diff.is_migrated,
        )
        old_rows = stays.rows.copy()
        old_rows["departure_ms"] *= (diff.old_tags & HAS_DEPARTURE_FLAG) > 0
        self._old_counts += self._count_visits(old_rows, stays.user_index, old, old_votes)
        self._new_counts += self._count_visits(stays.rows, stays.user_index, new, new_votes)
        self._old_visitors += old_votes.distinct_visitors
        self._new_visitors += new_votes.distinct_visitors
        self._visitor_updates.append(visitor_entries)
        self._deleted_entries.append(diff.old_entries[old.differs | diff.is_migrated])
        self._inserted_entries.append(diff.new_entries[new.differs | (diff.is_migrated & diff.is_counted)])

    def _collect_positions(self, stays: LabelledStays, labels: Ints, is_counted: Bools) -> VisitorPositions:
        is_counted = is_counted & (self._artifact.settings.visitor_kernel is not None)
        labels = np.where(is_counted, labels, UNLABELLED)
        return VisitorPositions.from_stays(self._artifact.catalogue, stays.rows, stays.user_index, labels)

    def _count_visits(self, rows: Structs, user_index: Ints, selection: Selection, votes: Votes) -> VisitCounts:
        mask = selection.is_counted
        return VisitCounts.from_stays(
            self._artifact.catalogue,
            self._categories,
            rows[mask],
            user_index[mask],
            selection.draws[:, mask],
            votes.scales,
        )

    def build_artifact(self) -> ModelArtifact:
        artifact = self._artifact
        catalogue = artifact.catalogue
        categories = self._categories
        # Each term is suppressed separately, so that a refresh with one or two visitors of a POI adds only their count.
        stored_counts = artifact.counts.suppress_small_counts(catalogue, categories)
        old_counts = self._old_counts.suppress_small_counts(catalogue, categories, self._old_visitors)
        new_counts = self._new_counts.suppress_small_counts(catalogue, categories, self._new_visitors)
        counts = stored_counts.replace_contribution(old_counts, new_counts).suppress_small_counts(catalogue, categories)
        positions = artifact.positions.replace_contribution(self._old_positions, self._new_positions)
        stay_count = artifact.settings.stay_count + self._stay_counts["added"] - self._stay_counts["removed"]
        return artifact.replace_statistics(
            replace(artifact.settings, stay_count=stay_count),
            PoiStatistics(catalogue, categories, counts, positions),
            artifact.index,
            self._build_ledger(),
        )

    def _build_ledger(self) -> Ledger:
        ledger = self._ledger
        deleted = np.concatenate(self._deleted_entries)
        return replace(
            update_visitors(ledger, self._visitor_updates),
            stays=np.sort(np.concatenate([ledger.stays[~np.isin(ledger.stays, deleted)], *self._inserted_entries])),
            migrated_stays=ledger.migrated_stays[~np.isin(ledger.migrated_stays, deleted)],
        )

    def format_summary(self) -> str:
        counts = self._stay_counts
        summary = f"{counts['added']:,} stays added, and {counts['unchanged']:,} skipped that it had counted before."
        if counts["changed"] or counts["removed"]:
            summary += (
                f" {counts['changed']:,} were counted anew, as confirmed or ended, and {counts['removed']:,} taken out."
            )
        return summary


def _recover_labels(
    predictor: Predictor, stays: LabelledStays, diff: _LedgerDiff, rng: np.random.Generator
) -> tuple[Ints, Ints, Ints]:
    """Return the labels under which `stays` were counted, those under which they count now, and sampled labels.

    The first two are (stays,), and may be UNLABELLED. The samples (DRAW_COUNT, stays) replace those entries.
    """
    catalogue = predictor.artifact.catalogue
    rows = predictor.assign_initial_pois(stays.apply_labels(catalogue, ~diff.is_changed))
    ranking = rank_parallel(predictor, stays.build_windows(rows, LOOKAHEAD_STAYS), _RANKING_SIZE, merge_tenants=False)

    # A tag is only a hash of the old label, so compare it with the tag of each plausible label.
    plausible_labels = np.column_stack([stays.labels, np.full(len(rows), NO_POI_LABEL), ranking.pois])
    is_match = compute_label_tags(catalogue, plausible_labels) == (diff.old_tags & LABEL_MASK)[:, None]
    first_matches = plausible_labels[np.arange(len(rows)), is_match.argmax(axis=1)]
    old_labels = np.where(is_match.any(axis=1), first_matches, UNLABELLED)

    return old_labels, np.where(diff.keeps_old_label, old_labels, stays.labels), _sample_labels(ranking, rng)


def _sample_labels(ranking: Ranking, rng: np.random.Generator) -> Ints:
    """Return (DRAW_COUNT, stays) labels by systematic sampling, which has less variance than independent draws."""
    stay_count = len(ranking.pois)
    outcomes = np.column_stack([ranking.pois, np.full(stay_count, NO_POI_LABEL)])
    cumulative = np.column_stack([ranking.probabilities, ranking.no_poi_probability]).cumsum(axis=1)
    thresholds = (np.arange(DRAW_COUNT)[:, None] + rng.random(stay_count)) / DRAW_COUNT * cumulative[:, -1]
    return np.array(
        [outcomes[np.arange(stay_count), (cumulative < threshold[:, None]).sum(axis=1)] for threshold in thresholds]
    )
