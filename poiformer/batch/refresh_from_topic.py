"""Updates a model's statistics with the new records of the stays topic, for `refresh --broker`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import msgspec
import polars as pl

from poiformer.batch.topic_events import TopicReader, TopicRecord
from poiformer.errors import RefreshRejectedError
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.inference.predictor import Predictor
from poiformer.ingest.frame_resolution import (
    IS_CONFIRMED,
    LABEL_COLUMNS,
    STAY_KEY_COLUMNS,
    resolve_versions,
    sort_stays,
)
from poiformer.ingest.version_order import RecordOrigin
from poiformer.io.partitioning import partition_by_user
from poiformer.io.stays import TrajectoryGroup
from poiformer.model.artifact import ModelArtifact
from poiformer.model.digest_key import DigestKey
from poiformer.monitoring.drift.rules import detect_drift
from poiformer.schema.fields import records_to_columns
from poiformer.schema.polars_schemas import STAY_SCHEMA, derive_polars_schema
from poiformer.schema.stays import Stay
from poiformer.training.fingerprints import FingerprintedStays, compute_fingerprints
from poiformer.training.refresh import refresh_statistics
from poiformer.utils.progress import ProgressReporter

_RECORD_SCHEMA = (
    STAY_SCHEMA
    | derive_polars_schema(RecordOrigin)
    | {"monotonic_timestamp_ms": pl.Int64, "offset": pl.Int64, "is_new": pl.Boolean}
)
# Drift warnings about faults that would corrupt the statistics.
_BLOCKING_WARNING_CODES = ("shifted", "rounded", "wrong_clock")
# Rejection reasons that suggest that refresh has other parsing options than the workers.
_MISCONFIGURATION_REASONS = ("no_schema_registry", "no_timezone", "no_date_order", "missing_field")


def count_topic_events(
    predictor: Predictor, reader: TopicReader, key: DigestKey, ignore_warnings: bool, progress: ProgressReporter
) -> tuple[ModelArtifact, list[str], int]:
    """Return the refreshed model, sentences that describe the changes, and the number of new records.

    The whole topic is read, because earlier stays are context and may since have been confirmed or removed.
    Raise RefreshRejectedError if most new records cannot be parsed with the reader's options, or, unless
    `ignore_warnings` is set, if drift detection finds a fault in the first group of users.
    """
    advance = progress("Reading the topic", None)
    new_record_count = 0
    unmatched_confirmation_count = 0

    def read_frames() -> Iterator[pl.DataFrame]:
        nonlocal new_record_count
        for batch in filter(None, reader):
            new_record_count += sum(record.is_new for record in batch)
            advance(len(batch))
            yield _build_frame(batch)
        unparsed_count = sum(reader.rejection_counts[reason] for reason in _MISCONFIGURATION_REASONS)
        if unparsed_count > new_record_count:
            [(top_reason, _)] = reader.rejection_counts.most_common(1)
            raise RefreshRejectedError(
                f"{unparsed_count:,} of the topic's new records cannot be read ({top_reason}): "
                "give refresh the workers' --column, --timezone, --date-order and --schema-registry"
            )

    def read_groups() -> Iterator[FingerprintedStays]:
        nonlocal unmatched_confirmation_count
        for group_index, (frame, _) in enumerate(partition_by_user(read_frames())):
            versions, unmatched_count = _list_versions(frame)
            unmatched_confirmation_count += unmatched_count
            if new_record_count and versions.height:
                group = _build_fingerprinted_stays(versions, predictor)
                if group_index == 0 and not ignore_warnings and group.is_current.any():
                    _check_drift(predictor, group)
                yield group

    artifact, summary = refresh_statistics(predictor, read_groups(), key, progress)
    if not new_record_count:
        summary = f"Topic {reader.topics.stays} has gained nothing since the last refresh."
    changes = [summary]
    if unmatched_confirmation_count:
        changes.append(
            f"{unmatched_confirmation_count:,} confirmations name stays that are not on the topic, "
            "and were not counted."
        )
    if rejected_count := reader.rejection_counts.total():
        changes.append(f"{rejected_count:,} records could not be read and were skipped, as they are by the workers.")
    settings = msgspec.structs.replace(artifact.settings, consumed_offsets=reader.end_offsets)
    return replace(artifact, settings=settings), changes, new_record_count


def _build_frame(batch: Iterable[TopicRecord]) -> pl.DataFrame:
    events, origins, timestamps_ms, offsets, is_new = zip(*batch, strict=True)
    columns = records_to_columns(events, Stay) | records_to_columns(origins, RecordOrigin)
    metadata_columns = {"monotonic_timestamp_ms": timestamps_ms, "offset": offsets, "is_new": is_new}
    return pl.DataFrame(columns | metadata_columns, _RECORD_SCHEMA)


def _list_versions(frame: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """Return every version of every stay in `frame`, and the number of new confirmations that match no stay.

    The versions have the further columns `is_current` and `sequence_number`, which is their order on the topic.
    """
    frame = frame.sort("monotonic_timestamp_ms", "offset").with_row_index("sequence_number")
    resolved = resolve_versions(frame, ["sequence_number"], {})
    # An earlier refresh may have counted a version that is now removed, under the label that its stay had then.
    labels = (
        frame.filter(IS_CONFIRMED)
        .unique(STAY_KEY_COLUMNS, keep="last", maintain_order=True)
        .select(*STAY_KEY_COLUMNS, *LABEL_COLUMNS)
    )
    replaced = resolved.replaced.update(labels, on=STAY_KEY_COLUMNS, include_nulls=True)
    versions = pl.concat([resolved.stays.with_columns(is_current=True), replaced.with_columns(is_current=False)])
    return sort_stays(versions), resolved.confirmations.filter("is_new").height


def _build_fingerprinted_stays(versions: pl.DataFrame, predictor: Predictor) -> FingerprintedStays:
    """Keep all current `versions`, and the latest version of each fingerprint that has no current one."""
    versions = versions.with_columns(fingerprint=compute_fingerprints(versions))
    is_preferred = pl.struct("is_current", "sequence_number").rank("ordinal", descending=True).over("fingerprint") == 1
    group = TrajectoryGroup(versions.filter(is_preferred | pl.col("is_current")), [], 0, 0)
    stays = LabelledStays.from_rows(group.to_rows(), group.compute_user_indexes(), predictor.artifact.catalogue)
    user_ids = group.stays["user_id"].unique(maintain_order=True).to_list()
    return FingerprintedStays(
        stays, user_ids, *(group.stays[name].to_numpy() for name in ("fingerprint", "is_current", "is_new"))
    )


def _check_drift(predictor: Predictor, group: FingerprintedStays) -> None:
    """Raise RefreshRejectedError if the new stays in `group` trigger one of _BLOCKING_WARNING_CODES.

    A scheduled refresh is unattended, and a faulty feed would permanently skew the statistics.
    """
    current_stays = group.stays[group.is_current]
    for warning in detect_drift(predictor, current_stays, group.may_be_new[group.is_current]).warnings:
        if warning.code in _BLOCKING_WARNING_CODES:
            raise RefreshRejectedError(
                f"{warning.message} The model is unchanged; pass --ignore-warnings to count these stays anyway."
            )
