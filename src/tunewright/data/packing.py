"""Fits sequences to `cutoff_len`: long text is cut into blocks, and short rows are grouped into samples.

A packed sample is only a list of sequences. They are never joined, so they cannot see each other.
"""

from bisect import bisect_right
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tunewright.data.sample import Sample, TokenSequence

WINDOW = 1000  # rows packed together, as in LLaMA-Factory; it keeps the data's order, and the time linear


def cut_into_blocks(text: TokenSequence, length: int, bos: int | None) -> Sample:
    """If the text opens with `bos`, so does every block: such models have never seen a context without it."""
    if len(text) <= length:
        return (text,)
    lead = int(text.ids[0] == bos)
    cuts = [*range(lead, len(text), length - lead), len(text)]
    if cuts[-1] - cuts[-2] + lead == 1:  # the end token alone could not be learned
        cuts[-2] -= 1
    blocks = (np.concatenate([text.ids[:lead], text.ids[start:end]]) for start, end in pairwise(cuts))
    return tuple(TokenSequence(ids, np.arange(len(ids)) > 0) for ids in blocks if len(ids) > 1)


def pack(sizes: NDArray[np.integer], capacity: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The items in packed order, and how many each pack holds. An item over the capacity is a pack by itself."""
    order = np.empty(len(sizes), np.int32)
    counts: list[int] = []
    for start in range(0, len(sizes), WINDOW):
        packs = _fill(sizes[start : start + WINDOW].tolist(), capacity)
        order[start : start + WINDOW] = [start + item for members in packs for item in members]
        counts += map(len, packs)
    return order, np.array(counts, np.int32)


def _fill(sizes: list[int], capacity: int) -> list[list[int]]:
    """Each pack takes the longest item left, then the longest that still fits, until none does."""
    items = sorted(range(len(sizes)), key=sizes.__getitem__)
    left = [sizes[item] for item in items]
    packs = []
    while items:
        members, room = [items.pop()], capacity - left.pop()
        while fitting := bisect_right(left, room):
            members.append(items.pop(fitting - 1))
            room -= left.pop(fitting - 1)
        packs.append(sorted(members))
    return sorted(packs)
