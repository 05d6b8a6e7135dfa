"""Runs our code in place of a module's forward, through the module's own call.

Sharding engines hook that call to gather a module's weights, so it must not be bypassed.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Forward = Callable[..., Any]


@contextmanager
def rerouted(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """The modules are as the library made them again when the block ends."""
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def recomputing(forward: Forward, on_host: bool = False) -> Forward:
    """Keeps only the tensors that it is given by position, and runs again in the backward pass."""

    def run(*arguments: Any, **keywords: Any) -> Any:
        with torch.autograd.graph.save_on_cpu() if on_host else nullcontext():
            return checkpoint(forward, *arguments, use_reentrant=False, **keywords)

    return run


def patch_convolutions(model: nn.Module) -> dict[nn.Module, Forward]:
    """A matmul for each convolution whose stride is its kernel.

    Some chips have no backward pass for these, and on others their kernels are orders of magnitude too slow.
    """
    return {
        module: partial(_embed_patches, module)
        for module in model.modules()
        if type(module) in (nn.Conv2d, nn.Conv3d) and _tiles_its_input(module)
    }


def _tiles_its_input(layer: Any) -> bool:
    unpadded = layer.padding == "valid" or not any(layer.padding)
    return unpadded and layer.stride == layer.kernel_size and set(layer.dilation) == {1} and layer.groups == 1


def _embed_patches(layer: Any, x: Tensor) -> Tensor:
    """[batch, channel, *extent] -> [batch, output, *grid]"""
    for axis, size in enumerate(layer.kernel_size, 2):
        x = x.unfold(axis, size, size)
    axes = len(layer.kernel_size)
    patches = x.movedim(1, 1 + axes).flatten(1 + axes)  # [batch, *grid, channel * kernel]
    return nn.functional.linear(patches, layer.weight.flatten(1), layer.bias).movedim(-1, 1)
