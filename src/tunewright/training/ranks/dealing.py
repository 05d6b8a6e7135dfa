"""Deals a step's samples to the ranks by cost. The gradient is a sum, so any deal gives the same one."""

import heapq

import numpy as np
from numpy.typing import NDArray

from tunewright.planning.shape import ModelShape


def costs(tokens: NDArray[np.integer], longest: NDArray[np.integer], shape: ModelShape) -> NDArray[np.float64]:
    """In tokens' worth of matmuls. Attention adds a share that grows with the sequence."""
    attention = 1.5 * shape.widths.heads * shape.widths.head / shape.layer_parameters
    return tokens * (1 + attention * longest.astype(np.float64))


def deal(costs: NDArray[np.float64], ranks: int) -> list[list[int]]:
    """Positions in `costs` for each rank: the costliest first, each to the rank with the least so far."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for position in np.argsort(-costs, kind="stable").tolist():
        load, rank = loads[0]
        hands[rank].append(position)
        heapq.heapreplace(loads, (load + costs[position], rank))
    return [sorted(hand) for hand in hands]
