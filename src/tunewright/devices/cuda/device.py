"""Set-up of an NVIDIA card, and which kernels suit its generation."""

import importlib.util
import os
import shutil
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.devices.base import Device
from tunewright.devices.cuda.attention import efficient_attention, flash_attention, hopper_attention
from tunewright.devices.cuda.graphs import GraphRecorder
from tunewright.hardware import Card
from tunewright.ops.float8 import Float8Rows
from tunewright.ops.kernels import Kernels
from tunewright.ops.replay import Record

AMPERE, HOPPER = 8, 9  # compute capabilities
# Dense 16-bit operations a second of one multiprocessor, roughly, by compute capability. It only sizes micro-batches
# and tells long runs from short ones.
FLOPS_PER_MULTIPROCESSOR = {7: 1.5e12, 8: 2e12, 9: 7e12}


def float8_product(x: Tensor, weight: Float8Rows, output: Tensor, rough_sums: bool) -> Tensor:
    from tunewright.devices.cuda.triton_kernels import quantised_rows

    rows = quantised_rows(x)
    operands = rows.values, weight.values.T, rows.scales, weight.scales.T
    return torch._scaled_mm(*operands, out_dtype=output.dtype, use_fast_accum=rough_sums, out=output)


def _has_triton() -> bool:
    """It builds its launcher with the host's C compiler."""
    return bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))


class CudaDevice(Device):
    fused_optimizer, collective_backend = True, "nccl"
    upload_threads = 4  # one thread faults a mapped checkpoint in more slowly than the card takes it

    def __init__(self, index: int = 0) -> None:
        self.torch_device = torch.device("cuda", index)
        torch.cuda.set_device(self.torch_device)
        properties = torch.cuda.get_device_properties(self.torch_device)
        self._has_graphs = False
        self._generation = generation = properties.major
        self.card = Card(
            name=properties.name,
            vendor="nvidia",
            memory_bytes=properties.total_memory,
            bf16=generation >= AMPERE,
            fused_attention=generation >= AMPERE,
            trains=True,
            matmul_flops=properties.multi_processor_count * FLOPS_PER_MULTIPROCESSOR[min(max(generation, 7), 9)],
            fp8=generation >= HOPPER,
        )

    def free_bytes(self) -> int:
        self.release_memory()
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def peak_bytes(self) -> int:
        # The allocator counts what graphs keep between their launches as free.
        peak = torch.cuda.max_memory_reserved if self._has_graphs else torch.cuda.max_memory_allocated
        return peak(self.torch_device)

    def fast_kernels(self, dtype: torch.dtype) -> dict[str, Any]:
        kernels: dict[str, Any] = {"attention": self.prompt_attention(dtype)}
        if self._generation >= AMPERE and _has_triton():  # the oldest that Triton supports
            from tunewright.devices.cuda import tree_attention, triton_kernels

            kernels |= {"attention": tree_attention.tree_attention} if dtype != torch.float32 else {}
            kernels |= {name: getattr(triton_kernels, name) for name in ("rms_norm", "rope", "swiglu", "softmax")}
        if self.card.fp8 and dtype == torch.bfloat16:
            kernels["float8_product"] = float8_product
        return kernels

    def prompt_attention(self, dtype: torch.dtype) -> Any:
        return flash_attention if self._generation >= AMPERE and dtype != torch.float32 else efficient_attention

    def long_context_kernels(self, dtype: torch.dtype) -> dict[str, Any]:
        if self._generation < AMPERE or dtype == torch.float32:
            return {}
        return {"attention": hopper_attention if self._generation == HOPPER else flash_attention}

    def recorder(self, kernels: Kernels) -> Record | None:
        if not _has_triton():
            return None
        from tunewright.devices.cuda.tree_attention import tree_attention

        self._has_graphs = kernels.attention is tree_attention
        return GraphRecorder() if self._has_graphs else None

    def can_compile(self) -> bool:
        return self._generation < AMPERE and _has_triton()  # later cards have the kernels ready

    def upload(self, array: NDArray[np.integer]) -> Tensor:
        # A copy from pageable memory would make the host wait for the card.
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()
