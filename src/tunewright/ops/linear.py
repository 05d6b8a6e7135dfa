"""Several linear layers that read the same input, and their LoRA adapters, as one product.

    output = x W' + (x A') B'

W stacks the layers' weights and A their adapters' down-projections; B holds the up-projections on its diagonal. The
thin adapter product is written first and the base product accumulates onto it, so the sum costs no pass of its own.
Under dropout each adapter reads its own masked x, and only the thin products are done one by one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tunewright.ops.dropout import drawn_drops, zero_
from tunewright.ops.float8 import Float8Weight
from tunewright.ops.laid_out import LaidOutWeight, Thin


@dataclass(frozen=True)
class PackedWeight:
    """A quantised weight. Each pass unpacks it anew, so it is never kept unpacked."""

    shape: tuple[int, int]
    unpack: Callable[[torch.dtype], Tensor]


Weight = Tensor | PackedWeight
HeldWeight = Float8Weight | LaidOutWeight  # frozen and stacked, with products of its own
Weights = Sequence[Weight] | HeldWeight


@dataclass(frozen=True)
class Adapter:
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    first_output: int  # where its layer's outputs begin among the joined ones


@dataclass(frozen=True)
class _Layout:
    weights: Weights
    outputs: int
    blocks: list[tuple[slice, slice]]  # for each adapter, its outputs and its ranks
    scaling: float


def joined_linear(
    x: Tensor,
    weights: Weights,
    bias: Tensor | None,
    adapters: Sequence[Adapter] = (),
    scaling: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    """x [row, inputs] -> [row, outputs], computed in x's dtype whatever the parameters' dtypes."""
    blocks = [
        (slice(one.first_output, one.first_output + len(one.up)), slice(end - len(one.down), end))
        for one, end in zip(adapters, accumulate(len(adapter.down) for adapter in adapters), strict=True)
    ]
    parts = [weights] if isinstance(weights, HeldWeight) else weights
    layout = _Layout(weights, sum(part.shape[0] for part in parts), blocks, scaling / (1 - dropout))
    with torch.no_grad():
        kept = _thin_products(x, adapters, layout, dropout) if adapters else []
    parameters = [*(adapter.down for adapter in adapters), *(adapter.up for adapter in adapters), *parts]
    output: Tensor = _JoinedLinear.apply(layout, kept, x, bias, *parameters)
    # Recomputation stops at the last tensor that a gradient needs. Filling the output after that spares it the product.
    with torch.no_grad():
        weight = weights.forward if isinstance(weights, HeldWeight) else _stack(weights, x.dtype).T
        thin = (kept[0], kept[2].T) if adapters else None
        _multiply(output, x, weight, thin, None if bias is None else bias.to(x.dtype))
    return output


@torch.no_grad()
def adapted_row_norms(weight: Weight, adapter: Adapter, scaling: float, dtype: torch.dtype) -> Tensor:
    """Of W + s B A, in fp32. The square is expanded, so that only thin products are formed."""
    base, down, up = _stack([weight], dtype), adapter.down.float(), scaling * adapter.up.float()
    beyond_base = (up * (2 * (base @ down.T.to(dtype)).float() + up @ (down @ down.T))).sum(1)
    return (torch.linalg.vector_norm(base, dim=1, dtype=torch.float32).square() + beyond_base).sqrt()


def _stack(weights: Sequence[Weight], dtype: torch.dtype) -> Tensor:
    """Each pass stacks and casts again, which spares a copy of the model."""
    parts = [weight if isinstance(weight, Tensor) else weight.unpack(dtype) for weight in weights]
    if len(parts) == 1:
        return parts[0].to(dtype)
    heights = [len(part) for part in parts]
    stacked = parts[0].new_empty(sum(heights), parts[0].shape[1], dtype=dtype)
    for place, part in zip(stacked.split(heights), parts, strict=True):
        place.copy_(part)
    return stacked


def _thin_products(x: Tensor, adapters: Sequence[Adapter], layout: _Layout, dropout: float) -> list[Tensor]:
    """s x A', A, B, and under dropout what each adapter drops."""
    down = _stack([adapter.down for adapter in adapters], x.dtype)
    if len(adapters[0].up) == layout.outputs:
        up = adapters[0].up.to(x.dtype)
    else:
        up = x.new_zeros(layout.outputs, len(down))
        for block, adapter in zip(layout.blocks, adapters, strict=True):
            up[block] = adapter.up
    drops = [drawn_drops(x, dropout) for _ in adapters if dropout]
    if drops:
        pairs = zip(drops, layout.blocks, strict=True)
        low = torch.cat([zero_(x.clone(), dropped) @ down[ranks].T for dropped, (_, ranks) in pairs], 1)
    else:
        low = x @ down.T
    return [low.mul_(layout.scaling), down, up, *drops]


def _multiply(
    output: Tensor,
    x: Tensor,
    matrix: Tensor | Callable[[Tensor, Tensor, Thin], Tensor],
    thin: Thin = None,
    bias: Tensor | None = None,
) -> Tensor:
    """output = x matrix + thin[0] thin[1] + bias"""
    if not isinstance(matrix, Tensor):
        matrix(x, output, thin)
        return output if bias is None else output.add_(bias)
    if thin:
        return _multiply(output, *thin, bias=bias).addmm_(x, matrix)
    return torch.mm(x, matrix, out=output) if bias is None else torch.addmm(bias, x, matrix, out=output)


class _JoinedLinear(torch.autograd.Function):
    """The gradient of `joined_linear`, on an output that is yet to be filled."""

    @staticmethod
    def forward(
        ctx: Any, layout: _Layout, kept: list[Tensor], x: Tensor, bias: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        ctx.layout, ctx.trains_weights = layout, any(ctx.needs_input_grad[4 + 2 * len(layout.blocks) :])
        ctx.inputs = x.shape[1]
        ctx.save_for_backward(x if kept or ctx.trains_weights else None, *kept)
        return x.new_empty(len(x), layout.outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *kept = ctx.saved_tensors
        layout, (needs_x, needs_bias) = ctx.layout, ctx.needs_input_grad[2:4]
        weights = layout.weights
        adapter_grads, thin, dropped_parts = [], None, []
        if kept:
            low, down, up, *drops = kept
            low_grad = (grad @ up).mul_(layout.scaling)
            if drops:
                dropped_parts = [(dropped, ranks) for dropped, (_, ranks) in zip(drops, layout.blocks, strict=True)]
                down_grads = [
                    (low_grad[:, ranks].T @ zero_(x.clone(), dropped)).float() for dropped, ranks in dropped_parts
                ]
            else:  # all the adapters read one input, and are one product
                thin, down_grad = (low_grad, down), (low_grad.T @ x).float()
                down_grads = [down_grad[ranks] for _, ranks in layout.blocks]
            up_grad = (grad.T @ low).float()
            adapter_grads = down_grads + [up_grad[block] for block in layout.blocks]

        x_grad = None
        if needs_x:
            weight = weights.backward if isinstance(weights, HeldWeight) else _stack(weights, grad.dtype)
            x_grad = _multiply(grad.new_empty(len(grad), ctx.inputs), grad, weight, thin)
            for dropped, ranks in dropped_parts:
                x_grad.add_(zero_(low_grad[:, ranks] @ down[ranks], dropped))
        weight_grads: Sequence[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 4 - len(adapter_grads))
        if ctx.trains_weights:
            weight_grads = (grad.T @ x).split([len(weight) for weight in weights])
        bias_grad = grad.sum(0, dtype=torch.float32) if needs_bias else None
        return None, None, x_grad, bias_grad, *adapter_grads, *weight_grads
