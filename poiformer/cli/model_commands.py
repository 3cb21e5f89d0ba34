"""The commands that write a model directory: train, refresh and rollback."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import poiformer
from poiformer.cli import options

_OutputDirectory = Annotated[Path, options.create_output_option("Output model directory.", "DIR")]
_KeyFile = Annotated[
    Path | None,
    typer.Option(
        help="Secret key for the model's digests of stays. "
        "Default: POIFORMER_KEY_FILE, or ~/.config/poiformer/digest.key.",
        metavar="FILE",
    ),
]


def run_train(
    pois: Annotated[str, options.POIS_OPTION],
    out: _OutputDirectory,
    stays: Annotated[str | None, typer.Option(help="Stays with all, some or no labels.", metavar="FILE")] = None,
    pings: options.Pings = None,
    labels: options.Labels = None,
    method: Annotated[Literal["full", "paper"], typer.Option(help="paper is equation 6 as published.")] = "full",
    effort: Annotated[float, typer.Option(help="Scales the network's training time.")] = 1.0,
    seed: int = 0,
    key_file: _KeyFile = None,
    device: options.Device = "auto",
    column: options.Column = None,
    timezone: options.Timezone = None,
    date_order: options.DateOrder = None,
    user_id: options.UserId = None,
    file_format: options.Format = None,
    header: options.Header = None,
    paper_noise: options.PaperNoise = False,
) -> None:
    """Train a model on a POI catalogue and, optionally, stays.

    \b
    poiformer train --pois places.parquet --stays stays.csv --out model
    """
    from poiformer.cli import display

    with display.open_read_context(
        out, column, timezone, date_order, paper_noise, file_format=file_format, header=header
    ) as read_kwargs:
        with display.show_progress() as progress:
            model = poiformer.train(
                pois,
                options.select_source(stays, pings, required=False),
                out,
                labels=labels,
                method=method,
                effort=effort,
                seed=seed,
                key_file=key_file,
                device=device,
                progress=progress,
                user_id=user_id,
                **read_kwargs,
            )
        display.print_line(model.describe())


def run_refresh(
    model: options.ModelDirectory,
    out: _OutputDirectory,
    pois: Annotated[str | None, options.POIS_OPTION] = None,
    stays: Annotated[str | None, typer.Option(help="Stays that the model has not seen.", metavar="FILE")] = None,
    pings: options.Pings = None,
    labels: options.Labels = None,
    allow_loss: Annotated[
        bool, typer.Option("--allow-loss", help="Accept a catalogue that lacks over a quarter of the model's POIs.")
    ] = False,
    key_file: _KeyFile = None,
    device: options.Device = "auto",
    column: options.Column = None,
    timezone: options.Timezone = None,
    date_order: options.DateOrder = None,
    user_id: options.UserId = None,
    file_format: options.Format = None,
    header: options.Header = None,
    # POIFORMER_BROKER is not read: it may be set for the workers, and must not redirect a refresh from files.
    broker: Annotated[str | None, typer.Option(help="Read the stays from Kafka.", metavar="HOST:PORT")] = None,
    kafka_config: options.KafkaConfig = None,
    schema_registry: options.SchemaRegistry = None,
    stays_topic: options.StaysTopic = "stays",
    pings_topic: Annotated[
        str | None, options.create_env_option("pings-topic", "Also apply the erasures in this topic.", metavar="NAME")
    ] = None,
    ignore_warnings: Annotated[
        bool,
        typer.Option("--ignore-warnings", help="Count a topic's stays despite warnings about positions or times."),
    ] = False,
) -> None:
    """Update a model with a new catalogue, stays or confirmations, without retraining.

    \b
    poiformer refresh --model model --pois places-june.parquet --out model
    poiformer refresh --model model --broker 127.0.0.1:9092 --out model
    """
    from poiformer.cli import display

    if broker and (pois or stays or pings or labels):
        raise typer.BadParameter("pass either --broker or input files; to use both, run refresh twice")
    with display.open_read_context(
        out, column, timezone, date_order, file_format=file_format, header=header
    ) as read_kwargs:
        with display.show_progress() as progress:
            if broker:
                from poiformer.api.topic_refresh import refresh_from_topic
                from poiformer.io.sources import ReadOptions
                from poiformer.kafka.config import ConnectionConfig
                from poiformer.kafka.topics import Topics

                connection = ConnectionConfig.from_options(broker, kafka_config, schema_registry)
                topics = Topics(stays=stays_topic, pings=pings_topic)
                read_options = ReadOptions(user_id=user_id, **read_kwargs)
                refreshed_model = refresh_from_topic(
                    model, out, connection, topics, read_options, ignore_warnings, key_file, device, progress
                )
            else:
                source = options.select_source(stays, pings, required=False)
                refreshed_model = poiformer.refresh(
                    model,
                    pois,
                    source,
                    out,
                    labels=labels,
                    allow_loss=allow_loss,
                    key_file=key_file,
                    device=device,
                    progress=progress,
                    user_id=user_id,
                    **read_kwargs,
                )
        for line in (*refreshed_model.changes, refreshed_model.describe()):
            display.print_line(line)


def run_rollback(model: options.ModelDirectory) -> None:
    """Restore the model that the last refresh replaced. A second rollback undoes the first.

    \b
    poiformer rollback --model model
    """
    from poiformer.cli import display

    display.print_line(poiformer.rollback(model, "cpu").describe())
