"""Products with a frozen weight in FP8, in both directions.

Both operands are rounded to E4M3, with a scale for each row of the activations and each column of the result. A card
sums along the rows of both, so the weight is held twice: as it is for the forward pass, and transposed for the backward
pass. The two take the memory of one 16-bit copy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tunewright.ops.laid_out import Thin

LARGEST = 448.0  # of E4M3
SMALLEST_SCALE = 1e-30  # for a row of zeros
ALIGNMENT = 16  # of both sides of a weight


@dataclass(frozen=True)
class Float8Rows:
    values: Tensor  # [row, width], contiguous
    scales: Tensor  # [row, 1] in fp32


def quantised_rows(x: Tensor) -> Float8Rows:
    scales = (x.abs().amax(1, keepdim=True).float() / LARGEST).clamp_min_(SMALLEST_SCALE)
    return Float8Rows((x / scales).to(torch.float8_e4m3fn, memory_format=torch.contiguous_format), scales)


# (x [row, inputs], weight [outputs, inputs], output [row, outputs], whether the sums may be rough) -> output.
Float8Product = Callable[[Tensor, Float8Rows, Tensor, bool], Tensor]


def plain_float8_product(x: Tensor, weight: Float8Rows, output: Tensor, rough_sums: bool) -> Tensor:
    """The same rounding at none of the speed: bf16 holds every FP8 value exactly."""
    rows = quantised_rows(x)
    sums = rows.values.to(x.dtype) @ weight.values.to(x.dtype).T
    return output.copy_((sums * rows.scales).mul_(weight.scales.T))


class Float8Weight:
    def __init__(self, weight: Tensor, product: Float8Product) -> None:
        self.shape, self._product = weight.shape, product
        self._rows, self._columns = quantised_rows(weight), quantised_rows(weight.T)

    def forward(self, x: Tensor, output: Tensor, thin: Thin) -> Tensor:
        return _plus(self._product(x, self._rows, output, True), thin)

    def backward(self, grad: Tensor, output: Tensor, thin: Thin) -> Tensor:
        """A gradient's terms mostly cancel, so it gets the card's slower and more exact accumulator."""
        return _plus(self._product(grad, self._columns, output, False), thin)


def _plus(product: Tensor, thin: Thin) -> Tensor:
    """An FP8 product cannot accumulate, so it goes first."""
    return product.addmm_(*thin) if thin else product
