"""External hash partitioning of rows by `user_id`, in bounded memory."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from poiformer.utils.arrays import Ints
from poiformer.utils.temporary_directory import create_temporary_directory

GROUP_ROWS = 400_000
_BUCKET_COUNT = 4096


def partition_by_user(chunks: Iterable[pl.DataFrame], size_factor: int = 1) -> Iterator[tuple[pl.DataFrame, int]]:
    """Regroup `chunks` into frames of about `size_factor * GROUP_ROWS` rows, so that each user is in only one frame.

    Yield each frame with the total row count of `chunks`. All chunks are consumed before the first frame is yielded.
    If they exceed one frame, they are spilled to temporary files.
    """
    target_row_count = size_factor * GROUP_ROWS
    with ExitStack() as cleanup:
        get_spill_directory = cache(lambda: cleanup.enter_context(create_temporary_directory()))  # created on first use
        buffered_chunks: list[pl.DataFrame] = []
        # Each spill file is sorted by hash bucket. Its bucket i is the rows from offsets[i] to offsets[i + 1].
        spill_files: list[tuple[Path, Ints]] = []

        def spill_buffer() -> None:
            frame = _concat_frames(buffered_chunks)
            # NumPy uses radix sort for 16-bit integers.
            buckets = (frame["user_id"].hash(0) % _BUCKET_COUNT).to_numpy().astype(np.uint16)
            path = get_spill_directory() / f"{len(spill_files)}.parquet"
            frame[np.argsort(buckets, kind="stable")].write_parquet(
                path, compression="lz4", row_group_size=4096, statistics=False
            )
            spill_files.append((path, np.concatenate([[0], np.bincount(buckets, minlength=_BUCKET_COUNT).cumsum()])))
            buffered_chunks.clear()

        buffered_row_count = 0
        for chunk in chunks:
            if buffered_row_count >= target_row_count:
                spill_buffer()
                buffered_row_count = 0
            buffered_chunks.append(chunk)
            buffered_row_count += chunk.height
        if not spill_files:
            if buffered_chunks:
                yield _concat_frames(buffered_chunks), buffered_row_count
            return
        spill_buffer()

        merged_offsets = np.sum([offsets for _, offsets in spill_files], axis=0)  # (_BUCKET_COUNT + 1,)
        total_row_count = int(merged_offsets[-1])
        start_buckets = np.searchsorted(merged_offsets, np.arange(0, total_row_count, target_row_count))
        for start, end in pairwise(np.unique([*start_buckets, _BUCKET_COUNT]).tolist()):
            if merged_offsets[end] > merged_offsets[start]:
                yield _read_buckets(spill_files, start, end), total_row_count


def _read_buckets(spill_files: list[tuple[Path, Ints]], start: int, end: int) -> pl.DataFrame:
    """Return the rows of the buckets in [`start`, `end`) from all `spill_files`."""
    return _concat_frames(
        [
            pl.scan_parquet(path).slice(int(offsets[start]), int(offsets[end] - offsets[start])).collect()
            for path, offsets in spill_files
        ]
    )


def _concat_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `frames`, which can come from files with different passthrough columns and dtypes."""
    return pl.concat(frames, how="diagonal_relaxed")
