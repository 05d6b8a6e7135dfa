"""Runs a Llama-shaped decoder on a flat row with fused operators.

It reads the stock model's parameters and changes none of its modules, so saving and generating stay the library's.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.models.anatomy import AnyModule, sliding_window
from tunewright.models.quantization import dequantised, is_quantised
from tunewright.models.rerouting import recomputed, rerouted
from tunewright.ops.attention import AttentionRule
from tunewright.ops.forest import Forest, Segments
from tunewright.ops.kernels import Kernels
from tunewright.ops.linear import Adapter, Weight, adapted_row_norms, joined_linear

FAMILIES = ("glm", "llama", "mistral", "qwen2", "qwen3")


def can_fuse(config: PreTrainedConfig) -> bool:
    return config.model_type in FAMILIES and config.hidden_act == "silu"


def is_joinable(layer: AnyModule) -> bool:
    """A linear layer, whole or quantised, bare or under LoRA. Rarer kinds of adapter keep PEFT's own forward."""
    if isinstance(layer, lora.LoraLayer):
        if "default" not in layer.lora_B or layer.lora_B["default"].bias is not None:
            return False
        # Under dropout, DoRA runs the base layer a second time, on the dropped input.
        dora = layer.use_dora["default"] and isinstance(layer.lora_dropout["default"], nn.Identity)
        return (dora or not layer.lora_variant) and is_joinable(layer.base_layer)
    return type(layer) is nn.Linear or is_quantised(layer)


class Projection:
    """Linear layers that read the same input, with their outputs side by side."""

    def __init__(self, layers: Sequence[AnyModule], dtype: torch.dtype) -> None:
        self.layers, self.dtype = layers, dtype
        adapted = [layer for layer in layers if isinstance(layer, lora.LoraLayer)]
        scalings = {layer.scaling["default"] for layer in adapted}
        self.joined = len(scalings) <= 1 and all(map(is_joinable, layers))
        if not self.joined:
            return
        self.bases = [layer.base_layer if layer in adapted else layer for layer in layers]
        self.stacked_weight = _stack_frozen([base.weight for base in self.bases])
        self.stacked_bias = _stack_frozen([base.bias for base in self.bases])
        self.scaling = next(iter(scalings), 1.0)
        self.dropout = adapted[0].lora_dropout["default"] if adapted else None
        self.is_dora = any(layer.use_dora["default"] for layer in adapted)
        # Neighbours that share their A, as ChatGLM's q, k and v do, are one adapter with one dropout mask.
        self.adapters: dict[AnyModule, tuple[list[AnyModule], int]] = {}
        starts = accumulate((base.out_features for base in self.bases), initial=0)
        for layer, start in zip(layers, starts, strict=False):
            if layer in adapted:
                self.adapters.setdefault(layer.lora_A["default"], ([], start))[0].append(layer.lora_B["default"])

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if self.joined:
            # Parameters are looked up at each call, as a sharding engine swaps them.
            weights: Sequence[Weight] = self.stacked_weight or [_weight(base) for base in self.bases]
            biases = self.stacked_bias or [base.bias for base in self.bases]
            adapters = [
                Adapter(down.weight, _side_by_side([up.weight for up in ups], 0), start)
                for down, (ups, start) in self.adapters.items()
            ]
            bias = None if biases[0] is None else _side_by_side(biases)
            dropout = self.dropout.p if isinstance(self.dropout, nn.Dropout) and self.dropout.training else 0.0
            if not self.is_dora:
                return joined_linear(x, weights, bias, adapters, self.scaling, dropout)
            output = joined_linear(x, weights, None, adapters, self.scaling)
            output = output.addcmul(output, _side_by_side([_dora_excess(layer, x) for layer in self.layers]))
            return output if bias is None else output + bias.to(self.dtype)
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return _side_by_side([layer(x) for layer in self.layers]).to(self.dtype)


def _weight(layer: AnyModule) -> Weight:
    return partial(dequantised, layer) if is_quantised(layer) else layer.weight


def _dora_excess(layer: AnyModule, x: Tensor) -> Tensor:
    """DoRA's factor on each output, less 1: the factor itself would round to 1 in 16 bits."""
    if not isinstance(layer, lora.LoraLayer):
        return x.new_zeros(layer.out_features)
    adapter = Adapter(layer.lora_A["default"].weight, layer.lora_B["default"].weight, 0)
    norms = adapted_row_norms(_weight(layer.base_layer), adapter, layer.scaling["default"], x.dtype)
    return (layer.lora_magnitude_vector["default"].weight / norms - 1).to(x.dtype)


def _side_by_side(parts: list[Tensor], axis: int = -1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _stack_frozen(parameters: list[Tensor]) -> list[Tensor] | None:
    """Whole, frozen weights are stacked once, and become views of the stack so that memory holds them once."""
    if len(parameters) == 1 or any(type(p) is not nn.Parameter or p.requires_grad for p in parameters):
        return None
    joined = torch.cat(parameters)
    for parameter, part in zip(parameters, joined.split([len(p) for p in parameters]), strict=True):
        parameter.data = part
    return [joined]


def _normalise(norm: AnyModule, x: Tensor, kernels: Kernels) -> Tensor:
    if norm.weight.requires_grad:
        return norm(x).to(x.dtype)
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
    def __init__(self, layer: AnyModule, window: int | None, dtype: torch.dtype, kernels: Kernels) -> None:
        self.layer, self.kernels = layer, kernels
        attention, mlp = layer.self_attn, layer.mlp
        self.is_glm = attention.config.model_type == "glm"
        self.qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj], dtype)
        self.output = Projection([attention.o_proj], dtype)
        self.gate_up = Projection([mlp.gate_up_proj] if self.is_glm else [mlp.gate_proj, mlp.up_proj], dtype)
        self.down = Projection([mlp.down_proj], dtype)
        self.rule = AttentionRule(attention.scaling, window)
        self.heads = [attention.config.num_attention_heads, *[attention.config.num_key_value_heads] * 2]

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, segments: Segments, keep: Tensor | None) -> Tensor:
        """x [row, hidden]. With `keep`, only those rows go on past attention."""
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
        key, value = segments.spread(key), segments.spread(value).contiguous()
        mixed = kernels.attention(query, key, value, segments, self.rule).flatten(1)
        if keep is not None:
            x, mixed = x.index_select(0, keep), mixed.index_select(0, keep)
        x = x + self.output(mixed)
        return x + self.down(kernels.swiglu(self.gate_up(_normalise(layer.post_attention_layernorm, x, kernels))))


class FusedDecoder:
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, kernels: Kernels) -> None:
        self.decoder, self.dtype, self.kernels = model.model, dtype, kernels
        self.layers = [
            FusedLayer(layer, sliding_window(model.config, index), dtype, kernels)
            for index, layer in enumerate(self.decoder.layers)
        ]

    def __call__(self, forest: Forest, recomputed_layers: int) -> Tensor:
        """The final hidden state behind each label: [label, hidden]."""
        x = self.decoder.embed_tokens(forest.ids)
        cos, sin = (part[0].unsqueeze(1).to(self.dtype) for part in self.decoder.rotary_emb(x, forest.positions[None]))
        width = self.layers[0].layer.self_attn.head_dim
        cos, sin = _whole_head(cos, width, 1), _whole_head(sin, width, 0)
        # Nothing attends to the last layer's output, so its second half runs only where there is a label.
        keep = forest.label_rows if len(forest.label_rows) <= len(x) else None
        forwards = {
            fused.layer: recomputed(fused) if index < recomputed_layers else fused
            for index, fused in enumerate(self.layers)
        }
        with rerouted(forwards):
            for layer in forwards:
                x = layer(x, cos, sin, forest.segments, keep if layer is self.layers[-1].layer else None)
        if keep is None:
            x = x.index_select(0, forest.label_rows)
        return _normalise(self.decoder.norm, x, self.kernels)
