"""Drawing, mixing and splitting, as arithmetic on row numbers. Everything random is a function of the seed.

Mixing and splitting consume the generator as the `datasets` library does, so the same rows are chosen.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunewright.errors import RecipeError

Rows = NDArray[np.int32]


def draw_rows(available: int, wanted: int, seed: int | None) -> NDArray[np.int64]:
    """A random subset; if more are wanted than there are, every row once and then random repeats."""
    generator = np.random.default_rng(seed)
    drawn = generator.permutation(available)[:wanted]
    return np.concatenate([drawn, generator.choice(available, wanted - len(drawn))]) if available else drawn


def mix(sources: Sequence[Rows], strategy: str, weights: Sequence[float], seed: int) -> Rows:
    if strategy == "concat" or len(sources) == 1:
        return np.concatenate(sources)
    sizes = np.array([len(rows) for rows in sources])
    until_first = strategy == "interleave_under"
    if weights:
        turns = _weighted_turns(sizes, np.array(weights) / sum(weights), seed, until_first)
    else:
        turns = np.tile(np.arange(len(sources), dtype=np.int16), sizes.min() if until_first else sizes.max())
    mixed = np.full(len(turns), -1, np.int32)
    for number, rows in enumerate(sources):
        slots = np.flatnonzero(turns == number)[: len(rows) if strategy == "interleave_once" else None]
        mixed[slots] = np.resize(rows, len(slots))  # starts again from the first row when it runs out
    return mixed[mixed >= 0]


def _weighted_turns(sizes: np.ndarray, shares: np.ndarray, seed: int, until_first: bool) -> NDArray[np.int16]:
    """Which source gives each row, until the first or the last of them has given all that it has."""
    generator = np.random.default_rng(seed)
    drawable = np.flatnonzero(shares)
    expected = (min if until_first else max)(sizes[drawable] / shares[drawable])
    if expected > max(100 * sizes.sum(), 10_000_000):
        raise RecipeError(
            f"interleave_probs would take about {expected:,.0f} draws to get through {sizes.sum():,} rows.",
            "Raise the smallest weight, or use mix_strategy: interleave_under.",
        )
    blocks, given = [], np.zeros_like(sizes)
    while not (any if until_first else all)(given[drawable] >= sizes[drawable]):
        blocks.append(generator.choice(len(sizes), size=1000, p=shares).astype(np.int16))
        given += np.bincount(blocks[-1], minlength=len(sizes))
    turns = np.concatenate(blocks)
    ends = [np.flatnonzero(turns == n)[sizes[n] - 1] for n in drawable if given[n] >= sizes[n]]
    return turns[: (min(ends) if until_first else max(ends)) + 1]


def hold_out(rows: Rows, val_size: float, seed: int) -> tuple[Rows, Rows]:
    """Training and validation rows, each in their first order. No copy of a held-out row is left to train on."""
    distinct = rows[np.sort(np.unique(rows, return_index=True)[1])]
    count = int(val_size) if val_size >= 1 else math.ceil(val_size * len(distinct))
    if count >= len(distinct):
        raise RecipeError(
            f"val_size {val_size:g} holds out {count:,} rows of {len(distinct):,}, which leaves none to train on.",
            "Lower it: below 1 it is a fraction of the rows, and from 1 up a count.",
        )
    held = distinct[np.sort(np.random.default_rng(seed).permutation(len(distinct))[:count])]
    return rows[~np.isin(rows, held)], held


def draw_from_stream(rows: Rows, costs: NDArray[np.integer], wanted: int, buffer_size: int, seed: int) -> Rows:
    """Random rows that cost `wanted` in all, from as far into the stream as a shuffle buffer would have seen."""
    reach = int(np.cumsum(costs).searchsorted(wanted)) + 1 + buffer_size
    order = np.random.default_rng(seed).permutation(min(reach, len(rows)))
    return rows[np.sort(order[: np.cumsum(costs[order]).searchsorted(wanted) + 1])]
