"""One data set's tokens, as a folder of Arrow files.

tokens.arrow      a record per sequence: `ids`, `labelled`, `media` as JSON. Memory-mapped, and read only where needed.
sequences.arrow   a record per sequence: `length`, `labels`, `desirable`.
rows.arrow        a record per usable row: how many `sequences` it made, and its `position` in the source.
summary.json      what became of the rows, and a hash of the tokens.
media.json        where each file that the rows name was found, with its size and time.

The counts have files of their own so that selecting and packing never page the tokens in.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel

from tunewright.data.cache.eviction import protect
from tunewright.data.media.references import Found
from tunewright.data.report import FileTally
from tunewright.data.sample import Kind, Medium, Placed, Sample, TokenSequence

FORMAT = 1
Ints = NDArray[np.int32]
_BYTES = pa.list_(pa.uint8())  # which need no copy
SCHEMAS = {
    "tokens": pa.schema({"ids": pa.list_(pa.int32()), "labelled": _BYTES, "media": _BYTES}),
    "sequences": pa.schema({"length": pa.int32(), "labels": pa.int32(), "desirable": pa.int32()}),
    "rows": pa.schema({"sequences": pa.int32(), "position": pa.int32()}),
}


class Summary(BaseModel):
    files: list[FileTally]
    notes: list[str]
    digest: str
    batch_sizes: list[int]  # sequences in each record batch of tokens.arrow
    media_kinds: list[Kind]
    commit: str = ""  # of the repository that the rows came from


@dataclass(frozen=True)
class TokenBlock:
    """Some rows' samples laid end to end, which is how they cross between processes."""

    ids: Ints
    labelled: NDArray[np.bool_]
    lengths: Ints  # per sequence
    labels: Ints  # per sequence
    desirable: Ints  # per sequence
    sequences: Ints  # per row
    positions: Ints  # per row
    media: dict[int, tuple[Placed, ...]]  # of the sequences that have any

    @classmethod
    def of(cls, samples: Sequence[Sample], positions: Sequence[int]) -> Self:
        sequences = [sequence for sample in samples for sequence in sample]
        lengths = np.array([len(sequence.ids) for sequence in sequences], np.int32)
        labelled = np.concatenate([sequence.labelled for sequence in sequences])
        return cls(
            ids=np.concatenate([sequence.ids for sequence in sequences], dtype=np.int32),
            labelled=labelled,
            lengths=lengths,
            labels=np.add.reduceat(labelled, bounds_of(lengths)[:-1], dtype=np.int32),
            desirable=np.array([sequence.desirable for sequence in sequences], np.int32),
            sequences=np.array([len(sample) for sample in samples], np.int32),
            positions=np.array(positions, np.int32),
            media={index: sequence.media for index, sequence in enumerate(sequences) if sequence.media},
        )


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.batch_sizes: list[int] = []
        self.digests = [xxhash.xxh3_128() for _ in range(5)]  # one a column, so that batch boundaries do not matter
        self.media_kinds: set[Kind] = set()
        self.writers = {}
        for name, schema in SCHEMAS.items():
            file = self.enter_context(pa.OSFile(str(folder / f"{name}.arrow"), "wb"))
            self.writers[name] = self.enter_context(pa.ipc.new_file(file, schema))

    def append(self, block: TokenBlock) -> None:
        offsets = _to_arrow(bounds_of(block.lengths))
        tokens = [pa.ListArray.from_arrays(offsets, _to_arrow(x)) for x in (block.ids, block.labelled.view(np.uint8))]
        for name, columns in (
            ("tokens", [*tokens, self._media_column(block)]),
            ("sequences", [_to_arrow(block.lengths), _to_arrow(block.labels), _to_arrow(block.desirable)]),
            ("rows", [_to_arrow(block.sequences), _to_arrow(block.positions)]),
        ):
            self.writers[name].write_batch(pa.RecordBatch.from_arrays(columns, schema=SCHEMAS[name]))
        hashed = block.ids, block.labelled, block.lengths, block.desirable
        for digest, column in zip(self.digests, hashed, strict=False):
            digest.update(column.data)
        self.batch_sizes.append(len(block.lengths))

    def _media_column(self, block: TokenBlock) -> pa.Array:
        sizes, records = np.zeros(len(block.lengths), np.int32), []
        for index, media in block.media.items():
            records.append(json.dumps(media).encode())
            sizes[index] = len(records[-1])
            for (kind, files), *_ in media:
                self.media_kinds.add(kind)
                # Not their folders, so that a run can be resumed where the data has moved to.
                self.digests[-1].update("".join(file.rpartition("/")[2] for file in files).encode())
        return pa.ListArray.from_arrays(
            _to_arrow(bounds_of(sizes)), _to_arrow(np.frombuffer(b"".join(records), np.uint8))
        )

    def finish(self, files: list[FileTally], notes: Sequence[str], found: Mapping[str, Found], commit: str) -> None:
        digest = xxhash.xxh3_128_hexdigest(b"".join(digest.digest() for digest in self.digests))
        summary = Summary(
            files=files,
            notes=list(notes),
            digest=digest,
            batch_sizes=self.batch_sizes,
            media_kinds=sorted(self.media_kinds),
            commit=commit,
        )
        (self.folder / "media.json").write_text(json.dumps(found), encoding="utf-8")
        (self.folder / "summary.json").write_text(summary.model_dump_json(), encoding="utf-8")


class TokenStore:
    """Its files stay open, so it keeps working if another run replaces the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = Summary.model_validate_json((folder / "summary.json").read_bytes())
        tokens = pa.memory_map(str(folder / "tokens.arrow"))
        protect(tokens.fileno())
        self._tokens = pa.ipc.open_file(tokens)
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
        media = _placed(batch.column(2)[at].values) if self.summary.media_kinds else ()
        desirable = bool(self._desirable[index])
        return TokenSequence(_to_numpy(ids, np.int32).copy(), _to_numpy(labelled, np.bool_).copy(), media, desirable)

    @cached_property
    def _desirable(self) -> NDArray[np.bool_]:
        return self.column("desirable").astype(np.bool_)

    def media_files(self) -> dict[str, Found]:
        """By the name that the rows give each."""
        return {name: Found(*found) for name, found in json.loads((self.folder / "media.json").read_bytes()).items()}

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


def _placed(record: pa.Array) -> tuple[Placed, ...]:
    media = json.loads(_to_numpy(record, np.uint8).tobytes()) if len(record) else []
    return tuple(Placed(Medium(kind, tuple(files)), start, end) for (kind, files), start, end in media)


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
