"""Torch's fused attention kernels, on a forest's segments."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from tunewright.ops.attention import AttentionRule, plain_attention
from tunewright.ops.forest import Segments
from tunewright.planning.memory import LONG_KEYS

CUDNN_STEP = 512  # cuDNN takes most of a second to prepare each new length, so lengths are rounded up to this
CAUSAL_FROM_BOTTOM_RIGHT = 2  # CustomMaskType in torch's mem_eff_attention/kernel_forward.h


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    """Torch's variable-length FlashAttention, whose causal mask is aligned bottom-right.

    This is the operator under `torch.nn.attention.varlen.varlen_attn`, whose arguments vary by release.
    """
    width = query.shape[-1]
    if rule.softcap or width != value.shape[-1] or width % 8 or width > 256:
        return plain_attention(query, key, value, segments, rule)
    window = {} if rule.window is None else {"window_size_left": rule.window - 1, "window_size_right": 0}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        segments.spread(key),
        segments.spread(value),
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
    key, value = (segments.spread(x).unsqueeze(2).expand(-1, -1, group, -1).flatten(1, 2) for x in (key, value))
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


def hopper_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    """Long segments go to cuDNN, which has kernels made for Hopper. Torch's FlashAttention was made for Ampere."""
    queries, keys = np.diff(segments.query_bounds), np.diff(segments.key_bounds)
    # A shared prefix is filled with idle queries, which past a third of the length cost too much.
    is_long = (keys >= LONG_KEYS) & (3 * queries >= 2 * keys)
    windowed = rule.window is not None and segments.longest_key > rule.window
    if not is_long.any() or windowed or rule.softcap or query.shape[-1] != value.shape[-1]:
        return flash_attention(query, key, value, segments, rule)
    key, value = segments.spread(key), segments.spread(value)
    if len(keys) == 1:  # with no copy, the kernel and the next layer keep one output between them
        return _cudnn_attention(query, key, value, rule.scale)
    # Each long segment alone, and each run of short ones together.
    runs = [list(run) for _, run in groupby(range(len(keys)), lambda index: index if is_long[index] else None)]
    query_sizes, key_sizes = ([int(sizes[run].sum()) for run in runs] for sizes in (queries, keys))
    parts = zip(query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True)
    outputs = []
    for run, states in zip(runs, parts, strict=True):
        if is_long[run[0]]:
            outputs.append(_cudnn_attention(*states, rule.scale))
        else:  # copies, as views would keep the long segments' states alive beside their padded copies
            short_query, short_key, short_value = (part.clone() for part in states)
            outputs.append(
                flash_attention(short_query, short_key, short_value, segments.part(run[0], run[-1] + 1), rule)
            )
    return torch.cat(outputs)


def _cudnn_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """One segment, padded to a square. No real query sees the padding, which lies in its future."""
    count, length, after = len(query), len(key), -len(key) % CUDNN_STEP
    query, key, value = (
        pad(part, (0, 0, 0, 0, length - len(part), after))[None].transpose(1, 2) for part in (query, key, value)
    )
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)[length - count : length]
