"""The commands that measure and inspect accuracy: evaluate, explain and review."""

from pathlib import Path
from typing import Annotated

import typer

import poiformer
from poiformer.cli import options


def run_evaluate(
    model: options.ModelDirectory,
    stays: options.Stays = None,
    pings: options.Pings = None,
    labels: options.Labels = None,
    compare: Annotated[
        str | None,
        typer.Option(help="Training stays, on which to fit baselines and ablations.", metavar="FILE"),
    ] = None,
    report: Annotated[Path | None, options.create_output_option("Also write an HTML report.", "FILE.html")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    redact: options.Redact = "",
    finalize_after: options.FinalizeAfter = "24h",
    device: options.Device = "auto",
    column: options.Column = None,
    timezone: options.Timezone = None,
    date_order: options.DateOrder = None,
    user_id: options.UserId = None,
    file_format: options.Format = None,
    header: options.Header = None,
    paper_noise: options.PaperNoise = False,
) -> None:
    """Measure accuracy against nearest POI, with the labels hidden from the model.

    \b
    poiformer evaluate --model model --stays test.parquet --report report.html
    """
    import msgspec

    from poiformer.cli import display
    from poiformer.evaluation import summary

    source = options.select_source(stays, pings)
    finalize_timeout = options.parse_duration(finalize_after, "--finalize-after")
    output_path = report or options.derive_output_path(stays, pings)
    with display.open_read_context(
        output_path, column, timezone, date_order, paper_noise, file_format=file_format, header=header
    ) as read_kwargs:
        with display.show_progress() as progress:
            evaluation = poiformer.evaluate(
                model,
                source,
                labels=labels,
                compare=compare,
                report=report,
                redact=options.parse_comma_list(redact),
                finalize_after=finalize_timeout,
                device=device,
                progress=progress,
                user_id=user_id,
                **read_kwargs,
            )
        if as_json:
            typer.echo(msgspec.json.format(msgspec.json.encode(evaluation)))
            return
        if rows := summary.format_table_rows(evaluation):
            display.print_table(summary.TABLE_HEADER, rows)
        for line in summary.format_notes(evaluation):
            display.print_line(line)
        for warning in evaluation.warnings:
            display.print_line(f"Warning: {warning.message}")


def run_explain(
    model: options.ModelDirectory,
    user_id: Annotated[str, typer.Option(metavar="ID")],
    stay_id: Annotated[str, typer.Option(help="The visit's stay_id.", metavar="ID")],
    stays: options.Stays = None,
    pings: options.Pings = None,
    redact: options.Redact = "",
    column: options.Column = None,
    timezone: options.Timezone = None,
    date_order: options.DateOrder = None,
    file_format: options.Format = None,
    header: options.Header = None,
) -> None:
    """Show the candidates of one stay, and what contributed to their scores.

    \b
    poiformer explain --model model --stays stays.csv --user-id u7 --stay-id s12
    """
    from poiformer.cli import display

    source = options.select_source(stays, pings)
    with display.open_read_context(
        options.derive_output_path(stays, pings), column, timezone, date_order, file_format=file_format, header=header
    ) as read_kwargs:
        explanation = poiformer.load(model, "cpu").explain(
            source, user_id, stay_id, redact=options.parse_comma_list(redact), **read_kwargs
        )
        display.print_explanation(explanation)


def run_review(
    model: options.ModelDirectory,
    out: Annotated[Path, options.create_output_option("Output HTML file.", "FILE.html")],
    stays: options.Stays = None,
    pings: options.Pings = None,
    user_id: Annotated[
        str | None, typer.Option(help="Show this user's latest stays instead of a sample.", metavar="ID")
    ] = None,
    sample: Annotated[int, typer.Option(help="Number of stays to sample.")] = 100,
    seed: int = 0,
    redact: options.Redact = "",
    column: options.Column = None,
    timezone: options.Timezone = None,
    date_order: options.DateOrder = None,
    file_format: options.Format = None,
    header: options.Header = None,
) -> None:
    """Write an HTML page for checking visits on a map and saving them as labels.

    \b
    poiformer review --model model --stays stays.csv --out review.html
    """
    from poiformer.cli import display

    source = options.select_source(stays, pings)
    with display.open_read_context(
        out, column, timezone, date_order, file_format=file_format, header=header
    ) as read_kwargs:
        with display.show_progress() as progress:
            poiformer.load(model, "cpu").review(
                source,
                out,
                user_id=user_id,
                sample=sample,
                seed=seed,
                redact=options.parse_comma_list(redact),
                progress=progress,
                **read_kwargs,
            )
        display.print_line(f"Wrote {out}. It contains people's positions: share it as you would their stays.")
