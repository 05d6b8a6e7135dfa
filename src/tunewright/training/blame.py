"""Turns a failure inside torch into the name of the operator that failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tunewright.errors import DeviceError


class _Witness(TorchDispatchMode):
    operator: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operator = str(func.overloadpacket)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.device.type not in ("cpu", "meta"):
            # A card reports a fault late, at some other operator, unless it is waited for.
            torch.get_device_module(result.device).synchronize()
        self.operator = None
        return result


@contextmanager
def blaming_the_operator(chip: str) -> Iterator[None]:
    """Slow, so for a second try at something small that has already failed."""
    witness = _Witness()
    try:
        with witness:
            yield
    except RuntimeError as error:
        if witness.operator is None:
            raise
        detail = " ".join(str(error).split())[:300]
        raise DeviceError(
            f"{chip} cannot run the operator {witness.operator}, which training cannot do without.\n{detail}",
            "Run `tunewright doctor` to check torch and the vendor's kernels, or use a card made for training.",
        ) from error
