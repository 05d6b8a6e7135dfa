"""RMS norm, rotary embedding and SwiGLU, each with its gradient written out.

Autograd would keep every intermediate of these for the backward pass. Written out, they keep only their input, and
each direction is a plain function of tensors that `torch.compile` turns into one kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


@dataclass(frozen=True)
class Formula:
    """A function of `x` and of arguments that need no gradient, and its gradient for `x`."""

    forward: Callable[..., Tensor]  # (x, *arguments)
    backward: Callable[..., Tensor]  # (grad, x, *arguments)
    needs_input: bool = True  # a linear map has a gradient that does not depend on x, which is then not kept

    def __call__(self, x: Tensor, *arguments: Tensor | float) -> Tensor:
        output: Tensor = _ApplyFormula.apply(self, x, arguments)
        return output


class _ApplyFormula(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, x: Tensor, arguments: tuple[Tensor | float, ...]) -> Tensor:
        ctx.formula, ctx.arguments = formula, arguments
        ctx.save_for_backward(x if formula.needs_input else None)
        return formula.forward(x, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        # One layout, whatever came before, so that a compiled formula is not compiled again.
        return None, ctx.formula.backward(grad.contiguous(), *ctx.saved_tensors, *ctx.arguments), None


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    exact = x.float()
    return (exact * _inverse_rms(exact, eps)).mul_(weight.float()).to(x.dtype)


def _rms_norm_grad(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    exact, grad = x.float(), grad.float() * weight.float()
    inverse = _inverse_rms(exact, eps)
    along_x = (grad * exact).mean(-1, keepdim=True).mul_(inverse.square())
    return grad.addcmul_(exact, along_x, value=-1).mul_(inverse).to(x.dtype)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x [row, heads, d]; cos and sin [row, 1, d]. Element i turns with element i + d / 2."""
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1).mul_(sin).addcmul_(x, cos)


def _rope_grad(grad: Tensor, _: None, cos: Tensor, sin: Tensor) -> Tensor:
    return _rope(grad, cos, -sin)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return silu(gate).mul_(up)


def _swiglu_grad(grad: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), silu(gate).mul_(grad)], -1)


plain_rms_norm = Formula(_rms_norm, _rms_norm_grad)
plain_rope = Formula(_rope, _rope_grad, needs_input=False)
plain_swiglu = Formula(_swiglu, _swiglu_grad)
