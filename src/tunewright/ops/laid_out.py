"""A frozen weight, copied into the order in which a device's matrix product reads it: once for each direction.

A CPU's library otherwise makes that copy inside every product.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

Thin = tuple[Tensor, Tensor] | None  # two factors of low rank, whose product is added to a weight's


class Product(Protocol):
    def __call__(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        """x W' + plus, rounded once: added to a product that is already rounded, a small change is lost whole."""


LayOut = Callable[[Tensor], Product]  # of W [outputs, inputs], perhaps strided


def plain_lay_out(weight: Tensor) -> Product:
    return lambda x, plus=None: x @ weight.T if plus is None else torch.addmm(plus, x, weight.T)


class LaidOutWeight:
    def __init__(self, weight: Tensor, lay_out: LayOut) -> None:
        self.shape, self.to_outputs, self.to_inputs = weight.shape, lay_out(weight), lay_out(weight.T)
        self.forward, self.backward = partial(_into, self.to_outputs), partial(_into, self.to_inputs)


def _into(product: Product, x: Tensor, output: Tensor, thin: Thin = None) -> Tensor:
    """A product cannot write to a given place, so `output` takes over its result's memory."""
    result = product(x, torch.mm(*thin, out=output) if thin else None)
    return output.set_(result.untyped_storage(), 0, result.shape, result.stride())
