"""The entry point of the `poiformer` command: the command table, process setup and error reporting."""

import errno
import gc
import logging
import os
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

from poiformer.cli import evaluation_commands, file_commands, kafka_commands, model_commands
from poiformer.errors import PoiformerError
from poiformer.utils.disk_errors import translate_disk_full_errors

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130
_INPUT_FLAGS = ("--pois", "--stays", "--pings", "--history", "--labels", "--visits")
_COMMANDS: dict[str, Callable[..., None]] = {  # in the order of --help
    "demo": kafka_commands.run_demo,
    "stays": file_commands.run_stays,
    "train": model_commands.run_train,
    "refresh": model_commands.run_refresh,
    "rollback": model_commands.run_rollback,
    "attribute": file_commands.run_attribute,
    "traffic": file_commands.run_traffic,
    "evaluate": evaluation_commands.run_evaluate,
    "explain": evaluation_commands.run_explain,
    "review": evaluation_commands.run_review,
    "simulate": file_commands.run_simulate,
    "worker": kafka_commands.run_worker,
    "topics": kafka_commands.run_topics,
    "broker": kafka_commands.run_broker,
    "send": kafka_commands.run_send,
    "tail": kafka_commands.run_tail,
}


class _Command(TyperCommand):
    """Refuses a repeated option that takes a single value. Typer would silently keep its last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, options = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(options).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                hint = "; to read several files, pass a quoted glob" if option.opts[0] in _INPUT_FLAGS else ""
                ctx.fail(f"{option.opts[0]} was given {count} times, but takes one value{hint}")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="""Attribute stays and GPS pings to the points of interest (POIs) that a person visited.

    \b
    poiformer demo
    poiformer train --pois places.parquet --stays stays.csv --out model
    poiformer attribute --model model --stays stays.csv --out visits.csv
    poiformer worker --model model --broker 127.0.0.1:9092
    """,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for name, function in _COMMANDS.items():
    app.command(name, cls=_Command)(function)


def main() -> None:
    _configure_process()
    exit_status = _EXIT_FAILURE
    try:
        exit_status = _run_app()
        sys.stderr.flush()
    finally:  # also if the flush fails because stderr is a file on a full disk
        # Skip interpreter shutdown: a worker's Kafka threads may never exit, and everything else has cleaned up.
        os._exit(exit_status)


def _configure_process() -> None:
    # The network's operations are too small to parallelize, and on a busy machine the threads mostly wait for each
    # other, which slows the run down.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # Batches allocate many objects and few reference cycles, so collections are made rare. Imports allocate even
    # more, so the first collection has a higher threshold.
    gc.set_threshold(1_000_000)
    gc.callbacks.append(lambda phase, counts: gc.set_threshold(50_000))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("poiformer").setLevel(logging.INFO)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # every relevant error is also raised
    # Convert these signals to KeyboardInterrupt, so that they run the same cleanup as Ctrl-C.
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)


def _run_app() -> int:
    """Run the command in sys.argv, and return its exit status. An expected error is printed as a single line."""
    try:
        with translate_disk_full_errors(None):
            try:
                return app(prog_name="poiformer", standalone_mode=False) or 0
            finally:
                sys.stdout.flush()
    except KeyboardInterrupt, typer.Abort:
        return _EXIT_INTERRUPTED
    except PoiformerError as error:
        _print_error(str(error))
        return _EXIT_FAILURE
    except OSError as error:
        filename = error.filename
        if error.errno == errno.ENOSPC and not filename:  # the error of every other write has a filename
            filename = "standard output, the temporary directory (TMPDIR) or the kernel cache (NUMBA_CACHE_DIR)"
        _print_error(f"{filename}: {error.strerror}" if filename else str(error))
        return _EXIT_FAILURE
    except Exception as error:
        if not hasattr(error, "format_message"):  # not one of Typer's usage errors
            traceback.print_exc()
            return _EXIT_FAILURE
        message = error.format_message()
        if "Usage:" in message:  # the help text, if there were no arguments
            typer.echo(message)
        else:
            glob_hint = "put a glob in quotes, or " if "extra argument" in message else ""
            _print_error(f"{message} ({glob_hint}see --help)")
        return _EXIT_USAGE_ERROR


def _print_error(message: str) -> None:
    typer.echo(f"error: {' '.join(message.split())}", err=True)
