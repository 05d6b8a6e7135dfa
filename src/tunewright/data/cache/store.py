"""One data set's tokens, as a folder of Arrow files.

tokens.arrow      a record per sequence: `ids`, `labelled`. Memory-mapped, and touched only where it is read.
sequences.arrow   a record per sequence: `length`, `labels`.
rows.arrow        a record per usable row: how many `sequences` it made, and its `position` in the source.
summary.json      what became of the rows, and a hash of the tokens.

The counts have files of their own so that selecting and packing never page the tokens in.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel

from tunewright.data.report import FileTally
from tunewright.data.sample import Sample, TokenSequence

FORMAT = 1
Ints = NDArray[np.int32]
SCHEMAS = {
    "tokens": pa.schema({"ids": pa.list_(pa.int32()), "labelled": pa.list_(pa.uint8())}),  # bytes, to need no copy
    "sequences": pa.schema({"length": pa.int32(), "labels": pa.int32()}),
    "rows": pa.schema({"sequences": pa.int32(), "position": pa.int32()}),
}


class Summary(BaseModel):
    files: list[FileTally]
    notes: list[str]
    digest: str
    batch_sizes: list[int]  # sequences in each record batch of tokens.arrow


@dataclass(frozen=True)
class TokenBlock:
    """Some rows' samples laid end to end, which is how they cross between processes."""

    ids: Ints
    labelled: NDArray[np.bool_]
    lengths: Ints  # per sequence
    labels: Ints  # per sequence
    sequences: Ints  # per row
    positions: Ints  # per row

    @classmethod
    def of(cls, samples: Sequence[Sample], positions: Sequence[int]) -> "TokenBlock":
        sequences = [sequence for sample in samples for sequence in sample]
        lengths = np.array([len(sequence.ids) for sequence in sequences], np.int32)
        labelled = np.concatenate([sequence.labelled for sequence in sequences])
        return cls(
            ids=np.concatenate([sequence.ids for sequence in sequences], dtype=np.int32),
            labelled=labelled,
            lengths=lengths,
            labels=np.add.reduceat(labelled, bounds_of(lengths)[:-1], dtype=np.int32),
            sequences=np.array([len(sample) for sample in samples], np.int32),
            positions=np.array(positions, np.int32),
        )


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.batch_sizes: list[int] = []
        self.digests = [xxhash.xxh3_128() for _ in range(3)]  # one a column, so that batch boundaries do not matter
        self.writers = {}
        for name, schema in SCHEMAS.items():
            file = self.enter_context(pa.OSFile(str(folder / f"{name}.arrow"), "wb"))
            self.writers[name] = self.enter_context(pa.ipc.new_file(file, schema))

    def append(self, block: TokenBlock) -> None:
        offsets = _to_arrow(bounds_of(block.lengths))
        tokens = [pa.ListArray.from_arrays(offsets, _to_arrow(x)) for x in (block.ids, block.labelled.view(np.uint8))]
        for name, columns in (
            ("tokens", tokens),
            ("sequences", [_to_arrow(block.lengths), _to_arrow(block.labels)]),
            ("rows", [_to_arrow(block.sequences), _to_arrow(block.positions)]),
        ):
            self.writers[name].write_batch(pa.RecordBatch.from_arrays(columns, schema=SCHEMAS[name]))
        for digest, column in zip(self.digests, (block.ids, block.labelled, block.lengths), strict=True):
            digest.update(column.data)
        self.batch_sizes.append(len(block.lengths))

    def finish(self, files: list[FileTally], notes: Sequence[str]) -> None:
        digest = xxhash.xxh3_128_hexdigest(b"".join(digest.digest() for digest in self.digests))
        summary = Summary(files=files, notes=list(notes), digest=digest, batch_sizes=self.batch_sizes)
        (self.folder / "summary.json").write_text(summary.model_dump_json(), encoding="utf-8")


class TokenStore:
    """Its files stay open, so it keeps working if another run replaces the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = Summary.model_validate_json((folder / "summary.json").read_bytes())
        self._tokens = pa.ipc.open_file(pa.memory_map(str(folder / "tokens.arrow")))
        self._counts = {
            column: reader
            for reader in (pa.ipc.open_file(pa.OSFile(str(folder / f"{name}.arrow"))) for name in ("sequences", "rows"))
            for column in reader.schema.names
        }
        self._batch_starts = bounds_of(np.array(self.summary.batch_sizes, np.int32))

    def __len__(self) -> int:
        return int(self._batch_starts[-1])

    def __getitem__(self, index: int) -> TokenSequence:
        number = int(self._batch_starts.searchsorted(index, side="right")) - 1
        batch, at = self._tokens.get_batch(number), index - int(self._batch_starts[number])
        # Copies, so that callers may write to them or hand them to torch.
        ids, labelled = batch.column(0)[at].values, batch.column(1)[at].values
        return TokenSequence(_to_numpy(ids, np.int32).copy(), _to_numpy(labelled, np.bool_).copy())

    def column(self, name: str) -> Ints:
        """A column of sequences.arrow or rows.arrow."""
        reader = self._counts[name]
        values = np.empty(len(self) if name in SCHEMAS["sequences"].names else self.rows, np.int32)
        start = 0
        for number in range(reader.num_record_batches):
            part = _to_numpy(reader.get_batch(number).column(name), np.int32)
            values[start : start + len(part)] = part
            start += len(part)
        return values

    @property
    def rows(self) -> int:
        return sum(tally.kept for tally in self.summary.files)


def bounds_of(sizes: NDArray[np.integer]) -> Ints:
    """Where each of some consecutive runs starts, and where the last one ends."""
    bounds = np.zeros(len(sizes) + 1, np.int32)
    np.cumsum(sizes, out=bounds[1:], dtype=np.int32)
    return bounds


# Through buffers, because pyarrow's own conversions import pandas, which takes longer than a cached run.
def _to_arrow(values: NDArray[Any]) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _to_numpy(values: pa.Array, dtype: type[np.generic]) -> NDArray[Any]:
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * np.dtype(dtype).itemsize)
