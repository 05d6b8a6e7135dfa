import importlib.util
import os
import shutil
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.devices.base import Device
from tunewright.hardware import Card
from tunewright.ops.attention import AttentionRule, plain_attention
from tunewright.ops.forest import Segments

# Dense 16-bit operations a second of one multiprocessor, roughly, by compute capability. It only sizes micro-batches
# and tells long runs from short ones.
FLOPS_PER_MULTIPROCESSOR = {7: 1.5e12, 8: 2e12, 9: 7e12}
CAUSAL_FROM_BOTTOM_RIGHT = 2  # CustomMaskType in torch's mem_eff_attention/kernel_forward.h


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    """Torch's variable-length FlashAttention, whose causal mask is aligned bottom-right.

    This is the operator under `torch.nn.attention.varlen.varlen_attn`, which older releases lack.
    """
    width = query.shape[-1]
    if rule.softcap or width != value.shape[-1] or width % 8 or width > 256:
        return plain_attention(query, key, value, segments, rule)
    window = {} if rule.window is None else {"window_size_left": rule.window - 1, "window_size_right": 0}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        segments.device_query_bounds,
        segments.device_key_bounds,
        segments.longest_query,
        segments.longest_key,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=rule.scale,
        **window,
    )[0]
    return output


def efficient_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    """Torch's memory-efficient kernel, for cards before Ampere and for fp32. Autograd drops its window argument."""
    windowed = rule.window is not None and segments.longest_key > rule.window
    if rule.softcap or windowed or query.shape[-1] % 8 or value.shape[-1] % 8:
        return plain_attention(query, key, value, segments, rule)
    group = query.shape[1] // key.shape[1]
    key, value = (states.unsqueeze(2).expand(-1, -1, group, -1).flatten(1, 2) for states in (key, value))
    output: Tensor = torch.ops.aten._efficient_attention_forward(
        *(states.contiguous().unsqueeze(0) for states in (query, key, value)),
        bias=None,
        cu_seqlens_q=segments.device_query_bounds,
        cu_seqlens_k=segments.device_key_bounds,
        max_seqlen_q=segments.longest_query,
        max_seqlen_k=segments.longest_key,
        dropout_p=0.0,
        custom_mask_type=CAUSAL_FROM_BOTTOM_RIGHT,
        compute_log_sumexp=True,
        scale=rule.scale,
    )[0]
    return output.squeeze(0)


class CudaDevice(Device):
    fused_optimizer, collective_backend = True, "nccl"

    def __init__(self, index: int = 0) -> None:
        self.torch_device = torch.device("cuda", index)
        torch.cuda.set_device(self.torch_device)
        properties = torch.cuda.get_device_properties(self.torch_device)
        self.card = Card(
            name=properties.name,
            vendor="nvidia",
            memory_bytes=properties.total_memory,
            bf16=properties.major >= 8,
            fused_attention=properties.major >= 8,
            trains=True,
            matmul_flops=properties.multi_processor_count * FLOPS_PER_MULTIPROCESSOR[min(max(properties.major, 7), 9)],
        )

    def free_bytes(self) -> int:
        self.release_memory()
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch_device)

    def fast_kernels(self, dtype: torch.dtype) -> dict[str, Any]:
        has_flash = self.card.bf16 and dtype != torch.float32  # both came with Ampere
        return {"attention": flash_attention if has_flash else efficient_attention}

    def can_compile(self) -> bool:
        # Triton builds its launcher with the host's C compiler.
        return bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))

    def upload(self, array: NDArray[np.int64]) -> Tensor:
        # A copy from pageable memory would make the host wait for the card.
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()
