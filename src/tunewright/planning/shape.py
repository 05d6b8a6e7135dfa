"""What planning needs to know of a model: sizes, and how it will be run."""

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Widths:
    hidden: int
    intermediate: int  # of the feed-forward block, summed over the experts that one token visits
    heads: int
    kv_heads: int
    head: int
    vocabulary: int


class Route(Enum):
    """The ways to run a model, fastest first. The rehearsal picks the first that equals the stock forward."""

    FUSED = "flat rows, shared prefixes, fused layers"
    FLAT = "flat rows, shared prefixes, the library's layers"
    PADDED = "padded batches, the library's layers"
    SINGLE = "one sequence at a time, the library's layers"
    STOCK = "one sequence at a time, the library's layers and head"

    @property
    def is_flat(self) -> bool:
        return self in (Route.FUSED, Route.FLAT)
