"""Handlers for input rows that fail validation."""

import codecs
import csv
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from poiformer.errors import InvalidInputError
from poiformer.io.paths import is_url
from poiformer.utils.atomic_write import check_replaceable, open_replacement, read_file_prefix
from poiformer.utils.disk_errors import translate_disk_full_errors


class RejectedRow(NamedTuple):
    """The field names are the header of the `.rejected.csv` file."""

    source: str
    row: int  # the line number in a text file, and otherwise the row number; both start at 1
    reason: str
    message: str


type RejectionHandler = Callable[[RejectedRow], object]


def raise_rejection(rejected: RejectedRow) -> None:
    """Raise InvalidInputError for `rejected`. This is the default handler."""
    raise InvalidInputError(
        f"{rejected.source}, row {rejected.row}: {rejected.message} (pass on_rejected to skip bad rows)"
    )


class RejectionLog:
    """A RejectionHandler that counts rows by reason and writes them to the CSV file `path`.

    The file is opened at the first rejection, and replaces `path` when `exit_stack` closes.
    """

    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        self.path = path
        self.reason_counts: Counter[str] = Counter()
        self.first_rejection: RejectedRow | None = None
        self._exit_stack = exit_stack
        self._writer: Any = None

    def __call__(self, rejected: RejectedRow) -> None:
        if self._writer is None:
            check_replaceable(self.path, _is_rejection_log, "a list of rejected rows")
            file = self._exit_stack.enter_context(open_replacement(self.path))
            self._writer = csv.writer(codecs.getwriter("utf-8")(file))
            self._writer.writerow(RejectedRow._fields)
            self.first_rejection = rejected
        # A spreadsheet could evaluate a relative path such as "=a.csv" as a formula. Messages need no such guard,
        # because they never start with text from the input.
        source = rejected.source if is_url(rejected.source) else str(Path(rejected.source).absolute())
        with translate_disk_full_errors(self.path):
            self._writer.writerow(rejected._replace(source=source))
        self.reason_counts[rejected.reason] += 1


@contextmanager
def open_rejection_log(output: Path) -> Iterator[RejectionLog]:
    """Yield the handler that writes `<output>.rejected.csv`. If no row is rejected, delete a previous run's file."""
    output = output.resolve()
    with ExitStack() as exit_stack:
        rejection_log = RejectionLog(output.with_name(f"{output.name}.rejected.csv"), exit_stack)
        yield rejection_log
    if not rejection_log.reason_counts and rejection_log.path.is_file() and _is_rejection_log(rejection_log.path):
        rejection_log.path.unlink()


def _is_rejection_log(path: Path) -> bool:
    return read_file_prefix(path).startswith(",".join(RejectedRow._fields).encode() + b"\r\n")
