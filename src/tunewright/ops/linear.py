"""Several linear layers that read the same input, and their LoRA adapters, as one product.

    output = x W' + (x A') B'

W stacks the layers' weights and A their adapters' down-projections; B holds the up-projections on its diagonal. The
thin adapter product is written first and the base product accumulates onto it, so the sum costs no pass of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Adapter:
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    first_output: int  # where its layer's outputs begin among the joined ones


def joined_linear(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, adapters: Sequence[Adapter] = (), scaling: float = 1.0
) -> Tensor:
    """x [row, inputs] -> [row, outputs], computed in x's dtype whatever the parameters' dtypes."""
    starts = [adapter.first_output for adapter in adapters]
    parameters = [*weights, *(adapter.down for adapter in adapters), *(adapter.up for adapter in adapters)]
    output: Tensor = _JoinedLinear.apply(starts, scaling, x, bias, *parameters)
    return output


def _stack(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return weights[0].to(dtype) if len(weights) == 1 else torch.cat([weight.to(dtype) for weight in weights])


class _JoinedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, starts: list[int], scaling: float, x: Tensor, bias: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        count = len(parameters) - 2 * len(starts)
        weights, downs, ups = (
            parameters[:count],
            parameters[count : count + len(starts)],
            parameters[count + len(starts) :],
        )
        weight = _stack(weights, x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
        ctx.scaling, ctx.trains_weights = scaling, any(ctx.needs_input_grad[4 : 4 + count])
        ctx.blocks = []  # for each adapter, its outputs and its ranks
        if not starts:
            # The weights are stacked and cast again in the backward pass, which spares a copy of the model.
            ctx.save_for_backward(x if ctx.trains_weights else None, None, None, None, *weights)
            return torch.nn.functional.linear(x, weight, bias)

        down = _stack(downs, x.dtype)
        up, rank = x.new_zeros(len(weight), len(down)), 0
        for start, block in zip(starts, ups, strict=True):
            ctx.blocks.append((slice(start, start + len(block)), slice(rank, rank := rank + block.shape[1])))
            up[ctx.blocks[-1]] = block
        low = (x @ down.T).mul_(scaling)
        ctx.save_for_backward(x, low, down, up, *weights)
        return torch.nn.functional.linear(low, up, bias).addmm_(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, up, *weights = ctx.saved_tensors
        needs_x, needs_bias = ctx.needs_input_grad[2:4]
        x_grad, adapter_grads = None, []
        if ctx.blocks:
            low_grad = (grad @ up).mul_(ctx.scaling)
            down_grad, up_grad = (low_grad.T @ x).float(), (grad.T @ low).float()
            adapter_grads = [down_grad[ranks] for _, ranks in ctx.blocks] + [up_grad[block] for block in ctx.blocks]
        if needs_x:
            weight = _stack(weights, grad.dtype)
            x_grad = (low_grad @ down).addmm_(grad, weight) if ctx.blocks else grad @ weight
        sizes = [len(weight) for weight in weights]
        weight_grads = (grad.T @ x).split(sizes) if ctx.trains_weights else [None] * len(sizes)
        bias_grad = grad.sum(0, dtype=torch.float32) if needs_bias else None
        return None, None, x_grad, bias_grad, *weight_grads, *adapter_grads
