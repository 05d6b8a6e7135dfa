"""The key and value cache of a batch whose rows come and go, and differ in length.

Rows stand on shelves by length: up to 64 tokens, up to 128, and so on. A shelf is one dense tensor per layer, so a
step costs one attention call per shelf and copies nothing, and no row is padded to more than twice its length.
A row that outgrows its shelf moves to the next. The last row of a shelf takes the place of one that leaves.
"""

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tunewright.ops.attention import AttentionRule
from tunewright.ops.forest import Upload

SMALLEST = 64
# By layer, and 0 for keys or 1 for values: [kv_heads, token, d]. A layer with a window may give only its last tokens.
States = Mapping[tuple[int, int], Tensor]


def capacity_for(tokens: int) -> int:
    return max(SMALLEST, 1 << (tokens - 1).bit_length())


class _Shelf[Row: Hashable]:
    def __init__(self, capacity: int, like: States) -> None:
        self.rows: list[Row] = []
        self.lengths: list[int] = []
        # [place, kv_heads, token, d]. Masked tokens are still multiplied, so they must be finite.
        self.states = {name: part.new_zeros(1, len(part), capacity, part.shape[2]) for name, part in like.items()}
        self._places = 1

    def add(self, row: Row, length: int, states: States) -> None:
        if len(self.rows) == self._places:
            self._resize(2 * self._places)
        for name, part in states.items():
            self.states[name][len(self.rows), :, length - part.shape[1] : length] = part
        self.rows.append(row)
        self.lengths.append(length)

    def remove(self, row: Row) -> None:
        place, last, length = self.rows.index(row), self.rows.pop(), self.lengths.pop()
        if last is not row:
            self.rows[place], self.lengths[place] = last, length
            for stack in self.states.values():
                stack[place, :, :length] = stack[len(self.rows), :, :length]
        if 0 < len(self.rows) <= self._places // 4:
            self._resize(self._places // 2)

    def _resize(self, places: int) -> None:
        self._places, kept = places, len(self.rows)
        for name, old in self.states.items():
            self.states[name] = old.new_zeros(places, *old.shape[1:])
            self.states[name][:kept] = old[:kept]

    def begin_step(self, upload: Upload) -> None:
        self._at = upload(np.array(self.lengths, np.int64))
        self._every_place = torch.arange(len(self.rows), device=self._at.device)
        self._views: dict[int | None, tuple[slice, Tensor]] = {}
        self.lengths = [length + 1 for length in self.lengths]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        keys, values, count = self.states[layer, 0], self.states[layer, 1], len(self.rows)
        keys[self._every_place, :, self._at] = key
        values[self._every_place, :, self._at] = value
        seen, mask = self._view(rule.window, query.dtype)
        keys, values = keys[:count, :, seen], values[:count, :, seen]
        # The heads that share keys stand in for a run of queries, so the keys are read once and never repeated.
        query = query.unflatten(1, (keys.shape[1], -1))
        if not rule.softcap:
            return scaled_dot_product_attention(query, keys, values, mask, scale=rule.scale).flatten(1, 2)
        scores = (query.float() @ keys.float().mT * (rule.scale / rule.softcap)).tanh_() * rule.softcap
        return ((scores + mask).softmax(-1).to(values.dtype) @ values).flatten(1, 2)

    def _view(self, window: int | None, dtype: torch.dtype) -> tuple[slice, Tensor]:
        """The tokens that any row sees in this step, and what each row adds to their scores."""
        if window not in self._views:
            reach = window or max(self.lengths)
            seen = slice(max(0, min(self.lengths) - reach), max(self.lengths))
            age = self._at[:, None, None, None] - torch.arange(seen.start, seen.stop, device=self._at.device)
            mask = torch.zeros_like(age, dtype=dtype).masked_fill_((age < 0) | (age >= reach), -torch.inf)
            self._views[window] = seen, mask
        return self._views[window]


class Shelves[Row: Hashable]:
    def __init__(self) -> None:
        self._shelves: dict[int, _Shelf[Row]] = {}  # by capacity

    def add(self, row: Row, length: int, states: States) -> None:
        capacity = capacity_for(length + 1)
        if capacity not in self._shelves:
            self._shelves[capacity] = _Shelf(capacity, states)
        self._shelves[capacity].add(row, length, states)

    def remove(self, row: Row) -> None:
        """From the first shelf that has it."""
        capacity = min(capacity for capacity, shelf in self._shelves.items() if row in shelf.rows)
        if len(self._shelves[capacity].rows) == 1:
            del self._shelves[capacity]
        else:
            self._shelves[capacity].remove(row)

    def begin_step(self, upload: Upload) -> dict[Row, int]:
        """Makes room for a token in each row. Returns the rows, in the order of the batch, with that token's index."""
        for capacity, shelf in list(self._shelves.items()):
            for row in [row for row, length in zip(shelf.rows, shelf.lengths, strict=True) if length == capacity]:
                self.add(row, capacity, {name: stack[shelf.rows.index(row)] for name, stack in shelf.states.items()})
                self.remove(row)
        indices: dict[Row, int] = {}
        for shelf in self._shelves.values():
            indices.update(zip(shelf.rows, shelf.lengths, strict=True))
            shelf.begin_step(upload)
        return indices

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Stores each row's new key and value [row, kv_heads, d], and answers its query [row, heads, d]."""
        sizes = [len(shelf.rows) for shelf in self._shelves.values()]
        parts = zip(self._shelves.values(), query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
        return torch.cat([shelf.attend(layer, queries, keys, values, rule) for shelf, queries, keys, values in parts])
