"""Dropout's choice of elements, apart from its use, so that both passes can apply it.

On a CPU one random number for each element costs as much as the layer's matmul. The gaps between dropped elements are
geometric, so drawing those gives the same distribution from `rate` times as many numbers.
"""

import math

import torch
from torch import Tensor

SPARSE_RATE = 0.3  # above it, a mask is as quick and smaller


def drawn_drops(x: Tensor, rate: float) -> Tensor:
    """A mask of x's shape, or positions in the flattened x."""
    if x.device.type != "cpu" or rate > SPARSE_RATE:
        return torch.empty_like(x, dtype=torch.bool).bernoulli_(rate)
    expected = rate * x.numel()
    draws = int(expected + 8 * math.sqrt(expected)) + 32  # the odds that these fall short of the end are below 1e-14
    gaps = torch.rand(draws).neg_().log1p_().div_(math.log1p(-rate)).clamp_(max=x.numel()).long().add_(1)
    positions = gaps.cumsum_(0).sub_(1)
    return positions[: int(torch.searchsorted(positions, x.numel()))]


def zero_(x: Tensor, drops: Tensor) -> Tensor:
    if drops.dtype == torch.bool:
        return x.masked_fill_(drops, 0)
    return x.view(-1).index_fill_(0, drops, 0).view_as(x)
