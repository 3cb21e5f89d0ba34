"""The public `Model` class, and `load`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import polars as pl

from poiformer.batch.attribute import (
    Lookahead,
    attribute_groups,
    map_passthrough_names,
    resolve_lookahead,
    validate_keep,
)
from poiformer.errors import InvalidOptionError, StayNotFoundError
from poiformer.features.windows import Windows
from poiformer.inference.explain import Explanation, explain_targets
from poiformer.inference.options import VisitOptions
from poiformer.inference.predictor import Predictor
from poiformer.inference.visit_builder import VisitBuilder
from poiformer.io.paths import check_output
from poiformer.io.sources import LayoutKwargs, ReadKwargs, ReadOptions, Source, get_source_name, unwrap_pings
from poiformer.io.stays import read_stays
from poiformer.io.writers import VISIT_OUTPUT, write_output
from poiformer.model import persistence
from poiformer.model.artifact import LabelCoverage, ModelArtifact
from poiformer.model.config import Device
from poiformer.review.page import is_review_page, render_review_page
from poiformer.review.sampling import sample_review_stays, select_user_stays
from poiformer.schema.polars_schemas import VISIT_SCHEMA
from poiformer.schema.row_layout import LOOKAHEAD_STAYS
from poiformer.schema.visits import Status
from poiformer.utils.atomic_write import check_replaceable, open_replacement
from poiformer.utils.progress import ProgressReporter, ignore_progress

if TYPE_CHECKING:
    from poiformer.monitoring.drift.rules import FeedWarning

type StrPath = str | PathLike[str]

_MAX_JOBS = 1024
_MAX_REVIEW_STAYS = 1000


class Model:
    """A trained model, as returned by `train`, `load`, `refresh` and `rollback`."""

    def __init__(
        self,
        trained: ModelArtifact,
        device: Device = "auto",
        changes: Sequence[str] = (),
        warnings: Sequence[FeedWarning] = (),
    ) -> None:
        self._artifact = trained
        self.changes = changes  # sentences that describe what `refresh` changed
        self.warnings = warnings  # the data quality warnings about the stays passed to `train`
        self._predictor = Predictor(trained, device)

    @property
    def version(self) -> str:
        return self._artifact.version

    @property
    def labels(self) -> LabelCoverage:
        """The label coverage of the training stays."""
        return self._artifact.settings.labels

    def describe(self) -> str:
        """Return a one-line summary: the version, the training data and the estimated position noise."""
        settings = self._artifact.settings
        noise = settings.observation.noise
        training_data = "no stays (catalogue only)"
        if settings.stay_count:
            training_data = f"{settings.stay_count:,} stays, labels {self.labels}"
        return (
            f"Model {self.version}: {len(self._artifact.catalogue):,} POIs, {training_data}. "
            f"Noise: 68% within {noise.compute_radius_m(0.68):.0f} m; "
            f"candidates within {noise.compute_search_radius_m():.0f} m."
        )

    def attribute(
        self,
        stays: Source,
        out: StrPath | None = None,
        *,
        status: Status = "final",
        lookahead: Lookahead | None = None,
        top_k: int = 5,
        redact: Sequence[str] = (),
        generation: int = 0,
        history: Source | None = None,
        keep: Sequence[str] = (),
        jobs: int | None = None,
        progress: ProgressReporter = ignore_progress,
        **read_kwargs: Unpack[ReadKwargs],
    ) -> Any:
        """Return one visit for each of `stays`, sorted by user and arrival.

        The result is a pandas frame if `stays` is one, and otherwise a Polars frame. If `out` is set, the visits are
        written to that file in bounded memory instead, and the result is their count.

        `lookahead` is the number of the user's later stays that each final visit reads: 4 by default, or "all".
        `history` contains earlier stays, which provide context and get no visits. `keep` names input columns to copy
        into the visits. `jobs` is the number of threads, by default one for each core.
        """
        lookahead_count = resolve_lookahead(status, lookahead)
        keep = validate_keep(stays, keep)
        if jobs is not None and not 1 <= jobs <= _MAX_JOBS:
            raise InvalidOptionError(f"--jobs must be between 1 and {_MAX_JOBS}, not {jobs}")
        builder = VisitBuilder(self._predictor, VisitOptions(top_k, redact, generation))
        groups = read_stays(stays, ReadOptions(**read_kwargs), self._artifact.catalogue, progress, history, keep)
        frames = attribute_groups(groups, builder, lookahead_count, keep, jobs, progress)
        schema = pl.Schema(VISIT_SCHEMA | dict.fromkeys(map_passthrough_names(keep).values(), pl.String))
        if out is not None:
            output_path = check_output(out, unwrap_pings(stays), unwrap_pings(history))
            return write_output(frames, output_path, VISIT_OUTPUT._replace(schema=schema))
        visits = pl.concat(list(frames) or [schema.to_frame()])
        return visits.to_pandas() if hasattr(unwrap_pings(stays), "iloc") else visits

    def explain(
        self,
        stays: Source,
        user_id: str | int,
        stay_id: str | int,
        *,
        redact: Sequence[str] = (),
        **read_kwargs: Unpack[LayoutKwargs],
    ) -> Explanation:
        """Explain the final visit of the stay with `user_id` and `stay_id`, ignoring that stay's own confirmation."""
        builder = VisitBuilder(self._predictor, VisitOptions(redact=redact))
        for group in read_stays(stays, ReadOptions(**read_kwargs, selected_user_id=user_id), self._artifact.catalogue):
            user_group = group.select_user(str(user_id))
            stay_index = user_group.stays["stay_id"].index_of(str(stay_id))
            if stay_index is not None:
                rows = self._predictor.assign_initial_pois(user_group.to_rows())
                windows = Windows.from_user_rows(rows, user_group.compute_user_indexes(), LOOKAHEAD_STAYS)
                return explain_targets(builder, windows.select(slice(stay_index, stay_index + 1)))[0]
        raise StayNotFoundError(f"{get_source_name(stays)} has no stay {stay_id!r} of user {user_id!r}")

    def review(
        self,
        stays: Source,
        out: StrPath,
        *,
        user_id: str | int | None = None,
        sample: int = 100,
        seed: int = 0,
        redact: Sequence[str] = (),
        progress: ProgressReporter = ignore_progress,
        **read_kwargs: Unpack[LayoutKwargs],
    ) -> None:
        """Write an HTML page to `out` for checking visits on a map and labelling them.

        The page shows the latest stays of `user_id` if that is set, and otherwise `sample` random stays.
        """
        if not 1 <= sample <= _MAX_REVIEW_STAYS:
            raise InvalidOptionError(f"--sample must be between 1 and {_MAX_REVIEW_STAYS}, not {sample}")
        if seed < 0:
            raise InvalidOptionError(f"--seed must be at least 0, not {seed}")
        output_path = check_output(out, unwrap_pings(stays))
        check_replaceable(output_path, is_review_page, "a review page")
        builder = VisitBuilder(self._predictor, VisitOptions(redact=redact))
        groups = read_stays(
            stays, ReadOptions(**read_kwargs, selected_user_id=user_id), self._artifact.catalogue, progress
        )
        if user_id is None:
            selection = sample_review_stays(groups, sample, seed)
        else:
            selection = select_user_stays(groups, str(user_id), _MAX_REVIEW_STAYS)
        if not selection:
            user_suffix = "" if user_id is None else f" of user {user_id!r}"
            raise StayNotFoundError(f"{get_source_name(stays)} has no stays{user_suffix}")
        progress("Explaining", None)
        with open_replacement(output_path) as file:
            file.write(render_review_page(builder, selection, user_id is None, seed).encode())


def load(model: StrPath, device: Device = "auto") -> Model:
    """Load the model that is saved in the directory `model`."""
    return Model(persistence.load_model(Path(model)), device)
