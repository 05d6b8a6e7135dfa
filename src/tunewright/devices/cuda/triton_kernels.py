"""Norm, RoPE, SwiGLU, the head's softmax and FP8 rounding, each in one pass over memory.

`torch.compile` makes the same kernels from the plain twins, but takes twenty seconds to, which a short run never earns
back. Each program here takes a row, or a block of one, and computes in fp32. Only widths are compiled in, so no batch
compiles a kernel again. Rows are counted in 64 bits: a long context passes 2**31 elements.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tunewright.ops.float8 import LARGEST, SMALLEST_SCALE, Float8Rows
from tunewright.ops.head import SLOPE_SCALE, LogitRule
from tunewright.ops.pointwise import Formula

MAX_BLOCK = 4096  # elements of a row that a program holds at once, where it need not hold them all


def _warps(elements: int) -> int:
    return min(16, max(1, elements // 512))


def _blocks(width: int, most: int = MAX_BLOCK) -> dict[str, int]:
    block = min(most, triton.next_power_of_2(width))
    return {"WIDTH": width, "BLOCK": block, "num_warps": _warps(block)}


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask)


@triton.jit
def _rms_norm_kernel(
    result: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The norm, or with `grad` its gradient."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row, scale = _load(x + at, inside), _load(weight + column, inside)
    inverse = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    if grad is None:
        _store(result + at, row * inverse * scale, inside)
    else:
        scaled = _load(grad + at, inside) * scale
        along_row = tl.sum(scaled * row) / WIDTH * inverse * inverse
        _store(result + at, (scaled - row * along_row) * inverse, inside)


def _rms_norm(x: Tensor, weight: Tensor, eps: float, grad: Tensor | None = None) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    result = torch.empty_like(x)
    _rms_norm_kernel[(x.numel() // width,)](result, x, weight, grad, eps, **_blocks(width, most=2**20))
    return result


@triton.jit
def _rope_kernel(
    result: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    DIRECTION: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    row, head, pair = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None]
    inside = (head < HEADS) & (pair < HALF)
    source, target = x + row * row_stride + head * head_stride + pair, result + (row * HEADS + head) * 2 * HALF + pair
    first, second = _load(source, inside), _load(source + HALF, inside)
    angle = row * 2 * HALF + pair  # the tables hold each angle twice
    along, across = _load(cos + angle, pair < HALF), _load(sin + angle, pair < HALF) * DIRECTION
    _store(target, first * along - second * across, inside)
    _store(target + HALF, second * along + first * across, inside)


def _rope(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    x = x if x.stride(2) == 1 else x.contiguous()
    rows, heads, width = x.shape
    result, tile = x.new_empty(x.shape), (triton.next_power_of_2(heads), triton.next_power_of_2(width // 2))
    tensors = result, x, cos.contiguous(), sin.contiguous()
    sizes = *x.stride()[:2], direction, heads, width // 2, *tile
    _rope_kernel[(rows,)](*tensors, *sizes, num_warps=_warps(tile[0] * tile[1]))
    return result


@triton.jit
def _swiglu_kernel(
    result: tl.tensor, gate_up: tl.tensor, grad: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The product, or with `grad` the gradients of the gate and of up, side by side."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    narrow, wide, inside = row * WIDTH + column, row * 2 * WIDTH + column, column < WIDTH
    gate, up = _load(gate_up + wide, inside), _load(gate_up + wide + WIDTH, inside)
    opening = tl.sigmoid(gate)
    if grad is None:
        _store(result + narrow, gate * opening * up, inside)
    else:
        opened = _load(grad + narrow, inside) * opening
        _store(result + wide, opened * up * (1 + gate * (1 - opening)), inside)
        _store(result + wide + WIDTH, opened * gate, inside)


def _swiglu(gate_up: Tensor, grad: Tensor | None = None) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    result, blocks = gate_up.new_empty(rows, width if grad is None else 2 * width), _blocks(width, most=2048)
    _swiglu_kernel[(rows, triton.cdiv(width, blocks["BLOCK"]))](result, gate_up.contiguous(), grad, **blocks)
    return result


@triton.jit
def _scores(logits: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = logits * SCALE
    if SOFTCAP is not None:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
    return scores


@triton.jit
def _softmax_kernel(
    log_probs: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SLOPE_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, target = logits + index.to(tl.int64) * WIDTH, tl.load(targets + index)
    chosen = _scores(tl.load(row + target).to(tl.float32), SCALE, SOFTCAP)
    highest, others = chosen, 0.0  # summed apart from the target, so that a sure label's slope is no difference
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        scores = _scores(_load(row + column, column < WIDTH), SCALE, SOFTCAP)
        scores = tl.where((column < WIDTH) & (column != target), scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores))
        others = others * tl.exp(highest - higher) + tl.sum(tl.exp(scores - higher))
        highest = higher
    total = others + tl.exp(chosen - highest)
    tl.store(log_probs + index, chosen - highest - tl.log(total))
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        scores = _scores(_load(row + column, column < WIDTH), SCALE, SOFTCAP)
        slope = tl.where(column == target, others, -tl.exp(scores - highest)) * (1 / total)
        if SOFTCAP is not None:
            slope *= 1 - (scores / SOFTCAP) * (scores / SOFTCAP)
        _store(row + column, slope * (SLOPE_SCALE * SCALE), column < WIDTH)


def softmax(logits: Tensor, targets: Tensor, rule: LogitRule) -> Tensor:
    log_probs = logits.new_empty(len(logits), dtype=torch.float32)
    constants = rule.scale, rule.softcap, SLOPE_SCALE
    _softmax_kernel[(len(logits),)](log_probs, logits, targets.contiguous(), *constants, **_blocks(logits.shape[1]))
    return log_probs


@triton.jit
def _quantise_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    LARGEST: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    highest = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        highest = tl.maximum(highest, tl.abs(_load(x + row * WIDTH + column, column < WIDTH)))
    scale = tl.maximum(tl.max(highest) / LARGEST, SMALLEST_SCALE)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        _store(values + row * WIDTH + column, _load(x + row * WIDTH + column, column < WIDTH) / scale, column < WIDTH)


def quantised_rows(x: Tensor) -> Float8Rows:
    values, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32)
    _quantise_kernel[(len(x),)](values, scales, x.contiguous(), LARGEST, SMALLEST_SCALE, **_blocks(x.shape[1]))
    return Float8Rows(values, scales)


rms_norm = Formula(_rms_norm, lambda grad, x, weight, eps: _rms_norm(x, weight, eps, grad))
rope = Formula(_rope, lambda grad, _, cos, sin: _rope(grad, cos, sin, direction=-1), needs_input=False)
swiglu = Formula(_swiglu, lambda grad, gate_up: _swiglu(gate_up, grad))
