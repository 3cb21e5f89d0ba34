"""The commands that read and write data files: stays, attribute, simulate and traffic."""

from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer

import poiformer
from poiformer.cli import options


def run_stays(
    pings: Annotated[
        str, typer.Option(help="Parquet, CSV, JSON, GPX, Google Timeline and other apps.", metavar="FILE")
    ],
    out: Annotated[Path, options.create_output_option("Output file: .parquet, .csv or .jsonl.")],
    column: options.Column = None,
    timezone: options.Timezone = None,
    date_order: options.DateOrder = None,
    user_id: options.UserId = None,
    file_format: options.Format = None,
    header: options.Header = None,
) -> None:
    """Detect stays in GPS pings. Needs no model and no settings.

    \b
    poiformer stays --pings pings.csv --out stays.parquet
    """
    from poiformer.cli import display

    with display.open_read_context(
        out, column, timezone, date_order, file_format=file_format, header=header
    ) as read_kwargs:
        with display.show_progress() as progress:
            stay_count = poiformer.find_stays(pings, out, progress=progress, user_id=user_id, **read_kwargs)
        display.print_line(f"Wrote {stay_count:,} stays to {out}.")


def run_attribute(
    model: options.ModelDirectory,
    out: Annotated[Path, options.create_output_option("Output file: .parquet, .csv or .jsonl.")],
    stays: options.Stays = None,
    pings: options.Pings = None,
    status: Annotated[Literal["final", "provisional"], typer.Option(help="provisional ignores later stays.")] = "final",
    lookahead: Annotated[
        str | None, typer.Option(help="Later stays that each visit reads: a number, or all. Default: 4.", metavar="N")
    ] = None,
    history: Annotated[
        str | None, typer.Option(help="Earlier stays, which provide context and get no visits.", metavar="FILE")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="Copy this input column into the visits. Repeatable.", metavar="COLUMN")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(help="Number of threads. Default: one for each core.", metavar="N")
    ] = None,
    top_k: options.TopK = 5,
    redact: options.Redact = "",
    generation: options.Generation = 0,
    device: options.Device = "auto",
    column: options.Column = None,
    timezone: options.Timezone = None,
    date_order: options.DateOrder = None,
    user_id: options.UserId = None,
    file_format: options.Format = None,
    header: options.Header = None,
    paper_noise: options.PaperNoise = False,
) -> None:
    """Convert a file of stays or pings to a file of visits.

    \b
    poiformer attribute --model model --stays stays.csv --out visits.parquet
    """
    from poiformer.cli import display

    source = options.select_source(stays, pings)
    with display.open_read_context(
        out, column, timezone, date_order, paper_noise, file_format=file_format, header=header
    ) as read_kwargs:
        with display.show_progress() as progress:
            visit_count = poiformer.load(model, device).attribute(
                source,
                out,
                status=status,
                lookahead=int(lookahead) if lookahead and lookahead.isdecimal() else cast(Any, lookahead),
                top_k=top_k,
                redact=options.parse_comma_list(redact),
                generation=generation,
                history=history,
                keep=keep or (),
                jobs=jobs,
                progress=progress,
                user_id=user_id,
                **read_kwargs,
            )
        display.print_line(f"Wrote {visit_count:,} visits to {out}.")


def run_simulate(
    out: Annotated[Path, options.create_output_option("Output directory.", "DIR")],
    pois: Annotated[str | None, options.POIS_OPTION] = None,
    users: Annotated[int, typer.Option(min=5, max=200_000, help="Number of users. 20% are test users.")] = 1000,
    days: Annotated[int, typer.Option(min=1, max=365)] = 14,
    poi_count: Annotated[int, typer.Option(min=10, max=20_000_000, help="Number of synthetic POIs.")] = 3000,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    column: options.Column = None,
) -> None:
    """Generate labelled stays and test pings, in a synthetic city or in --pois.

    \b
    poiformer simulate --out city
    """
    from poiformer.cli import display
    from poiformer.io.pois import read_operating_pois
    from poiformer.io.sources import ReadOptions
    from poiformer.simulation.city import simulate_pois, write_city

    with display.open_read_context(out, column) as read_kwargs:
        catalogue = read_operating_pois(pois, ReadOptions(**read_kwargs)) if pois else simulate_pois(poi_count, seed)
        paths = write_city(out, catalogue, users, days, seed, with_pois=not pois)
        display.print_line(f"Wrote {', '.join(map(str, paths))}.")


def run_traffic(
    visits: Annotated[
        str, typer.Option(help="Output of attribute or tail: a path, a quoted glob or an s3:// URL.", metavar="FILE")
    ],
    out: Annotated[Path, options.create_output_option("Output file: .parquet, .csv or .jsonl.")],
    by: Annotated[
        Literal["day", "week"], typer.Option(help="Group by local day, or by week starting on Monday.")
    ] = "day",
    min_visitors: Annotated[int, typer.Option(help="Suppress counts with fewer visitors.", metavar="N")] = 5,
    everyone: Annotated[bool, typer.Option("--everyone", help="Also count residents, staff and passers-by.")] = False,
) -> None:
    """Count visits, visitors and dwell time for each POI, venue and brand.

    \b
    poiformer traffic --visits visits.parquet --out traffic.csv --by week
    """
    from poiformer.cli import display

    with display.open_read_context(out, None) as read_kwargs:
        with display.show_progress() as progress:
            row_count = poiformer.traffic(
                visits,
                out,
                by=by,
                min_visitors=min_visitors,
                everyone=everyone,
                progress=progress,
                on_rejected=read_kwargs["on_rejected"],
            )
        display.print_line(f"Wrote {row_count:,} rows to {out}.")
