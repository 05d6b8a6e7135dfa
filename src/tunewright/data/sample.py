"""What training learns from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

Kind = Literal["image", "video"]
KINDS: tuple[Kind, ...] = ("image", "video")


class Medium(NamedTuple):
    kind: Kind
    files: tuple[str, ...]  # paths or `data:` URIs; several are the frames of a video


class Placed(NamedTuple):
    medium: Medium
    start: int  # its first token
    end: int  # after its last. Tokens between that differ from the first are text, such as a frame's time


@dataclass(frozen=True, slots=True)
class TokenSequence:
    ids: NDArray[np.int32]
    labelled: NDArray[np.bool_]  # true where the token is predicted from those before it, so never at position 0
    media: tuple[Placed, ...] = ()
    desirable: bool = True  # false for a rejected answer, and for one that is marked as bad
    reference: float = 0.0  # the reference model's log-probability of all the labels, where a run has one

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def joined(cls, parts: Sequence["TokenSequence"]) -> "TokenSequence":
        offsets = accumulate(map(len, parts), initial=0)
        media = [
            Placed(medium, offset + start, offset + end)
            for part, offset in zip(parts, offsets, strict=False)
            for medium, start, end in part.media
        ]
        ids, labelled = np.concatenate([part.ids for part in parts]), np.concatenate([part.labelled for part in parts])
        return cls(ids, labelled, tuple(media))

    def prefix(self, length: int) -> "TokenSequence":
        """The first tokens, and the media among them. No label lies inside a medium, so any prompt ends outside one."""
        media = tuple(placed for placed in self.media if placed.end <= length)
        return TokenSequence(self.ids[:length], self.labelled[:length], media)

    def identities(self) -> NDArray[np.int64]:
        """The ids, with a number of its own for each medium: equal only where the model reads the same."""
        ids = self.ids.astype(np.int64)
        for (kind, files), start, end in self.media:
            ids[start:end] = -1 - (xxhash.xxh3_64_intdigest(ascii([kind, *files]).encode()) >> 1)
        return ids


# One unit of the batch size. Its sequences never see each other. There are several when rows are packed, or when
# a template rewrites earlier turns, so that each turn needs a context of its own. A pair is (chosen, rejected), and
# a sample for KTO is (the answer, the same prompt with another row's answer).
Sample = tuple[TokenSequence, ...]


def shared_length(first: NDArray[np.integer], second: NDArray[np.integer] | list[int]) -> int:
    """How many tokens the two have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
