"""Terminal output: progress bars, tables, the summary of rejected rows, and the map that `explain` prints."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from poiformer.cli.options import parse_column_overrides
from poiformer.io.rejections import open_rejection_log
from poiformer.utils.progress import ProgressCallback, ProgressReporter

if TYPE_CHECKING:
    from poiformer.inference.explain import Explanation
    from poiformer.ingest.timestamps import DateOrder
    from poiformer.io.sources import LayoutKwargs

_EXIT_ROWS_REJECTED = 3
# In characters. A character is about twice as tall as it is wide, so the map is roughly square.
_MAP_WIDTH = 45
_MAP_HEIGHT = 21
_MIN_MAP_RADIUS_M = 10

# Markup is disabled, so that text from the input is never interpreted as markup.
stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def print_line(text: str) -> None:
    stdout_console.print(_replace_unprintable(text), soft_wrap=True)


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


@contextmanager
def show_progress() -> Iterator[ProgressReporter]:
    """Yield a reporter that draws a progress bar if stderr is a terminal, and otherwise prints each stage's name."""
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=stderr_console, disable=not stderr_console.is_terminal, transient=True) as progress:

        def start_stage(name: str, total: int | None) -> ProgressCallback:
            if not stderr_console.is_terminal:
                stderr_console.print(f"{name}...")
            for previous_task_id in progress.task_ids:
                progress.remove_task(previous_task_id)
            task_id = progress.add_task(name, total=total)
            return lambda increment: progress.advance(task_id, increment) if task_id in progress.task_ids else None

        yield start_stage


@contextmanager
def open_read_context(
    output_path: Path,
    column_overrides: list[str] | None,
    timezone: str | None = None,
    date_order: DateOrder | None = None,
    paper_noise: bool = False,
    *,
    file_format: str | None = None,
    header: str | None = None,
) -> Iterator[LayoutKwargs]:
    """Yield the API's keyword arguments for reading input. Rejected rows are written to a file beside `output_path`.

    If a row was rejected, print a summary after the block, and exit with status 3.
    """
    with open_rejection_log(output_path) as rejection_log:
        yield {
            "columns": parse_column_overrides(column_overrides),
            "timezone": timezone,
            "date_order": date_order,
            "on_rejected": rejection_log,
            "paper_noise": paper_noise,
            "format": file_format,
            "header": header,
        }
    if first := rejection_log.first_rejection:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in rejection_log.reason_counts.most_common())
        message = f"Rejected rows ({reasons}) are listed in {rejection_log.path}. Row {first.row}: {first.message}"
        stderr_console.print(_replace_unprintable(message), soft_wrap=True)
        raise typer.Exit(_EXIT_ROWS_REJECTED)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left_aligned_count: int = 1) -> None:
    """Print a table whose first `left_aligned_count` columns are left-aligned, and the others right-aligned."""
    table = Table(box=None, pad_edge=False)
    for column_index, name in enumerate(header):
        table.add_column(name, justify="left" if column_index < left_aligned_count else "right")
    for row in rows:
        table.add_row(*map(_replace_unprintable, row))
    console = stdout_console
    if not console.is_terminal:  # the default width would wrap the cells
        console = Console(markup=False, highlight=False, emoji=False, width=200)
    console.print(table)


def print_explanation(explanation: Explanation) -> None:
    header = ["candidate", "categories", "away", "probability", *explanation.outcomes[0].parts]
    rows = [
        [
            f"{rank} {(outcome.name or outcome.poi_id or 'no catalogued place')[:28]}",
            ", ".join(outcome.categories)[:24],
            f"{math.hypot(*outcome.offset_m):.0f} m" if outcome.offset_m else "",
            f"{outcome.probability:.3f}",
            *(f"{contribution:+.1f}" for contribution in outcome.parts.values()),
        ]
        for rank, outcome in enumerate(explanation.outcomes, 1)
    ]
    print_table(header, rows, left_aligned_count=2)
    print_line("Each signal's part is in log odds, against the mean of the rows.")
    _print_map(explanation)


def _print_map(explanation: Explanation) -> None:
    """Draw the stay at the centre, each candidate as its rank, and the user's other stays as dots."""
    ranked_outcomes = reversed(list(enumerate(explanation.outcomes, 1)))
    candidate_markers = [(str(rank), outcome.offset_m) for rank, outcome in ranked_outcomes if outcome.offset_m]
    stay_markers = [*((".", offset_m) for offset_m in explanation.other_stays_m), ("X", (0, 0))]
    radius_m = max([_MIN_MAP_RADIUS_M, *(abs(metres) for _, offset_m in candidate_markers for metres in offset_m)])
    grid = [[" "] * _MAP_WIDTH for _ in range(_MAP_HEIGHT)]
    for symbol, (east_m, north_m) in [*stay_markers, *candidate_markers]:
        if max(abs(east_m), abs(north_m)) <= radius_m:
            row = grid[round((1 - north_m / radius_m) * (_MAP_HEIGHT // 2))]
            column = round((1 + east_m / radius_m) * (_MAP_WIDTH // 2))
            # Use the nearest cell of the row that is empty or contains only a dot.
            free_column = min(range(_MAP_WIDTH), key=lambda index: (row[index] not in " .", abs(index - column)))
            row[free_column] = symbol
    print_line(f"┌{'─' * _MAP_WIDTH}┐")
    for row in grid:
        print_line(f"│{''.join(row)}│")
    print_line(f"└{'─' * _MAP_WIDTH}┘")
    print_line(f"{2 * radius_m:.0f} m across, north up. X is the stay; dots are the user's other stays.")
