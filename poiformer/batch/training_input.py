"""Reads labelled stays for training, refresh and evaluation, and checks them against the catalogue."""

from collections.abc import Iterator

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.errors import InvalidInputError
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.io.sources import ReadOptions, Source, get_source_name
from poiformer.io.stays import TrajectoryGroup, read_stays
from poiformer.training.fingerprints import FingerprintedStays
from poiformer.utils.arrays import Bools
from poiformer.utils.progress import ProgressReporter

_MIN_SHARE_INSIDE_AREA = 0.1  # of the training stays
_MAX_UNCHECKED_CONFIRMATIONS = 20  # with more, at least half of the confirmed POI ids must be in the catalogue


def read_labelled_stays(
    source: Source, options: ReadOptions, catalogue: Catalogue, progress: ProgressReporter
) -> Iterator[LabelledStays]:
    """Return the stays of `source` in groups. Each user is in only one group."""
    return (labelled for labelled, _ in _read_labelled_groups(source, options, catalogue, progress))


def read_evaluation_stays(
    source: Source, labels: Source | None, options: ReadOptions, catalogue: Catalogue, progress: ProgressReporter
) -> tuple[LabelledStays, Bools]:
    """Return all stays of `source`, and the mask of those to evaluate, which excludes history."""
    groups = _read_labelled_groups(source, options, catalogue, progress, labels)
    parts = [(labelled, group.stays["history"]) for labelled, group in groups]
    evaluation_mask = ~np.concatenate([is_history.to_numpy() for _, is_history in parts])
    if not evaluation_mask.any():
        raise InvalidInputError(f"{get_source_name(source)} holds no stays to evaluate: all are marked as history")
    return LabelledStays.concat(labelled for labelled, _ in parts), evaluation_mask


def read_training_stays(
    source: Source, labels: Source | None, options: ReadOptions, catalogue: Catalogue, progress: ProgressReporter
) -> Iterator[FingerprintedStays]:
    """Yield the stays of `source` with their fingerprints.

    After the last group, raise InvalidInputError if under _MIN_SHARE_INSIDE_AREA of them are in the catalogue's area.
    """
    stay_count = 0
    outside_area_count = 0
    for labelled, group in _read_labelled_groups(source, options, catalogue, progress, labels):
        stay_count += group.stays.height
        outside_area_count += group.outside_area_count
        yield FingerprintedStays.from_frame(labelled, group.stays)
    if stay_count - outside_area_count < _MIN_SHARE_INSIDE_AREA * stay_count:
        raise InvalidInputError(
            f"{get_source_name(source)}: {outside_area_count:,} of {stay_count:,} stays lie outside the catalogue's "
            f"area, and at least {_MIN_SHARE_INSIDE_AREA:.0%} must be inside: "
            "use a catalogue that covers them, or filter the stays to its area"
        )


def _read_labelled_groups(
    source: Source, options: ReadOptions, catalogue: Catalogue, progress: ProgressReporter, labels: Source | None = None
) -> Iterator[tuple[LabelledStays, TrajectoryGroup]]:
    """Yield the non-empty groups. Then raise InvalidInputError if there were none, or most POI ids were unknown."""
    stay_count = 0
    confirmed_count = 0
    matched_count = 0
    for group in read_stays(source, options, catalogue, progress, labels=labels):
        if group.stays.height:
            labelled = LabelledStays.from_rows(group.to_rows(), group.compute_user_indexes(), catalogue)
            stay_count += group.stays.height
            confirmed_count += group.stays["confirmed_poi_id"].count()
            matched_count += int(np.count_nonzero(labelled.labels >= 0))
            yield labelled, group
    if not stay_count:
        raise InvalidInputError(f"{get_source_name(source)} holds no stays")
    if confirmed_count > _MAX_UNCHECKED_CONFIRMATIONS and matched_count < confirmed_count / 2:
        raise InvalidInputError(
            f"{get_source_name(source)}: most confirmed_poi_id values are not in the catalogue "
            f"({confirmed_count - matched_count:,} of {confirmed_count:,}): check that both use the same POI ids"
        )
