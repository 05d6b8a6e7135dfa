"""The one batch shape: sequences laid in a flat row, with shared prefixes laid once.

Sorted, each sequence shares its longest prefix with the one before it. So it adds one segment to the row: the tokens
after that prefix. A segment's queries see the keys of the whole path from the root, which `key_rows` spells out:

    sequences   a b c d | a b x y
    row         a b c d x y
    segments    queries 0:4 see rows 0 1 2 3;  queries 4:6 see rows 0 1 4 5

The last query of a segment lines up with its last key, which kernels call "bottom-right" causal attention. The row is
in depth-first order, so the rows that see a key follow it without a gap:

    heirs       5 4 1 0 1 0
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.data.sample import Medium, TokenSequence, shared_length

Upload = Callable[[NDArray[Any]], Tensor]
Place = Callable[[TokenSequence], NDArray[np.int64]]  # [axis, token]; one axis stands for all

# Sharing copies keys and values in every layer. A prefix shorter than this does not repay the copy.
MIN_SHARED_TOKENS = 4
BLOCK_ROWS = 64  # that a kernel on the tree takes at once


@dataclass(frozen=True)
class Tree:
    """Which queries see which keys, row by row. A row of zeros sees only itself."""

    heirs: Tensor  # [row] in int32: how many of the next rows see this one
    depths: Tensor  # [row] in int32: how many earlier rows this one sees

    @cached_property
    def last_seers(self) -> Tensor:
        """[block]: the last block in which a row sees a row of this one."""
        last = self.heirs + torch.arange(len(self.heirs), dtype=torch.int32, device=self.heirs.device)
        return torch.nn.functional.pad(last, (0, -len(last) % BLOCK_ROWS)).view(-1, BLOCK_ROWS).amax(1) // BLOCK_ROWS

    @cached_property
    def seen_blocks(self) -> tuple[Tensor, Tensor]:
        """How many blocks each block sees, and [block, block] with those first."""
        blocks = torch.arange(len(self.last_seers), device=self.heirs.device)
        sees = (blocks <= blocks[:, None]) & (blocks[:, None] <= self.last_seers)
        return sees.sum(1, dtype=torch.int32), sees.byte().argsort(dim=1, descending=True, stable=True).int()


@dataclass(frozen=True)
class Segments:
    """Which queries see which keys. Bounds start at 0 and are kept on both sides, as kernels differ."""

    query_bounds: list[int]
    key_bounds: list[int]
    device_query_bounds: Tensor  # int32
    device_key_bounds: Tensor
    longest_query: int
    longest_key: int
    key_rows: Tensor | None  # None when nothing is shared: the keys are then the row itself
    tree: Tree

    def spread(self, keys: Tensor) -> Tensor:
        """[row, ...] -> [key, ...]. Through fp32, so that a prefix sums the gradients of its branches in fp32."""
        return keys if self.key_rows is None else keys.float().index_select(0, self.key_rows).to(keys.dtype)

    def part(self, first: int, end: int) -> "Segments":
        """Those segments alone, for their own slices of the queries and of the keys once spread. `tree` is not cut."""
        queries, keys = (np.array(bounds[first : end + 1]) for bounds in (self.query_bounds, self.key_bounds))
        return Segments(
            (queries - queries[0]).tolist(),
            (keys - keys[0]).tolist(),
            self.device_query_bounds[first : end + 1] - int(queries[0]),
            self.device_key_bounds[first : end + 1] - int(keys[0]),
            int(np.diff(queries).max()),
            int(np.diff(keys).max()),
            key_rows=None,
            tree=self.tree,
        )


@dataclass(frozen=True)
class Forest:
    ids: Tensor  # [row]
    positions: Tensor  # [row], or [axis, row]
    segments: Segments
    label_rows: Tensor  # [label] the row that predicts each label, in the order the sequences were given
    targets: Tensor  # [label]
    media: list[Medium]  # as they lie in the row
    lengths: list[int]  # of the sequence that each segment comes from


def inputs_of(sequence: TokenSequence) -> NDArray[np.int64]:
    """What some label depends on: all before the last label. Two images differ here, unless the file is one."""
    return sequence.identities()[: len(sequence) - 1 - int(sequence.labelled[::-1].argmax())]


def shareable_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = shared_length(first, second)
    return length if length >= MIN_SHARED_TOKENS else 0


def build_forest(
    sequences: Sequence[TokenSequence], upload: Upload, place: Place | None = None, share: bool = True
) -> Forest:
    inputs = [inputs_of(sequence) for sequence in sequences]
    paths: dict[int, NDArray[np.int64]] = {}  # for each sequence, the row of each of its tokens
    ids, positions, key_rows, query_bounds, key_bounds = [], [], [], [0], [0]
    previous, path = np.empty(0, np.int64), np.empty(0, np.int64)
    media: list[Medium] = []
    lengths = []
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        tokens = inputs[index]
        shared = shareable_length(previous, tokens) if share else 0
        start, end = query_bounds[-1], query_bounds[-1] + len(tokens) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(start, end)])
        previous = tokens
        if end > start:  # a repeated sequence adds nothing
            sequence, new = sequences[index], slice(shared, len(tokens))
            ids.append(sequence.ids[new])
            positions.append(place(sequence)[:, new] if place else np.arange(shared, len(tokens)))
            media += [placed.medium for placed in sequence.media if shared <= placed.start < len(tokens)]
            lengths.append(len(sequence))
            key_rows.append(path)
            query_bounds.append(end)
            key_bounds.append(key_bounds[-1] + len(path))

    label_rows = [paths[index][np.flatnonzero(sequence.labelled) - 1] for index, sequence in enumerate(sequences)]
    targets = [sequence.ids[sequence.labelled] for sequence in sequences]

    def tensor(pieces: Sequence[NDArray[np.integer] | list[int]]) -> Tensor:
        return upload(np.concatenate(pieces, -1, dtype=np.int64))

    if place:
        axes = max(map(len, positions))
        positions = [np.broadcast_to(piece, (axes, piece.shape[1])) for piece in positions]

    heirs, depths = np.empty((2, query_bounds[-1]), np.int32)
    for path, end in zip(key_rows, query_bounds[1:], strict=True):
        heirs[path], depths[path] = end - 1 - path, np.arange(len(path))
    segments = Segments(
        query_bounds,
        key_bounds,
        tensor([query_bounds]).int(),
        tensor([key_bounds]).int(),
        longest_query=int(np.diff(query_bounds).max()),
        longest_key=int(np.diff(key_bounds).max()),
        key_rows=tensor(key_rows) if key_bounds != query_bounds else None,
        tree=Tree(upload(heirs), upload(depths)),
    )
    return Forest(tensor(ids), tensor(positions), segments, tensor(label_rows), tensor(targets), media, lengths)
