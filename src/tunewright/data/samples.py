"""A data set as training sees it: an ordered choice of stored sequences, grouped into samples."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from tunewright.data.cache.store import Ints, TokenStore, bounds_of
from tunewright.data.encoding import Encoder
from tunewright.data.packing import pack
from tunewright.data.report import DataReport
from tunewright.data.sample import Kind, Sample


class Samples:
    """Sample i is `sequences[bounds[i]:bounds[i + 1]]`, where sequences are numbered through the stores in turn."""

    def __init__(
        self, stores: Sequence[TokenStore], sequences: Ints, bounds: Ints, references: NDArray[np.float32] | None = None
    ) -> None:
        """`references` has an entry for each of `sequences`."""
        self.stores, self.sequences, self.bounds, self.references = stores, sequences, bounds, references
        self._store_starts = [0, *accumulate(map(len, stores))]

    @classmethod
    def of_rows(cls, stores: Sequence[TokenStore]) -> Self:
        """Every stored row as one sample."""
        bounds = bounds_of(_joined(stores, "sequences"))
        return cls(stores, np.arange(bounds[-1], dtype=np.int32), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        sequences, own = [], slice(self.bounds[index], self.bounds[index + 1])
        for number in self.sequences[own].tolist():
            store = bisect_right(self._store_starts, number) - 1
            sequences.append(self.stores[store][number - self._store_starts[store]])
        if self.references is None:
            return tuple(sequences)
        values = self.references[own].tolist()
        return tuple(replace(sequence, reference=value) for sequence, value in zip(sequences, values, strict=True))

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def tokens(self) -> Ints:
        """Tokens in each sample, over all of its sequences."""
        return self._per_sample(np.add, "length")

    @cached_property
    def longest(self) -> Ints:
        """The length of each sample's longest sequence."""
        return self._per_sample(np.maximum, "length")

    @cached_property
    def labels(self) -> Ints:
        """Labelled tokens in each sample."""
        return self._per_sample(np.add, "labels")

    @property
    def desirable(self) -> NDArray[np.bool_]:
        """Whether each sample's first sequence is."""
        return _joined(self.stores, "desirable")[self.sequences[self.bounds[:-1]]].astype(np.bool_)

    @property
    def media_kinds(self) -> set[Kind]:
        """In the data sets that these were drawn from."""
        return {kind for store in self.stores for kind in store.summary.media_kinds}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the stored tokens and of the choice among them, and of nothing else."""
        digest = xxhash.xxh3_128(f"{[store.summary.digest for store in self.stores]} {len(self)}".encode())
        digest.update(self.sequences.data)
        digest.update(self.bounds.data)
        return digest.hexdigest()

    def with_references(self, references: NDArray[np.float32]) -> "Samples":
        return Samples(self.stores, self.sequences, self.bounds, references)

    def take(self, indices: Ints) -> "Samples":
        starts = self.bounds[indices]
        sizes = self.bounds[1:][indices] - starts
        bounds = bounds_of(sizes)
        starts -= bounds[:-1]
        picked = np.arange(bounds[-1], dtype=np.int32)
        picked += starts if len(picked) == len(starts) else np.repeat(starts, sizes)
        return Samples(self.stores, self.sequences[picked], bounds)

    def one_per_sequence(self) -> "Samples":
        return Samples(self.stores, self.sequences, np.arange(len(self.sequences) + 1, dtype=np.int32))

    def packed(self, capacity: int) -> "Samples":
        order, counts = pack(self.tokens, capacity)
        ordered = self.take(order)
        return Samples(self.stores, ordered.sequences, ordered.bounds[bounds_of(counts)])

    def _per_sample(self, combine: np.ufunc, column: str) -> Ints:
        values = _joined(self.stores, column)[self.sequences]
        return values if len(values) == len(self) else combine.reduceat(values, self.bounds[:-1], dtype=np.int32)


@dataclass(frozen=True)
class PreparedData:
    train: Samples
    evaluation: dict[str, Samples]  # under "" when joined; by data set with eval_on_each_dataset
    report: DataReport
    encoder: Encoder | None = None  # if one had to be loaded to make the tokens, which spares loading it again

    @property
    def media_kinds(self) -> list[Kind]:
        return sorted(self.train.media_kinds.union(*(samples.media_kinds for samples in self.evaluation.values())))


def _joined(stores: Sequence[TokenStore], column: str) -> Ints:
    columns = [store.column(column) for store in stores]
    return columns[0] if len(columns) == 1 else np.concatenate([np.empty(0, np.int32), *columns])
