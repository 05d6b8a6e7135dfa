"""FlashAttention's method on a forest as it lies in the row, in Triton.

No key is copied for the branches that share it, and what is launched depends on the number of rows alone, so a
recording of it serves any batch. A program takes one block of rows and one head, and visits only the blocks that its
rows meet. Scores are fp32, in units of log 2.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tunewright.devices.cuda.attention import flash_attention
from tunewright.ops.attention import AttentionRule
from tunewright.ops.forest import BLOCK_ROWS, Segments, Tree
from tunewright.planning.memory import WIDEST_REPLAYED_HEAD

BLOCK, LOG2_E = tl.constexpr(BLOCK_ROWS), tl.constexpr(math.log2(math.e))
NO_WINDOW = 2**31 - 1
STAGES = 2
kernel = triton.jit(do_not_specialize=["rows", "heads", "group", "window"])


@triton.jit
def _place(
    at: tl.tensor, rows: tl.tensor, head: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of one head's rows `at` in [row, head, WIDTH], and which elements exist."""
    column = tl.arange(0, PADDED)[None]
    return (at.to(tl.int64)[:, None] * heads + head) * WIDTH + column, (at[:, None] < rows) & (column < WIDTH)


@triton.jit
def _sees(
    queries: tl.tensor, keys: tl.tensor, heirs: tl.tensor, depths: tl.tensor, rows: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """One of `queries` and `keys` is a column, and the other a row."""
    last = keys + tl.load(heirs + keys, keys < rows, other=0)
    too_old = tl.load(depths + queries, queries < rows, other=0) - window
    return (keys <= queries) & (queries <= last) & (tl.load(depths + keys, keys < rows, other=0) > too_old)


@kernel
def _query_kernel(
    result: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    heirs: tl.tensor,
    depths: tl.tensor,
    counts: tl.tensor,
    seen: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """The output and `log_sums`, or with `grad` the queries' gradient and `means`."""
    head, block = tl.program_id(0), tl.program_id(1)
    queries = block * BLOCK + tl.arange(0, BLOCK)
    own, exists = _place(queries, rows, head, heads, WIDTH, PADDED)
    figures = head.to(tl.int64) * rows + queries
    q, total = tl.load(query + own, exists, other=0.0), tl.zeros([BLOCK, PADDED], tl.float32)
    if grad is None:
        highest, sums = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    else:
        output_grad = tl.load(grad + own, exists, other=0.0)
        mean = tl.sum(output_grad.to(tl.float32) * tl.load(output + own, exists, other=0.0).to(tl.float32), 1)
        tl.store(means + figures, mean, queries < rows)
        log_sum = tl.load(log_sums + figures, queries < rows, other=0.0)
    for turn in range(tl.load(counts + block)):
        keys = tl.load(seen + block * tl.num_programs(1) + turn) * BLOCK + tl.arange(0, BLOCK)
        at, inside = _place(keys, rows, head // group, heads // group, WIDTH, PADDED)
        k, v = tl.load(key + at, inside, other=0.0), tl.load(value + at, inside, other=0.0)
        sees = _sees(queries[:, None], keys[None], heirs, depths, rows, window)
        scores = tl.where(sees, tl.dot(q, tl.trans(k)) * (scale * LOG2_E), -float("inf"))
        if grad is None:
            higher = tl.maximum(highest, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
            total = tl.dot(weights.to(v.dtype), v, total * fading[:, None])
            highest, sums = higher, sums * fading + tl.sum(weights, 1)
        else:
            score_grads = tl.exp2(scores - log_sum[:, None]) * (tl.dot(output_grad, tl.trans(v)) - mean[:, None])
            total = tl.dot(score_grads.to(k.dtype), k, total)
    if grad is None:
        tl.store(log_sums + figures, highest + tl.log2(sums), queries < rows)
        tl.store(result + own, (total / sums[:, None]).to(q.dtype), exists)
    else:
        tl.store(result + own, (total * scale).to(q.dtype), exists)


@kernel
def _key_kernel(
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    grad: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    heirs: tl.tensor,
    depths: tl.tensor,
    last_seers: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Each query head's part of the gradients, so that the long walk of a shared prefix is split among programs."""
    head, block = tl.program_id(0), tl.program_id(1)
    keys = block * BLOCK + tl.arange(0, BLOCK)
    own, exists = _place(keys, rows, head // group, heads // group, WIDTH, PADDED)
    k, v = tl.load(key + own, exists, other=0.0), tl.load(value + own, exists, other=0.0)
    key_grad, value_grad = tl.zeros([BLOCK, PADDED], tl.float32), tl.zeros([BLOCK, PADDED], tl.float32)
    for seer in range(block, tl.load(last_seers + block) + 1):
        queries = seer * BLOCK + tl.arange(0, BLOCK)
        at, inside = _place(queries, rows, head, heads, WIDTH, PADDED)
        q, output_grad = tl.load(query + at, inside, other=0.0), tl.load(grad + at, inside, other=0.0)
        figures = head.to(tl.int64) * rows + queries
        log_sum = tl.load(log_sums + figures, queries < rows, other=0.0)
        mean = tl.load(means + figures, queries < rows, other=0.0)
        sees = _sees(queries[None], keys[:, None], heirs, depths, rows, window)
        weights = tl.where(sees, tl.exp2(tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - log_sum[None]), 0.0)
        value_grad = tl.dot(weights.to(q.dtype), output_grad, value_grad)
        score_grads = weights * (tl.dot(v, tl.trans(output_grad)) - mean[None])
        key_grad = tl.dot(score_grads.to(q.dtype), q, key_grad)
    at, inside = _place(keys, rows, head, heads, WIDTH, PADDED)
    tl.store(key_grads + at, (key_grad * scale).to(k.dtype), inside)
    tl.store(value_grads + at, value_grad.to(k.dtype), inside)


def tree_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    width = query.shape[-1]
    if rule.softcap or width != value.shape[-1] or width > WIDEST_REPLAYED_HEAD:
        return flash_attention(query, key, value, segments, rule)
    output: Tensor = _TreeAttention.apply(*(x.contiguous() for x in (query, key, value)), segments.tree, rule)
    return output


def _launch(program: Any, query: Tensor, key: Tensor, rule: AttentionRule, *tensors: Tensor | None) -> None:
    rows, heads, width = query.shape
    sizes = rows, heads, heads // key.shape[1], rule.window or NO_WINDOW, rule.scale
    padded = max(16, triton.next_power_of_2(width))
    program[heads, triton.cdiv(rows, BLOCK_ROWS)](*tensors, *sizes, width, padded, num_stages=STAGES)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: Tree, rule: AttentionRule) -> Tensor:
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        tensors = query, key, value, log_sums, None, tree.heirs, tree.depths, *tree.seen_blocks
        _launch(_query_kernel, query, key, rule, output, None, None, *tensors)
        ctx.save_for_backward(output, query, key, value, log_sums)
        ctx.tree, ctx.rule = tree, rule
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (output, query, key, value, log_sums), tree, grad = ctx.saved_tensors, ctx.tree, grad.contiguous()
        tensors = query, key, value, log_sums, torch.empty_like(log_sums), tree.heirs, tree.depths
        query_grad, parts = torch.empty_like(query), query.new_empty(2, *query.shape)
        _launch(_query_kernel, query, key, ctx.rule, query_grad, grad, output, *tensors, *tree.seen_blocks)
        _launch(_key_kernel, query, key, ctx.rule, *parts, grad, *tensors, tree.last_seers)
        return query_grad, *parts.unflatten(2, (key.shape[1], -1)).sum(3), None, None
