"""Set-up of a CPU: threads, the allocator, and block sizes that stay in cache."""

import ctypes
import os
import platform
import resource
import shutil
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tunewright.devices.base import Device
from tunewright.hardware import Card, host_memory, usable_cores
from tunewright.ops.attention import plain_attention
from tunewright.ops.head import plain_softmax
from tunewright.ops.kernels import Kernels
from tunewright.ops.laid_out import Product
from tunewright.planning.memory import HOST_KEPT_KEYS

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
FLOPS_PER_CORE = {True: 4e11, False: 1e11}  # with and without bf16 instructions


def lay_out(weight: Tensor, bias: Tensor | None = None, rows: int = 1024) -> Product:
    """In oneDNN's blocks, by the operators that Inductor freezes models with. They suit about `rows`, and take any."""
    blocks, linear = torch.ops.mkldnn._reorder_linear_weight(weight, rows), torch.ops.mkldnn._linear_pointwise

    def product(x: Tensor, plus: Tensor | None = None) -> Tensor:
        if plus is None:
            return linear.default(x, blocks, bias, "none", [], "")
        return linear.binary(x, plus, blocks, bias, "add")

    return product


class CpuDevice(Device):
    fused_optimizer = True

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")
        cores = min(torch.get_num_threads(), usable_cores())  # torch does not see a container's quota
        torch.set_num_threads(cores)
        bf16 = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
        self.card = Card(
            name=f"CPU, {cores} core{'s' * (cores > 1)}",
            vendor="cpu",
            memory_bytes=host_memory()[0],
            bf16=bf16,
            fused_attention=False,
            trains=True,
            matmul_flops=cores * FLOPS_PER_CORE[bf16],
        )
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._glibc:
            # By default malloc hands activations back to the kernel, and each step faults their pages in again.
            self._glibc.mallopt(M_MMAP_THRESHOLD, 2**25)
            self._glibc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)

    def free_bytes(self) -> int:
        return host_memory()[1]

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def plain_kernels(self) -> Kernels:
        # Small enough for the intermediates to stay in cache.
        return Kernels(
            attention=partial(plain_attention, block=128, keep=HOST_KEPT_KEYS),
            softmax=partial(plain_softmax, tile=2**20),
        )

    def fast_kernels(self, dtype: torch.dtype) -> dict[str, Any]:
        on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return {"lay_out": lay_out} if on_x86 and torch.backends.mkldnn.is_available() else {}

    def can_compile(self) -> bool:
        return shutil.which(os.environ.get("CXX", "g++")) is not None

    def compiled_kernels(self) -> dict[str, Any]:
        """The plain softmax, on tiles that stay in cache, takes a third of the compiled one's time."""
        return {name: kernel for name, kernel in super().compiled_kernels().items() if name != "softmax"}

    def prepare_for_steps(self) -> None:
        super().prepare_for_steps()
        if self._glibc:  # from here on even the largest tensors, such as the logits, come again at each step
            self._glibc.mallopt(M_MMAP_MAX, 0)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or "DefaultCPUAllocator: can't allocate memory" in str(error)

    def release_memory(self) -> None:
        if self._glibc:
            self._glibc.malloc_trim(0)
