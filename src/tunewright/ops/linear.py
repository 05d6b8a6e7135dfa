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

# A quantised weight is a function that unpacks it. Each pass does so anew, so it is never kept unpacked.
Weight = Tensor | Callable[[torch.dtype], Tensor]


@dataclass(frozen=True)
class Adapter:
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    first_output: int  # where its layer's outputs begin among the joined ones


@dataclass(frozen=True)
class _Layout:
    weights: Sequence[Weight]
    blocks: list[tuple[slice, slice]]  # for each adapter, its outputs and its ranks
    scaling: float
    dropout: float


def joined_linear(
    x: Tensor,
    weights: Sequence[Weight],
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
    parameters = [*(adapter.down for adapter in adapters), *(adapter.up for adapter in adapters), *weights]
    output: Tensor = _JoinedLinear.apply(
        _Layout(weights, blocks, scaling / (1 - dropout), dropout), x, bias, *parameters
    )
    return output


@torch.no_grad()
def adapted_row_norms(weight: Weight, adapter: Adapter, scaling: float, dtype: torch.dtype) -> Tensor:
    """Of W + s B A, in fp32. The square is expanded, so that only thin products are formed."""
    base, down, up = _stack([weight], dtype), adapter.down.float(), scaling * adapter.up.float()
    beyond_base = (up * (2 * (base @ down.T.to(dtype)).float() + up @ (down @ down.T))).sum(1)
    return (torch.linalg.vector_norm(base, dim=1, dtype=torch.float32).square() + beyond_base).sqrt()


def _stack(weights: Sequence[Weight], dtype: torch.dtype) -> Tensor:
    parts = [weight.to(dtype) if isinstance(weight, Tensor) else weight(dtype) for weight in weights]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _JoinedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, x: Tensor, bias: Tensor | None, *parameters: Tensor) -> Tensor:
        count = len(layout.blocks)
        # The weights are stacked and cast again in the backward pass, which spares a copy of the model.
        weight = _stack(layout.weights, x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
        ctx.layout, ctx.trains_weights = layout, any(ctx.needs_input_grad[3 + 2 * count :])
        if not count:
            ctx.save_for_backward(x if ctx.trains_weights else None, None, None, None)
            return torch.nn.functional.linear(x, weight, bias)

        down = _stack(parameters[:count], x.dtype)
        up = x.new_zeros(len(weight), len(down))
        for block, part in zip(layout.blocks, parameters[count : 2 * count], strict=True):
            up[block] = part
        drops = [drawn_drops(x, layout.dropout) for _ in layout.blocks if layout.dropout]
        if drops:
            pairs = zip(drops, layout.blocks, strict=True)
            low = torch.cat([zero_(x.clone(), dropped) @ down[ranks].T for dropped, (_, ranks) in pairs], 1)
        else:
            low = x @ down.T
        ctx.save_for_backward(x, low.mul_(layout.scaling), down, up, *drops)
        return torch.nn.functional.linear(low, up, bias).addmm_(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, up, *drops = ctx.saved_tensors
        layout, (needs_x, needs_bias) = ctx.layout, ctx.needs_input_grad[1:3]
        x_grad, adapter_grads = None, []
        if layout.blocks:
            low_grad = (grad @ up).mul_(layout.scaling)
            # Without dropout all the adapters read one input, and are one product.
            readers = zip(drops, (ranks for _, ranks in layout.blocks), strict=True) if drops else [(None, slice(None))]
            down_grads = []
            for dropped, ranks in readers:
                down_grads.append(low_grad[:, ranks].T @ (x if dropped is None else zero_(x.clone(), dropped)))
                if needs_x:
                    part = low_grad[:, ranks] @ down[ranks]
                    part = part if dropped is None else zero_(part, dropped)
                    x_grad = part if x_grad is None else x_grad.add_(part)
            down_grad, up_grad = torch.cat(down_grads).float(), (grad.T @ low).float()
            adapter_grads = [down_grad[ranks] for _, ranks in layout.blocks] + [up_grad[b] for b in layout.blocks]
        if needs_x:
            weight = _stack(layout.weights, grad.dtype)
            x_grad = grad @ weight if x_grad is None else x_grad.addmm_(grad, weight)
        weight_grads: Sequence[Tensor | None] = [None] * len(layout.weights)
        if ctx.trains_weights:
            weight_grads = (grad.T @ x).split([len(weight) for weight in layout.weights])
        bias_grad = grad.sum(0, dtype=torch.float32) if needs_bias else None
        return None, x_grad, bias_grad, *adapter_grads, *weight_grads
