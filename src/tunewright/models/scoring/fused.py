"""Runs a Llama-shaped decoder on a flat row with fused operators.

It reads the stock model's parameters and changes none of its modules, so saving and generating stay the library's.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.models.anatomy import AnyModule, decoder_layers, sliding_window, text_config
from tunewright.models.scoring.projection import Projection
from tunewright.models.scoring.rerouting import Forward, recomputing, rerouted
from tunewright.ops.attention import AttentionRule
from tunewright.ops.forest import Forest, Segments, Tree
from tunewright.ops.kernels import Kernels
from tunewright.ops.replay import Record, Replay
from tunewright.planning.memory import FEED_FORWARD_ROWS
from tunewright.planning.shape import KEEP_ALL, Recomputed

FAMILIES = ("glm", "llama", "mistral", "qwen2", "qwen3")


def can_fuse(config: PreTrainedConfig) -> bool:
    return config.model_type in FAMILIES and config.hidden_act == "silu"


def _normalise(norm: AnyModule, x: Tensor, kernels: Kernels) -> Tensor:
    if norm.weight.requires_grad:
        return (norm.weight * kernels.rms_norm(x, torch.ones_like(norm.weight), norm.variance_epsilon)).to(x.dtype)
    return kernels.rms_norm(x, norm.weight, norm.variance_epsilon)


def _pairs_apart(x: Tensor) -> Tensor:
    """GLM turns neighbours together, and the kernel halves. Attention is blind to an order that q and k share."""
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


def _whole_head(table: Tensor, width: int, still: float) -> Tensor:
    """Cosines or sines for every pair of a head. GLM leaves the later pairs unturned."""
    if table.shape[-1] == width:
        return table
    return nn.functional.pad(table.chunk(2, -1)[0], (0, (width - table.shape[-1]) // 2), value=still).tile(2)


class FusedLayer:
    def __init__(self, layer: AnyModule, index: int, window: int | None, dtype: torch.dtype, kernels: Kernels) -> None:
        self.layer, self.index, self.kernels = layer, index, kernels
        attention, mlp = layer.self_attn, layer.mlp
        self.is_glm = attention.config.model_type == "glm"
        self.qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj], dtype)
        self.output = Projection([attention.o_proj], dtype)
        self.gate_up = Projection([mlp.gate_up_proj] if self.is_glm else [mlp.gate_proj, mlp.up_proj], dtype)
        self.down = Projection([mlp.down_proj], dtype)
        self.projections = self.qkv, self.output, self.gate_up, self.down
        self.rule = AttentionRule(attention.scaling, window)
        self.heads = [attention.config.num_attention_heads, *[attention.config.num_key_value_heads] * 2]

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, segments: Segments, keep: Tensor | None, recomputed: Recomputed
    ) -> Tensor:
        """x [row, hidden]. With `keep`, only those rows go on past attention."""
        attend: Forward = partial(self._attend, cos=cos, sin=sin, segments=segments, keep=keep)
        x = recomputing(attend, recomputed.on_host)(x) if self.index < recomputed.layers else attend(x)
        if self.index >= max(recomputed.layers, recomputed.feed_forwards):
            return self._feed_forward(x)
        # Rows do not meet in this half, so a long sequence need never have its widest tensors whole.
        pieces = x.chunk(-(-len(x) // FEED_FORWARD_ROWS))
        return torch.cat(list(map(recomputing(self._feed_forward, recomputed.on_host), pieces)))

    def _attend(self, x: Tensor, cos: Tensor, sin: Tensor, segments: Segments, keep: Tensor | None) -> Tensor:
        layer, kernels = self.layer, self.kernels
        joined = self.qkv(_normalise(layer.input_layernorm, x, kernels))
        query, key, value = joined.unflatten(1, (sum(self.heads), -1)).split(self.heads, 1)
        if hasattr(layer.self_attn, "q_norm"):
            query = _normalise(layer.self_attn.q_norm, query, kernels)
            key = _normalise(layer.self_attn.k_norm, key, kernels)
        if self.is_glm:
            query, key = _pairs_apart(query), _pairs_apart(key)
        query, key = kernels.rope(query, cos, sin), kernels.rope(key, cos, sin)
        # A view of the values would keep the whole joined product alive until the backward pass.
        mixed = kernels.attention(query, key, value.contiguous(), segments, self.rule).flatten(1)
        if keep is not None:
            x, mixed = x.index_select(0, keep), mixed.index_select(0, keep)
        return x + self.output(mixed)

    def _feed_forward(self, x: Tensor) -> Tensor:
        normalised = _normalise(self.layer.post_attention_layernorm, x, self.kernels)
        return x + self.down(self.kernels.swiglu(self.gate_up(normalised)))


def fused_layers(model: PreTrainedModel, dtype: torch.dtype, kernels: Kernels) -> list[FusedLayer]:
    return [
        FusedLayer(layer, index, sliding_window(text_config(model), index), dtype, kernels)
        for index, layer in enumerate(decoder_layers(model))
    ]


def _through(layers: Sequence[FusedLayer], x: Tensor, cos: Tensor, sin: Tensor, *tree: Tensor) -> Tensor:
    """For a recording, which must know nothing of a batch that is not in these tensors."""
    segments: Any = SimpleNamespace(tree=Tree(*tree))
    for fused in layers:
        x = fused(x, cos, sin, segments, None, KEEP_ALL)
    return x


class FusedDecoder:
    def __init__(self, model: PreTrainedModel, layers: Sequence[FusedLayer], dtype: torch.dtype) -> None:
        self.decoder, self.layers, self.dtype = model.model, layers, dtype
        self.replay: Replay | None = None

    def start_replaying(self, record: Record, most_rows: int) -> bool:
        """All the layers but the last, whose size follows the labels. PEFT's own forward is not known to record."""
        lower = self.layers[:-1]
        trained = [parameter for fused in lower for parameter in fused.layer.parameters() if parameter.requires_grad]
        if trained and all(projection.joined for fused in lower for projection in fused.projections):
            self.replay = Replay(partial(_through, lower), trained, record, most_rows)
        return self.replay is not None

    def __call__(self, forest: Forest, recomputed: Recomputed) -> Tensor:
        """The final hidden state behind each label: [label, hidden]."""
        x, last = self.decoder.embed_tokens(forest.ids), self.layers[-1]
        cos, sin = (part[0].unsqueeze(1).to(self.dtype) for part in self.decoder.rotary_emb(x, forest.positions[None]))
        width = last.layer.self_attn.head_dim
        cos, sin = _whole_head(cos, width, 1), _whole_head(sin, width, 0)
        # Nothing attends to the last layer's output, so its second half runs only where there is a label.
        keep = forest.label_rows if len(forest.label_rows) <= len(x) else None
        layers, tree = self.layers, forest.segments.tree
        if self.replay and torch.is_grad_enabled() and (recomputed or len(x) > self.replay.capacity):
            self.replay = None  # for good, as it would not find the gradients where this batch leaves them
        if self.replay and torch.is_grad_enabled():
            x, layers = self.replay(x, cos, sin, tree.heirs, tree.depths), [last]
        with rerouted({fused.layer: fused for fused in layers}):
            for fused in layers:
                x = fused.layer(x, cos, sin, forest.segments, keep if fused is last else None, recomputed)
        if keep is None:
            x = x.index_select(0, forest.label_rows)
        return _normalise(self.decoder.norm, x, last.kernels)
