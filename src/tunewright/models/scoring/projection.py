"""The linear layers of a stock model, with PEFT's adapters on them, as one joined product."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from peft.tuners import lora
from torch import Tensor, nn

from tunewright.models.anatomy import AnyModule
from tunewright.models.weights.quantization import dequantised, is_quantised
from tunewright.ops.float8 import ALIGNMENT, Float8Product, Float8Weight
from tunewright.ops.laid_out import LaidOutWeight, LayOut
from tunewright.ops.linear import Adapter, PackedWeight, Weight, Weights, adapted_row_norms, joined_linear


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
        self.stacked_weight: Weights | None = _stack_frozen([base.weight for base in self.bases])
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

    def hold_in_float8(self, product: Float8Product) -> None:
        """Frees the 16-bit weights. Those that are trained, or that PEFT's own code reads, stay as they are."""
        weights = self._frozen_weights()
        if not weights or self.is_dora or any(size % ALIGNMENT for weight in weights for size in weight.shape):
            return
        self.stacked_weight = Float8Weight(_side_by_side(weights, 0), product)
        for weight in weights:  # the shape stays for those who count, and any use of the values will show
            weight.data = weight.new_full((), torch.nan).expand_as(weight)

    def lay_out(self, lay_out: LayOut) -> None:
        """The model's own weights stay beside the copies."""
        if weights := self._frozen_weights():
            self.stacked_weight = LaidOutWeight(_side_by_side(weights, 0).to(self.dtype), lay_out)

    def _frozen_weights(self) -> list[Tensor]:
        """All of them, or none if any is trained or quantised."""
        if not self.joined or any(is_quantised(base) or base.weight.requires_grad for base in self.bases):
            return []
        return [base.weight for base in self.bases]

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if self.joined:
            # Parameters are looked up at each call, as a sharding engine swaps them.
            weights = self.stacked_weight or [_weight(base) for base in self.bases]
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
    if is_quantised(layer):
        return PackedWeight((layer.out_features, layer.in_features), partial(dequantised, layer))
    return layer.weight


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
