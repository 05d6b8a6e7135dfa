"""Cuts a step into micro-batches by a budget of tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tunewright.data.sample import Sample, TokenSequence
from tunewright.ops.forest import inputs_of, shareable_length
from tunewright.planning.memory import SHARED_TOKEN_COST
from tunewright.planning.shape import Route

MAX_PADDING = 0.4  # of any row in a padded batch


@dataclass
class MicroBatch:
    groups: list[Sample] = field(default_factory=list)
    tokens: int = 0  # what it costs in memory: less for shared tokens, more for padding

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for group in self.groups for sequence in group]


def cut(groups: Sequence[Sample], budget: int, route: Route, share: bool = True) -> list[MicroBatch]:
    """Largest first, so that the later ones reuse its memory. A group that exceeds the budget goes alone."""
    if route.is_flat:
        # In this order, neighbours share the longest prefixes.
        groups = sorted(groups, key=lambda group: inputs_of(group[0]).tobytes())
        batches = _fill_rows(groups, budget, budget, share)
        # The same number of even batches wastes less than full ones and a sliver.
        even = _fill_rows(groups, budget, sum(batch.tokens for batch in batches) / len(batches), share)
        batches = even if len(even) <= len(batches) else batches
    elif route is Route.PADDED:
        batches = _fill_rectangles(groups, budget)
    else:
        batches = [MicroBatch([group], sum(map(len, group))) for group in groups]
    return sorted(batches, key=lambda batch: -batch.tokens)


def _fill_rows(groups: Sequence[Sample], budget: int, enough: float, share: bool) -> list[MicroBatch]:
    nothing = previous = np.empty(0, np.int64)
    batches: list[MicroBatch] = []
    for group in groups:
        cost = _added_tokens(group, previous, share)
        if not batches or batches[-1].tokens >= enough or batches[-1].tokens + cost > budget:
            batches.append(MicroBatch())
            cost = _added_tokens(group, nothing, share)
        batches[-1].groups.append(group)
        batches[-1].tokens += cost
        previous = inputs_of(group[-1])
    return batches


def _added_tokens(group: Sample, previous: NDArray[np.int64], share: bool) -> int:
    cost = 0
    for inputs in map(inputs_of, group):
        shared = shareable_length(previous, inputs) if share else 0
        cost += len(inputs) - shared + math.ceil(shared * SHARED_TOKEN_COST)
        previous = inputs
    return cost


def _fill_rectangles(groups: Sequence[Sample], budget: int) -> list[MicroBatch]:
    batches: list[MicroBatch] = []
    width = 0
    for group in sorted(groups, key=lambda group: -max(map(len, group))):
        longest = max(map(len, group))
        if not batches or batches[-1].tokens + len(group) * width > budget or longest < (1 - MAX_PADDING) * width:
            batches.append(MicroBatch())
            width = longest
        batches[-1].groups.append(group)
        batches[-1].tokens += len(group) * width
    return batches
