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


@dataclass(frozen=True)
class TowerShape:
    """A vision tower, in elements for each token that it hands the language model."""

    layers_with_gradients: int = 0
    pixels: int = 0
    stream: int = 0  # one layer's input
    kept: int = 0  # by one layer, for the backward pass


@dataclass(frozen=True)
class ModelShape:
    widths: Widths
    layers: int
    layers_with_gradients: int  # the last so many keep activations
    parameters: int  # adapters included
    trainable: int
    largest_trainable: int
    trainable_embedding: int
    trainable_head: int  # 0 when it is the embedding
    trainable_edges: int  # rows plus columns of each trainable matrix, and the length of each vector
    quantisable: int  # frozen weights that quantization_bit would hold
    layer_parameters: int  # of the largest layer
    normalised_width: int  # elements that one layer's norms read for a token
    adapted_width: int  # elements that one layer's adapters read for a token
    dropped_width: int  # those that dropout is drawn for
    dora_width: int  # elements that DoRA scales in one layer for a token
    joinable_adapters: bool  # the fused route computes them itself
    trains_layers: bool  # their own weights, as opposed to adapters
    trains_embedding: bool
    trains_head: bool
    tower: TowerShape = TowerShape()  # empty unless the data has images or videos


@dataclass(frozen=True)
class Recomputed:
    """What the backward pass forms again. The counts are of the lowest layers."""

    layers: int = 0  # these keep only their input
    feed_forwards: int = 0  # on the fused route, these keep attention's tensors and recompute the rest
    on_host: bool = False  # what `layers` keep waits in the host's memory

    def __bool__(self) -> bool:
        return bool(self.layers or self.feed_forwards)

    def above(self, frozen: int) -> "Recomputed":
        """The same, when the lowest `frozen` layers have no backward pass."""
        layers, feed_forwards = (count and count + frozen for count in (self.layers, self.feed_forwards))
        return Recomputed(layers, feed_forwards, self.on_host)


KEEP_ALL = Recomputed()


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
