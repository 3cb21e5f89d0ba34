"""Training examples, and a store on disk that returns them in shuffled batches."""

import math
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from poiformer.features.batch import PER_STAY_FIELDS, FeatureBatch
from poiformer.utils.arrays import Floats, Ints

HALF_PRECISION_FIELDS = ("spots", "pairs", "links")  # of FeatureBatch
_SHARD_SIZE = 25_000  # stays, about 70 MB


@dataclass(frozen=True)
class Examples:
    """The features of some stays, and the true outcome of each."""

    batch: FeatureBatch  # with HALF_PRECISION_FIELDS in float16
    lookup_features: Floats  # (pairs, lookup features)
    target_slot: Ints  # (stays,)
    weight: Floats  # (stays,) in the loss

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        stay_offsets = np.cumsum([0, *map(len, parts)]).tolist()
        batches = [
            part.batch._replace(pair_stay=part.batch.pair_stay + offset)
            for part, offset in zip(parts, stay_offsets, strict=False)
        ]
        return cls(
            FeatureBatch(*map(np.concat, zip(*batches, strict=True))),
            np.concat([part.lookup_features for part in parts]),
            np.concat([part.target_slot for part in parts]),
            np.concat([part.weight for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.target_slot)

    @cached_property
    def _pair_offsets(self) -> Ints:
        """(stays + 1,) the index of each stay's first pair."""
        return np.searchsorted(self.batch.pair_stay, np.arange(len(self) + 1, dtype=np.int32))

    def select(self, stay_indices: Ints) -> Self:
        """Return the examples at `stay_indices`, in that order, each with its pairs."""
        pair_starts = self._pair_offsets[stay_indices]
        pair_counts = self._pair_offsets[stay_indices + 1] - pair_starts
        pair_stay = np.repeat(np.arange(len(stay_indices), dtype=np.int32), pair_counts)
        pair_indices = np.arange(len(pair_stay)) + (pair_starts - pair_counts.cumsum() + pair_counts)[pair_stay]
        arrays = {
            name: array.take(stay_indices if name in PER_STAY_FIELDS else pair_indices, 0)
            for name, array in self.batch._asdict().items()
        }
        return type(self)(
            FeatureBatch(**arrays)._replace(pair_stay=pair_stay),
            self.lookup_features.take(pair_indices, 0),
            self.target_slot[stay_indices],
            self.weight[stay_indices],
        )


class ExampleStore:
    """An external shuffle. Each example is written to a random shard, and one shard at a time is read into memory.

    The shards are anonymous temporary files. Their number follows from `expected_count`.
    """

    def __init__(self, expected_count: int, rng: np.random.Generator) -> None:
        shard_count = math.ceil(max(expected_count, 1) / _SHARD_SIZE)
        self._rng = rng
        self._example_count = 0
        self._shards = [tempfile.TemporaryFile() for _ in range(shard_count)]  # noqa: SIM115
        self._chunk_counts = [0] * shard_count  # the number of pickles in each shard

    def __len__(self) -> int:
        return self._example_count

    def close(self) -> None:
        for shard in self._shards:
            shard.close()

    def add(self, examples: Examples) -> None:
        """Store `examples`. Must not be called after `iter_batches`."""
        shard_by_example = self._rng.integers(len(self._shards), size=len(examples))
        for shard_index in np.unique(shard_by_example):
            chunk = examples.select(np.flatnonzero(shard_by_example == shard_index))
            pickle.dump(chunk, self._shards[shard_index], pickle.HIGHEST_PROTOCOL)
            self._chunk_counts[shard_index] += 1
        self._example_count += len(examples)

    def iter_batches(self, batch_size: int) -> Iterator[Examples]:
        """Yield one epoch in random order, in batches of about `batch_size` examples."""
        for shard_index in self._rng.permutation(np.flatnonzero(self._chunk_counts)):
            shard = self._shards[shard_index]
            shard.seek(0)
            examples = Examples.concat([pickle.load(shard) for _ in range(self._chunk_counts[shard_index])])
            order = self._rng.permutation(len(examples))
            yield from map(examples.select, np.array_split(order, max(round(len(examples) / batch_size), 1)))
