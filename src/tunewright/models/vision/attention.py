"""A tower's attention on a CPU with bf16 instructions, where torch's fused kernel is no faster than in fp32.

Plain products on a block of queries that stays in cache take about half of its time. They round the scores to bf16, as
transformers' eager attention does. Taking out the keys' mean first, which no softmax can see, keeps the scores small.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

HOST_ATTENTION = "tunewright_tower"
BLOCK = 512  # queries
FEWEST_PATCHES = 256  # below this, the loop costs more than it saves


def use_host_attention(model: PreTrainedModel) -> None:
    if model.config.vision_config._attn_implementation == "sdpa":
        AttentionInterface.register(HOST_ATTENTION, _attention)
        AttentionMaskInterface.register(HOST_ATTENTION, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation({"vision_config": HOST_ATTENTION})


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """[batch, heads, patches, d] -> [batch, patches, heads, d]"""
    causal = options.get("is_causal") or getattr(module, "is_causal", True)
    plain = attention_mask is None and not causal and not options.get("dropout") and query.shape == key.shape
    if not plain or value.dtype != torch.bfloat16 or query.shape[2] < FEWEST_PATCHES:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    states = query * scale, key - key.detach().mean(2, keepdim=True), value
    with torch.autocast("cpu", enabled=False):
        mixed = _BlockAttention.apply(*(each.to(value.dtype).flatten(0, 1).contiguous() for each in states))
    return mixed.view(query.shape).transpose(1, 2).contiguous(), None


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """A head, some of its queries, and their probabilities."""
    for head in range(len(query)):
        for start in range(0, query.shape[1], BLOCK):
            rows = slice(start, start + BLOCK)
            yield head, rows, (query[head, rows] @ key[head].T).softmax(-1)


class _BlockAttention(torch.autograd.Function):
    """On [head, patches, d]. The backward pass forms the probabilities again, so memory is linear."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        output = torch.empty_like(query)
        for head, rows, probabilities in _blocks(query, key):
            torch.mm(probabilities, value[head], out=output[head, rows])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = ctx.saved_tensors
        grad, query_grad = grad.contiguous(), torch.empty_like(query)
        key_grad, value_grad = torch.zeros(2, *key.shape)
        for head, rows, probabilities in _blocks(query, key):
            value_grad[head] += probabilities.T @ grad[head, rows]
            score_grad = torch._softmax_backward_data(grad[head, rows] @ value[head].T, probabilities, -1, grad.dtype)
            torch.mm(score_grad, key[head], out=query_grad[head, rows])
            key_grad[head] += score_grad.T @ query[head, rows]
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype)
