"""torch_npu's fused operators, in the shapes of `Kernels`. Importing torch_npu registers them in `torch.ops.npu`."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tunewright.hardware import AscendChip
from tunewright.ops.attention import AttentionRule, plain_attention
from tunewright.ops.forest import Segments
from tunewright.ops.pointwise import Formula, plain_rms_norm

# Limits of npu_fusion_attention. Its page gives the first two as "1K" and "1M".
MAX_SEGMENTS, MAX_KEYS = 1000, 1_000_000
MAX_HEADS, MAX_HEAD_WIDTH = 256, 512  # the forward pass takes 768, the backward pass does not
# Its sparse modes that align bottom-right. Both take a triangle of this one size, whatever the lengths.
CAUSAL, BAND = 3, 4
MASK_SIZE = 2048


def fused_kernels(chip: AscendChip, device: torch.device) -> dict[str, Any]:
    """Those that both torch_npu and CANN list for the chip, forward and backward."""
    if not chip.fused_attention:
        return {"rms_norm": fused_rms_norm} if chip.family == "310P" else {}
    future = torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool).triu_(1).to(device)
    return {
        "attention": partial(fused_attention, future=future),
        "rms_norm": fused_rms_norm,
        "rope": fused_rope,
        "swiglu": fused_swiglu,
    }


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule, future: Tensor
) -> Tensor:
    """`future` is true where a key is hidden. With no mask the operator ignores its mode, and is not causal."""
    _, heads, width = query.shape
    too_large = heads > MAX_HEADS or width > MAX_HEAD_WIDTH or segments.longest_key > MAX_KEYS
    if too_large or rule.softcap or width != value.shape[-1]:
        return plain_attention(query, key, value, segments, rule)
    key, value = segments.spread(key), segments.spread(value)
    mode = {"sparse_mode": CAUSAL}
    if rule.window is not None and rule.window < segments.longest_key:
        mode = {"sparse_mode": BAND, "pre_tockens": rule.window - 1, "next_tockens": 0}  # the vendor's spelling

    def attend(query: Tensor, key: Tensor, value: Tensor, query_ends: list[int], key_ends: list[int]) -> Tensor:
        output: Tensor = torch.ops.npu.npu_fusion_attention(
            query,
            key,
            value,
            head_num=heads,
            input_layout="TND",
            atten_mask=future,
            scale=rule.scale,
            actual_seq_qlen=query_ends,
            actual_seq_kvlen=key_ends,
            **mode,
        )[0]
        return output

    query_ends, key_ends = zip(*_calls(segments), strict=True)
    if len(query_ends) == 1:
        return attend(query, key, value, query_ends[0], key_ends[0])
    rows, keys = [ends[-1] for ends in query_ends], [ends[-1] for ends in key_ends]
    return torch.cat(list(map(attend, query.split(rows), key.split(keys), value.split(keys), query_ends, key_ends)))


def _calls(segments: Segments) -> Iterator[tuple[list[int], list[int]]]:
    """Runs of segments that fit one call: where each one's queries and keys end, counted from the run's start."""
    queries, keys = segments.query_bounds, segments.key_bounds
    first = 0
    while first < len(keys) - 1:
        last = min(first + MAX_SEGMENTS, bisect_right(keys, keys[first] + MAX_KEYS) - 1)
        run = slice(first + 1, last + 1)
        yield [end - queries[first] for end in queries[run]], [end - keys[first] for end in keys[run]]
        first = last


def fused_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if weight.dtype != x.dtype:  # the operator takes one dtype, and rounding the weight would change the model
        return plain_rms_norm(x, weight, eps)
    output: Tensor = torch.ops.npu.npu_rms_norm(x, weight, eps)[0]
    return output


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # As a batch of one: older CANN releases take only four dimensions.
    output: Tensor = torch.ops.npu.npu_rotary_mul(*(part.to(x.dtype).unsqueeze(0) for part in (x, cos, sin)))
    return output.squeeze(0)


# The gradient is the opposite turn. The operator's own backward pass would keep x.
fused_rope = Formula(_rotate, lambda grad, _, cos, sin: _rotate(grad, cos, -sin), needs_input=False)


def fused_swiglu(gate_up: Tensor) -> Tensor:
    output: Tensor = torch.ops.npu.npu_swiglu(gate_up.contiguous(), dim=-1)
    return output
