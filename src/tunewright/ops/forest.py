"""The one batch shape: sequences laid in a flat row, with shared prefixes laid once.

Sorted, each sequence shares its longest prefix with the one before it. So it adds one segment to the row: the tokens
after that prefix. A segment's queries see the keys of the whole path from the root, which `key_rows` spells out:

    sequences   a b c d | a b x y
    row         a b c d x y
    segments    queries 0:4 see rows 0 1 2 3;  queries 4:6 see rows 0 1 4 5

The last query of a segment lines up with its last key, which kernels call "bottom-right" causal attention.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tunewright.data.sample import Medium, TokenSequence, shared_length

Upload = Callable[[NDArray[Any]], Tensor]
Place = Callable[[TokenSequence], NDArray[np.int64]]  # [axis, token]; one axis stands for all

# Sharing copies keys and values in every layer. A prefix shorter than this does not repay the copy.
MIN_SHARED_TOKENS = 4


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

    def spread(self, keys: Tensor) -> Tensor:
        """[row, ...] -> [key, ...]. Through fp32, so that a prefix sums the gradients of its branches in fp32."""
        return keys if self.key_rows is None else keys.float().index_select(0, self.key_rows).to(keys.dtype)

    def part(self, first: int, end: int) -> "Segments":
        """Those segments alone, for their own slices of the queries and of the keys once spread."""
        queries, keys = (np.array(bounds[first : end + 1]) for bounds in (self.query_bounds, self.key_bounds))
        return Segments(
            (queries - queries[0]).tolist(),
            (keys - keys[0]).tolist(),
            self.device_query_bounds[first : end + 1] - int(queries[0]),
            self.device_key_bounds[first : end + 1] - int(keys[0]),
            int(np.diff(queries).max()),
            int(np.diff(keys).max()),
            key_rows=None,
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

    segments = Segments(
        query_bounds,
        key_bounds,
        tensor([query_bounds]).int(),
        tensor([key_bounds]).int(),
        longest_query=int(np.diff(query_bounds).max()),
        longest_key=int(np.diff(key_bounds).max()),
        key_rows=tensor(key_rows) if key_bounds != query_bounds else None,
    )
    return Forest(tensor(ids), tensor(positions), segments, tensor(label_rows), tensor(targets), media, lengths)
