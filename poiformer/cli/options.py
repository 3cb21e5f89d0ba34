"""Options that several commands share, and the parsers of their values.

Typer derives a flag from the parameter's name, unless the option declares one.
"""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import poiformer
from poiformer.errors import InvalidOptionError
from poiformer.model import config

_DURATION_UNITS = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def create_env_option(name: str, description: str, **option_kwargs: Any) -> Any:
    """Declare the flag --`name`, which falls back to the environment variable POIFORMER_<NAME>."""
    variable = "POIFORMER_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=description, envvar=variable, show_envvar=False, **option_kwargs)


def create_output_option(description: str, metavar: str = "FILE") -> Any:
    """Declare an option whose value must be a local path."""
    return typer.Option(help=description, metavar=metavar, parser=_parse_local_path)


def _parse_local_path(text: str) -> Path:
    if re.match(r"\w{2,}://", text):
        raise typer.BadParameter("it must be a local path; only inputs of stays, pings and POIs may be URLs")
    return Path(text)


def parse_duration(text: str, flag: str) -> timedelta:
    """Parse a duration such as "30s". `flag` names the option in the error message."""
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(ms|s|m|h|d)", text.strip().lower())
    if not match:
        raise InvalidOptionError(f"{flag} {text!r} is not a duration like 500ms, 30s, 15m, 24h or 90d")
    return timedelta(**{_DURATION_UNITS[match[2]]: float(match[1])})


def parse_duration_ms(text: str, flag: str) -> int:
    return parse_duration(text, flag) // timedelta(milliseconds=1)


def parse_column_overrides(values: list[str] | None) -> dict[str, str]:
    """Parse the values of --column into a mapping from field name to source column."""
    overrides: dict[str, str] = {}
    for value in values or ():
        field_name, _, source_column = value.partition("=")
        if not (field_name and source_column):
            raise InvalidOptionError(f"--column {value!r} must have the form FIELD=COLUMN, such as user_id=device")
        if overrides.setdefault(field_name.strip(), source_column) != source_column:
            raise InvalidOptionError(f"--column names two columns for the field {field_name.strip()}")
    return overrides


def parse_comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def select_source(stays: str | None, pings: str | None, required: bool = True) -> Any:
    """Convert --stays and --pings, which exclude each other, to the `stays` argument of the Python API."""
    if (stays and pings) or (required and not stays and not pings):
        raise typer.BadParameter("pass either --stays or --pings")
    return poiformer.Pings(pings) if pings else stays


def derive_output_path(stays: str | None, pings: str | None) -> Path:
    """Return the input's file name without its URL query and with glob characters replaced, as a relative path.

    A command that has no output file names its file of rejected rows after this path.
    """
    file_name = Path(re.sub(r"\?\w+=.*", "", stays or pings or "")).name
    return Path(re.sub(r"[*?]", "_", file_name))


# Inputs. They are str, because Path would collapse the double slash of s3://.
POIS_OPTION = typer.Option(help="POI catalogue: Parquet, CSV, JSON Lines or an OpenStreetMap extract.", metavar="FILE")
Stays = Annotated[
    str | None, typer.Option(help="Parquet, CSV or JSON Lines: a path, a quoted glob or an s3:// URL.", metavar="FILE")
]
Pings = Annotated[
    str | None,
    typer.Option(help="GPS pings instead of stays. Also GPX, Google Timeline and other apps.", metavar="FILE"),
]
Labels = Annotated[
    str | None, typer.Option(help="Confirmations of the stays, as saved by the review page.", metavar="FILE")
]
Column = Annotated[
    list[str] | None,
    create_env_option("column", "Read FIELD from the input's COLUMN. Repeatable.", metavar="FIELD=COLUMN"),
]
Timezone = Annotated[
    str | None,
    create_env_option("timezone", "Time zone of times without an offset: an IANA name, or local.", metavar="ZONE"),
]
DateOrder = Annotated[
    Literal["dmy", "mdy"] | None,
    create_env_option("date-order", "Whether dates such as 05/06/2026 start with the day or the month."),
]
UserId = Annotated[str | None, typer.Option(help="The user of records that name none.", metavar="ID")]
Format = Annotated[
    str | None, typer.Option("--format", help="Format of files whose name does not tell, such as csv.", metavar="NAME")
]
Header = Annotated[str | None, typer.Option(help="Column names of a CSV file that has none.", metavar="A,B,C")]
PaperNoise = Annotated[
    bool, typer.Option("--paper-noise", help="For NUMOSIM: position each stay at its poi_id, plus the paper's noise.")
]

# Inference
ModelDirectory = Annotated[Path, create_env_option("model", "Model directory.", metavar="DIR")]
Device = Annotated[config.Device, create_env_option("device", "Device that runs the network.")]
TopK = Annotated[int, create_env_option("top-k", "Number of candidates listed in a visit.")]
Redact = Annotated[
    str,
    create_env_option(
        "redact",
        "Comma-separated categories to withhold. sensitive is a built-in list.",
        metavar="TERMS",
        show_default=False,
    ),
]
Generation = Annotated[
    int, create_env_option("generation", "Has no effect: the visits of a later run replace earlier ones.")
]
FinalizeAfter = Annotated[
    str, create_env_option("finalize-after", "Maximum time that a stay waits for later stays.", metavar="DURATION")
]

# Kafka
Brokers = Annotated[str, create_env_option("broker", "Comma-separated Kafka broker addresses.", metavar="HOST:PORT")]
KafkaConfig = Annotated[
    Path | None,
    create_env_option("kafka-config", "TLS, SASL and registry settings, as key=value lines.", metavar="FILE"),
]
SchemaRegistry = Annotated[
    str | None,
    create_env_option("schema-registry", "Schema registry for Avro, Protobuf and JSON Schema.", metavar="URL"),
]
Group = Annotated[str, create_env_option("group", "Consumer group, and the prefix of the internal topics.")]
StaysTopic = Annotated[str, create_env_option("stays-topic", "Input topic for stays.")]
PingsTopic = Annotated[str | None, create_env_option("pings-topic", "Input topic for GPS pings.", metavar="NAME")]
VisitsTopic = Annotated[str, create_env_option("visits-topic", "Output topic for visits.")]
RejectedTopic = Annotated[str, create_env_option("rejected-topic", "Output topic for rejected records.")]
Partitions = Annotated[
    int, create_env_option("partitions", "Partition count of new topics, and the maximum number of active workers.")
]
