"""What training asks of a device. The defaults are the ones that are safe anywhere."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.hardware import Card
from tunewright.ops.compiled import compiled_kernels
from tunewright.ops.kernels import Kernels
from tunewright.ops.replay import Record

# What each precision computes in.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


class Device(ABC):
    torch_device: torch.device
    card: Card
    fused_optimizer = False  # whether AdamW's fused kernel is right here, under a loss scaler too
    exact_fp32 = True  # false where the inputs of an fp32 product are rounded to fp16
    saturates = False  # true where an overflow is clamped, so that only the loss scaler can see it
    collective_backend = "gloo"
    upload_threads = 1  # that bring the weights to the device

    @abstractmethod
    def free_bytes(self) -> int:
        """Memory that this process could still take."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most memory that this process has held."""

    def plain_kernels(self) -> Kernels:
        """The plain twins, in block sizes that suit the device."""
        return Kernels()

    def fast_kernels(self, dtype: torch.dtype) -> dict[str, Any]:
        """Candidates, by field of `Kernels`. Each is checked against its twin before use."""
        return {}

    def prompt_attention(self, dtype: torch.dtype) -> Any:
        """The candidate for reading prompts, which may have any length, or None."""
        return self.fast_kernels(dtype).get("attention")

    def long_context_kernels(self, dtype: torch.dtype) -> dict[str, Any]:
        """Candidates that differ from the fast ones from `LONG_KEYS` on. Only a run that gets there checks them."""
        return {}

    def recorder(self, kernels: Kernels) -> Record | None:
        """If layers that run on `kernels` can be recorded: what they launch must follow from the rows' count alone."""
        return None

    def probing(self) -> AbstractContextManager[None]:
        """For work that may fail. Inside, an operator raises where it is called and leaves the device usable."""
        return nullcontext()

    def can_compile(self) -> bool:
        """Whether `torch.compile` works here, and has something to improve on."""
        return False

    def compiled_kernels(self) -> dict[str, Any]:
        """Candidates for a run that is long enough to repay compiling them."""
        return compiled_kernels()

    def prepare_for_steps(self) -> None:
        """Once the weights are in place."""
        self.release_memory()

    def loss_scaler(self, enabled: bool) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.torch_device.type, enabled=enabled)

    def upload(self, array: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(array).to(self.torch_device)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    @abstractmethod
    def release_memory(self) -> None:
        """Returns cached blocks to the system."""
