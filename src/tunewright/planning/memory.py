"""The memory that a step takes, by part. Each term mirrors tensors that `ops` and `models` keep."""

import math
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Literal

from tunewright.hardware import Card
from tunewright.planning.precision import Precision
from tunewright.planning.savers import FP32, Savers
from tunewright.planning.shape import KEEP_ALL, ModelShape, Recomputed, Route

Sharding = Literal["none", "zero2", "zero3"]
Offload = Literal["none", "optimizer", "all"]

MIB = 2**20
# A shared token costs a sequence only a copy of its keys and values, which is at most this share of a token.
SHARED_TOKEN_COST = 1 / 8
LONG_KEYS = 4096  # from here on, a device may have an attention kernel of another kind
HOST_KEPT_KEYS = 512  # a CPU keeps the attention probabilities of queries that see no more keys than this
CARD_WORKSPACE = 512 * MIB  # the matmul library's, and the scratch of the plain twins
HOST_WORKSPACE = 128 * MIB  # mostly oneDNN's kernels
FEED_FORWARD_ROWS = 4096  # that a recomputed feed-forward block takes at once
SLACK = 0.08  # of activations, lost between blocks by the allocator
WIDEST_REPLAYED_HEAD = 128
RECORDINGS = 256 * MIB  # what the driver keeps of them


def replayed_rows(tokens: int) -> int:
    """The size of the recording that serves `tokens`: whole tiles of a matmul, and 16 sizes to each doubling."""
    step = max(128, 2 ** (tokens.bit_length() - 5))
    return -(-tokens // step) * step


def head_rows(vocabulary: int) -> int:
    """Labels that pass the output head at once: enough to fill a matmul, at most half a GiB of 16-bit logits."""
    return min(2048, max(256, 2**28 // vocabulary))


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device, or on the host."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    loss: int = 0
    runtime: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class MemoryModel:
    shape: ModelShape
    route: Route
    precision: Precision
    card: Card
    process_bytes: int  # what one process holds on the host before any weights
    devices: int = 1
    sharding: Sharding = "none"
    offload: Offload = "none"
    reduces_once: bool = False  # a sharded step keeps whole gradients until its last micro-batch
    pins: bool = False  # offloaded weights and gradients are page-locked, which makes their copies faster
    lays_out: bool = False  # frozen weights are copied twice, into the order that a CPU's products read
    replays: bool = False  # the layers run from recordings, which keep their memory to themselves
    savers: Savers = field(default_factory=Savers)

    @property
    def is_sharded(self) -> bool:
        return self.sharding != "none"

    @property
    def shards_frozen(self) -> bool:
        return self.sharding == "zero3"

    @property
    def trainable_bytes(self) -> int:
        return self.shape.trainable * self._trainable_width

    @property
    def optimizer_bytes(self) -> int:
        return self.savers.optimizer_bytes(self.shape, self._trainable_width)

    @cached_property
    def ladder(self) -> list[Recomputed]:
        """From keeping everything to keeping the least, each rung slower than the last.

        A feed-forward block holds most of a layer's tensors, and on a long sequence takes the least of its time.
        """
        layers = self.shape.layers_with_gradients
        halves = layers if self.route is Route.FUSED else 0
        rungs = [Recomputed(0, count) for count in range(halves)]
        rungs += [Recomputed(count, halves) for count in range(layers + 1)]
        return rungs if self.card.is_host else [*rungs, Recomputed(layers, halves, on_host=True)]

    def on_device(self, tokens: int, recomputed: Recomputed) -> Footprint:
        """At the peak of a micro-batch of `tokens`."""
        weights, gradients, optimizer = self._device_state()
        tokens = replayed_rows(tokens) if self.replays else tokens
        kept = self.shape.layers_with_gradients - recomputed.layers
        halved = max(0, recomputed.feed_forwards - recomputed.layers)
        activations = tokens * (kept * self._layer_bytes(tokens) - halved * self._feed_forward_bytes)
        activations += 0 if recomputed.on_host else tokens * recomputed.layers * self._input_bytes
        if self.route is not Route.FUSED and self.shape.trains_layers and self._trainable_width > self._width:
            activations += kept * self.shape.layer_parameters * self._width  # autocast's copies of the weights
        activations += tokens * self._tower_bytes(recomputed.layers)
        # The head's peak has passed before the backward pass through the layers begins.
        loss, working = self._loss_bytes(tokens), self._working_bytes(tokens, recomputed)
        activations = int((1 + SLACK) * activations) + max(0, working - loss)
        runtime = self.process_bytes + HOST_WORKSPACE + self._mapped_bytes if self.card.is_host else CARD_WORKSPACE
        if self.replays:
            activations, runtime = activations + working + 3 * tokens * self._stream_bytes, runtime + RECORDINGS
        return Footprint(weights, gradients, optimizer, activations, loss, runtime)

    def on_host(self, tokens: int = 0, recomputed: Recomputed = KEEP_ALL) -> Footprint:
        """Beside the cards, for all their processes together."""
        if self.card.is_host:
            return Footprint()
        activations = self.devices * tokens * recomputed.layers * self._input_bytes if recomputed.on_host else 0
        # Rank 0 holds what is trained whole, as it loads and saves. Frozen weights are only mapped.
        runtime = self.devices * self.process_bytes + self.trainable_bytes
        if self.offload == "none":
            return Footprint(activations=activations, runtime=runtime)
        weights = self.trainable_bytes + (self.frozen_bytes if self.shards_frozen else 0)
        if self.pins:  # torch rounds each pinned block up to a power of two
            runtime += weights + self.trainable_bytes
        return Footprint(weights, self.trainable_bytes, self.optimizer_bytes, activations, runtime=runtime)

    @property
    def _width(self) -> int:
        return FP32 if self.precision == "fp32" else 2

    @property
    def _trainable_width(self) -> int:
        return 2 if self.savers.pure_bf16 and self.precision in ("bf16", "fp8") else FP32

    @property
    def frozen_bytes(self) -> int:
        return self.savers.frozen_bytes(self.shape, self._width)

    @property
    def _mapped_bytes(self) -> int:
        """On a CPU, the checkpoint's pages stay mapped beside the quantised or stacked copies of them."""
        shape, widths = self.shape, self.shape.widths
        if self.savers.quantization_bit:
            return shape.quantisable * 2
        if self.route is not Route.FUSED or self.is_sharded:
            return 0
        stacked = widths.hidden * ((widths.heads + 2 * widths.kv_heads) * widths.head + 2 * widths.intermediate)
        frozen_layers = shape.layers - (shape.layers_with_gradients if shape.trains_layers else 0)
        return stacked * frozen_layers * 2

    @property
    def _stream_bytes(self) -> int:
        """One token of the residual stream, which has the embedding's dtype."""
        return self.shape.widths.hidden * (self._trainable_width if self.shape.trains_embedding else self._width)

    @property
    def _input_bytes(self) -> int:
        """What a recomputed layer keeps of one token. The two halves of a fused layer each keep their input."""
        return self._stream_bytes * (2 if self.route is Route.FUSED else 1)

    @property
    def _feed_forward_bytes(self) -> int:
        """What the second half of a fused layer keeps of one token, beside its input."""
        return (self.shape.widths.hidden + 3 * self.shape.widths.intermediate) * self._width

    def _device_state(self) -> tuple[int, int, int]:
        """Weights, gradients and optimizer state."""
        shape, trainable = self.shape, self.trainable_bytes
        if not self.is_sharded:
            return self.frozen_bytes * (3 if self.lays_out else 1) + trainable, trainable, self.optimizer_bytes
        share = 0 if self.offload != "none" and not self.card.is_host else 1 / self.devices
        outside = max(0, shape.parameters - shape.layers * shape.layer_parameters)
        if self.shards_frozen:  # the embedding and head, the layer at work and the one being fetched are whole
            weights = share * (self.frozen_bytes + trainable) + (outside + 2 * shape.layer_parameters) * self._width
        else:
            weights = share * trainable + shape.parameters * self._width
        unreduced = trainable if self.reduces_once else min(trainable, (outside + shape.layer_parameters) * FP32)
        return int(weights), int(share * trainable) + unreduced, int(share * self.optimizer_bytes)

    def _layer_bytes(self, tokens: int) -> int:
        """What one layer keeps of one token for the backward pass."""
        shape, widths, width = self.shape, self.shape.widths, self._width
        queries, keys = widths.heads * widths.head, widths.kv_heads * widths.head
        attention = 2 * queries + 2 * keys  # its three inputs and its output
        if self.card.is_host and self.route.is_flat:  # probabilities; the longer a sequence, the fewer are kept
            attention += widths.heads * HOST_KEPT_KEYS**2 // (2 * max(tokens, HOST_KEPT_KEYS))
        elif not self.card.fused_attention and self.route.is_flat:
            attention += 2 * (queries - keys)  # keys and values repeated for each head
        if self.route is Route.FUSED:
            kept = (widths.hidden + attention) * width + self._feed_forward_bytes + self._input_bytes
            kept += (shape.normalised_width - 2 * widths.hidden) * width  # per-head norms
            if shape.trains_layers:  # the norms' outputs, for their weights' gradients
                kept += shape.normalised_width * self._stream_bytes // widths.hidden
            return kept + self._adapter_bytes
        kept = (attention + 3 * widths.intermediate) * width + self._adapter_bytes
        kept += shape.normalised_width * FP32
        if shape.trains_layers:
            kept += (5 * widths.hidden + widths.intermediate) * width + shape.normalised_width * FP32
        if not self.route.is_flat:
            kept += 2 * (queries - keys) * width  # keys and values repeated for each head
        if self.route is Route.STOCK:
            kept += widths.heads * tokens * (FP32 + width)
        return kept

    def _tower_bytes(self, recomputed: int) -> int:
        """For each token, as any may be an image's. The tower is recomputed in the same share as the decoder."""
        tower = self.shape.tower
        again = math.ceil(tower.layers_with_gradients * recomputed / self.shape.layers)
        at_work = 1  # a frozen tower has no other
        kept = (tower.layers_with_gradients - again + at_work) * tower.kept + again * tower.stream
        return kept * self._width + tower.pixels * (FP32 + self._width)

    @property
    def _joins_adapters(self) -> bool:
        return self.route is Route.FUSED and self.shape.joinable_adapters

    @property
    def _adapter_bytes(self) -> int:
        """What one layer's adapters keep of one token. PEFT's own forward keeps each input, and works in fp32."""
        shape = self.shape
        if self._joins_adapters:
            return shape.dropped_width + shape.dora_width * self._width
        return shape.adapted_width * self._width + (shape.dropped_width + shape.dora_width) * FP32

    def _working_bytes(self, tokens: int, recomputed: Recomputed) -> int:
        """One layer's gradients in flight, and the part of it that is being recomputed."""
        widths, layer, rows = self.shape.widths, self._layer_bytes(tokens), min(tokens, FEED_FORWARD_ROWS)
        in_pieces = recomputed.feed_forwards == self.shape.layers_with_gradients
        gradients = (rows if in_pieces else tokens) * 4 * widths.intermediate * self._width
        gradients += tokens * 4 * widths.hidden * FP32
        again = tokens * layer if recomputed.layers else 0
        if recomputed.feed_forwards:  # the halves take turns
            again = max(again - tokens * self._feed_forward_bytes, rows * self._feed_forward_bytes)
        casts = self.shape.layer_parameters * (FP32 + self._width) if self.shape.trains_layers else 0
        if self.savers.quantization_bit:  # a layer's weights unpacked, and then stacked
            casts += 2 * self.shape.quantisable // self.shape.layers * self._width
        if self.shape.dora_width:  # the weights in fp32 for their norms, and PEFT's identity matrix of the widest input
            casts += (self.shape.layer_parameters + (0 if self._joins_adapters else widths.intermediate**2)) * FP32
        return gradients + casts + again

    def _loss_bytes(self, tokens: int) -> int:
        widths = self.shape.widths
        if self.route is Route.STOCK:
            return tokens * widths.vocabulary * (2 * self._width + 3 * FP32)
        logits = min(tokens, head_rows(widths.vocabulary)) * widths.vocabulary * self._width
        if self.card.is_host:  # the heap splits the last step's buffer among smaller tensors, and makes another
            logits *= 2
        head = widths.vocabulary * widths.hidden * (FP32 + 2 * self._width) if self.shape.trains_head else 0
        return logits + head + 3 * tokens * self._stream_bytes
