"""Attributes complete trajectories on a thread pool. `Model.attribute` and Spark both use this module."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, get_args

import msgspec
import numpy as np
import polars as pl

from poiformer.errors import InvalidOptionError
from poiformer.features.windows import Windows
from poiformer.inference.parallel import TASK_SIZE, run_ordered
from poiformer.inference.visit_builder import VisitBuilder
from poiformer.ingest.field_mapping import PASSTHROUGH_PREFIX
from poiformer.io.sources import Pings, Source
from poiformer.io.stays import TrajectoryGroup
from poiformer.schema.polars_schemas import VISIT_SCHEMA
from poiformer.schema.row_layout import LOOKAHEAD_STAYS, MAX_LOOKAHEAD_STAYS, ROW_DTYPE, encode_rows_from_columns
from poiformer.schema.stays import Withdrawal
from poiformer.schema.visits import Status, build_notice, compute_revision
from poiformer.serialization.visit_encoding import build_visits_frame
from poiformer.utils.arrays import Ints
from poiformer.utils.progress import ProgressCallback, ProgressReporter
from poiformer.utils.time_units import get_current_time_ms

type Lookahead = int | Literal["all"]
type Task = Callable[[], pl.DataFrame]


def resolve_lookahead(status: Status, lookahead: Lookahead | None) -> int:
    """Return the number of later stays in each window, which is 0 only for the provisional pass."""
    if status not in get_args(Status):
        raise InvalidOptionError(f"status must be final or provisional, not {status!r}")
    if status == "provisional":
        if lookahead is not None:
            raise InvalidOptionError("--lookahead cannot be used with --status provisional, which reads no later stay")
        return 0
    if lookahead == "all":
        return MAX_LOOKAHEAD_STAYS
    if lookahead is None:
        return LOOKAHEAD_STAYS
    if type(lookahead) is not int or not 1 <= lookahead <= MAX_LOOKAHEAD_STAYS:
        raise InvalidOptionError(
            f"--lookahead must be all or a number from 1 to {MAX_LOOKAHEAD_STAYS}, not {lookahead!r}"
        )
    return lookahead


def validate_keep(stays: Source, keep: Sequence[str]) -> list[str]:
    """Return the distinct column names in `keep`, which may be a single name. Pings cannot have passthrough columns."""
    if keep and isinstance(stays, Pings):
        raise InvalidOptionError(
            "--keep cannot be used with pings, because a stay has many input rows: join the columns by user_id instead"
        )
    return list(dict.fromkeys([keep] if isinstance(keep, str) else keep))


def map_passthrough_names(keep: Sequence[str]) -> dict[str, str]:
    """Map the internal name of each column in `keep` to its output name. A visit field's name gets a prefix."""
    return {PASSTHROUGH_PREFIX + name: f"input_{name}" if name.lower() in VISIT_SCHEMA else name for name in keep}


def attribute_groups(
    groups: Iterable[TrajectoryGroup],
    builder: VisitBuilder,
    lookahead_count: int,
    keep: Sequence[str],
    jobs: int | None,
    progress: ProgressReporter,
    started_ms: int | None = None,
) -> Iterator[pl.DataFrame]:
    """Yield frames of visits in the order of the stays, with each group's removal notices after its visits.

    History stays get no visit. `lookahead_count` is from `resolve_lookahead`.
    `jobs` is the thread count, or None for all cores.
    The revisions derive from `started_ms`, the start of the run in epoch ms, which defaults to the current time.
    """
    clock_ms = started_ms or get_current_time_ms()
    revision = compute_revision(clock_ms, lookahead_count > 0)

    def generate_tasks() -> Iterator[Task]:
        output_names = map_passthrough_names(keep)
        advance = None  # created with the first group, which has the total row count
        for group in groups:
            advance = advance or progress("Attributing", group.input_row_count)
            stays = group.stays.with_columns(user_index=group.compute_user_indexes())
            target_indexes = (~stays["history"]).arg_true().to_numpy().astype(np.int64)
            advance(stays.height - len(target_indexes))
            for start in range(0, len(target_indexes), TASK_SIZE):
                task_indexes = target_indexes[start : start + TASK_SIZE]
                yield partial(
                    _build_visits, builder, stays, task_indexes, lookahead_count, revision, output_names, advance
                )
            yield partial(_build_notices, group, clock_ms, output_names)

    return run_ordered(generate_tasks(), jobs)


def _build_visits(
    builder: VisitBuilder,
    stays: pl.DataFrame,
    target_indexes: Ints,
    lookahead_count: int,
    revision: int,
    output_names: Mapping[str, str],
    advance: ProgressCallback,
) -> pl.DataFrame:
    """Return the visits of `stays[target_indexes]`. Only the stays in those targets' windows are encoded as rows."""
    user_indexes = stays["user_index"].to_numpy()
    trajectory_starts = user_indexes.searchsorted(user_indexes[target_indexes])
    trajectory_ends = user_indexes.searchsorted(user_indexes[target_indexes], "right")
    covered_indexes = Windows.from_targets(
        np.empty(0, ROW_DTYPE), trajectory_starts, target_indexes, trajectory_ends, lookahead_count
    ).get_covered_indices()
    rows = builder.predictor.assign_initial_pois(encode_rows_from_columns(stays[covered_indexes]))
    windows = Windows.from_user_rows(rows, user_indexes[covered_indexes], lookahead_count)
    target_windows = windows.select(covered_indexes.searchsorted(target_indexes))
    targets = stays[target_indexes]
    revisions = np.full(len(target_indexes), revision)
    visits = builder.build(target_windows, targets["user_id"].to_list(), targets["stay_id"].to_list(), revisions)
    advance(len(target_indexes))
    return build_visits_frame(visits.columns).with_columns(_select_passthrough_columns(targets, output_names))


def _build_notices(group: TrajectoryGroup, clock_ms: int, output_names: Mapping[str, str]) -> pl.DataFrame:
    """Return one notice for each withdrawal and erasure in `group`.

    An erasure is dated 1 ms before `clock_ms`, so that it does not erase this run's visits of the user's later stays.
    """
    notices = [
        build_notice(removal.user_id, removal.stay_id, clock_ms)
        if isinstance(removal, Withdrawal)
        else build_notice(removal.user_id, None, clock_ms - 1)
        for removal in group.removals
    ]
    frame = pl.DataFrame(list(map(msgspec.structs.asdict, notices)), VISIT_SCHEMA)
    return frame.with_columns(_select_passthrough_columns(group.stays.clear(len(notices)), output_names))


def _select_passthrough_columns(stays: pl.DataFrame, output_names: Mapping[str, str]) -> list[pl.Series]:
    null_column = pl.Series(dtype=pl.String).clear(stays.height)  # a file of only removals lacks these columns
    return [
        stays.get_column(internal_name, default=null_column).alias(output_name)
        for internal_name, output_name in output_names.items()
    ]
