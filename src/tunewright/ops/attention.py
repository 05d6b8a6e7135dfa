"""Causal attention over a forest's segments, from matmuls and softmax alone.

Queries go a block at a time against only the keys that they can see, and the backward pass forms the probabilities
again, so memory is linear in length. Scores are always fp32: some models' scores run into the thousands, where
bf16 keeps no fraction and fp16 is close to overflow.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tunewright.ops.forest import Segments

MAX_SCORES = 2**25  # elements held at once


@dataclass(frozen=True)
class AttentionRule:
    scale: float
    window: int | None = None  # a query sees this many keys, itself included
    softcap: float | None = None


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule, block: int = 512, keep: int = 0
) -> Tensor:
    """query [row, heads, d]; key and value [row, kv_heads, d] -> [row, heads, d].

    A block that sees at most `keep` keys keeps its probabilities for the backward pass.
    """
    block = max(16, min(block, MAX_SCORES // (query.shape[1] * segments.longest_key)))
    key, value = segments.spread(key), segments.spread(value)
    with torch.autocast(query.device.type, enabled=False):
        output: Tensor = _BlockAttention.apply(query, key, value, segments, rule, block, 0 if rule.softcap else keep)
    return output


def _blocks(segments: Segments, window: int | None, size: int) -> Iterator[tuple[slice, slice]]:
    """Pairs of queries and the keys that they see. The last query lines up with the last key."""
    for (first, end), (first_key, end_key) in zip(
        pairwise(segments.query_bounds), pairwise(segments.key_bounds), strict=True
    ):
        for start in range(first, end, size):
            stop = min(start + size, end)
            oldest = first_key if window is None else max(first_key, end_key - (end - start) - window + 1)
            yield slice(start, stop), slice(oldest, end_key - (end - stop))


def _by_kv_head(states: Tensor, kv_heads: int) -> Tensor:
    """[row, heads, d] -> [kv_heads, row, group, d], so that one matmul serves all the heads of a group."""
    return states.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous()


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """In fp32. Operands that came from bf16 lose nothing by going back to it, which lets a CPU use its fast product."""
    if query.dtype != torch.bfloat16 or not query.is_cpu:
        return torch.bmm(query.float() * scale, key.float().mT)
    onednn = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    usual, onednn.fp32_precision = onednn.fp32_precision, "bf16"
    try:
        return torch.baddbmm(
            query.new_zeros((), dtype=torch.float32), query.float(), key.float().mT, beta=0, alpha=scale
        )
    finally:
        onednn.fp32_precision = usual


def _probabilities(query: Tensor, key: Tensor, future: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor | None]:
    """query [kv_heads, n, group, d] -> [kv_heads, n * group, keys], and the tanh of a soft-cap."""
    count, keys = query.shape[1], key.shape[1]
    scores, tanh = _scores(query.flatten(1, 2), key, rule.scale), None
    if rule.softcap:
        tanh = scores.div_(rule.softcap).tanh_()
        scores = tanh * rule.softcap
    grid = scores.unflatten(1, (count, -1))
    grid[..., keys - count :].add_(future[:count, :, :count])
    if rule.window is not None and (expired := keys - rule.window) > 0:
        # Query i of n has lost the first `expired - (n - 1 - i)` keys: the mirror image of the future.
        grid[..., :expired].add_(future[count - 1 - expired : count - 1, :, :count].permute(2, 1, 0))
    return scores.softmax(-1).to(query.dtype), tanh


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Segments,
        rule: AttentionRule,
        block: int,
        keep: int,
    ) -> Tensor:
        query = _by_kv_head(query, key.shape[1])
        key, value = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        ctx.blocks, ctx.block, ctx.rule = list(_blocks(segments, rule.window, block)), block, rule
        future, outputs, kept = _future(block, query), [], []
        for queries, keys in ctx.blocks:
            probabilities, _ = _probabilities(query[:, queries], key[:, keys], future, rule)
            outputs.append(torch.bmm(probabilities, value[:, keys]))
            kept.append(probabilities if keys.stop - keys.start <= keep else None)
        ctx.save_for_backward(query, key, value, *kept)
        return _by_row(outputs, query.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        rule: AttentionRule = ctx.rule
        grad, future, query_grads = _by_kv_head(grad, len(key)), _future(ctx.block, query), []
        key_grad, value_grad = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
        for (queries, keys), probabilities in zip(ctx.blocks, kept, strict=True):
            tanh = None
            if probabilities is None:
                probabilities, tanh = _probabilities(query[:, queries], key[:, keys], future, rule)
            output_grad = grad[:, queries].flatten(1, 2)
            value_grad[:, keys].add_(torch.bmm(probabilities.mT, output_grad))
            score_grad = torch._softmax_backward_data(
                torch.bmm(output_grad, value[:, keys].mT), probabilities, -1, probabilities.dtype
            )
            if tanh is not None:
                score_grad.mul_(1 - tanh.square_())
            query_grads.append(torch.bmm(score_grad, key[:, keys]))
            key_grad[:, keys].add_(torch.bmm(score_grad.mT, query[:, queries].flatten(1, 2)))
        return (
            _by_row(query_grads, query.shape[1]).mul_(rule.scale),
            key_grad.mul_(rule.scale).transpose(0, 1).to(key.dtype),
            value_grad.transpose(0, 1).to(value.dtype),
            *[None] * 4,
        )


def _future(block: int, like: Tensor) -> Tensor:
    """[query, 1, key]: what to add to the scores of a block's own keys."""
    return like.new_full((block, block), -1e30, dtype=torch.float32).triu_(1).unsqueeze(1)


def _by_row(blocks: list[Tensor], rows: int) -> Tensor:
    """Blocks of [kv_heads, n * group, d] -> [row, heads, d]."""
    return torch.cat(blocks, 1).unflatten(1, (rows, -1)).transpose(0, 1).flatten(1, 2).contiguous()
