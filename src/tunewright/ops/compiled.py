"""The plain twins, each fused into one kernel by `torch.compile`. The first call of each compiles it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tunewright.ops.head import softmax_in_place
from tunewright.ops.pointwise import Formula, plain_rms_norm, plain_rope, plain_swiglu


def compiled_kernels() -> dict[str, Any]:
    def both_ways(formula: Formula) -> Formula:
        return replace(formula, forward=_compile(formula.forward), backward=_compile(formula.backward))

    return {
        "rms_norm": both_ways(plain_rms_norm),
        "rope": both_ways(plain_rope),
        "swiglu": both_ways(plain_swiglu),
        "softmax": _compile(softmax_in_place),
    }


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled for any number of rows and for fixed widths, so that no batch compiles it again."""
    compiled = torch.compile(function, dynamic=False)

    def any_rows(argument: Any, rows: int) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        argument = argument.detach()
        if len(argument) == rows and (argument.ndim > 1 or not argument.is_floating_point()):  # not a norm's weight
            torch._dynamo.maybe_mark_dynamic(argument, 0)
        return argument

    def call(first: Tensor, *others: Any) -> Tensor:
        if len(first) == 1:  # the compiler treats a size of one as a shape of its own
            return function(first, *others)
        return compiled(*(any_rows(argument, len(first)) for argument in (first, *others)))

    return call
