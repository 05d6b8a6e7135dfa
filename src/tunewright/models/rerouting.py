"""Runs our code in place of a module's forward, through the module's own call.

Sharding engines hook that call to gather a module's weights, so it must not be bypassed.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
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


def recomputed(forward: Forward) -> Forward:
    """Keeps only the inputs, and runs again in the backward pass."""
    return partial(checkpoint, forward, use_reentrant=False)
