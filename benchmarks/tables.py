"""Prints results as Markdown tables."""

from collections.abc import Iterable, Sequence
from itertools import chain


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print each of `rows` as soon as it is produced, so that a long benchmark shows its progress."""
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
    print(flush=True)
