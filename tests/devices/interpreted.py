"""Prints how far each Triton kernel is from its twin. Triton's interpreter must be on from the process's start."""

import json
from dataclasses import replace

import numpy as np
import torch
import triton

from tests import oracle
from tunewright.data.sample import TokenSequence
from tunewright.devices.cuda import triton_kernels
from tunewright.devices.cuda.device import float8_product
from tunewright.devices.cuda.tree_attention import tree_attention
from tunewright.hardware import release
from tunewright.ops.attention import AttentionRule
from tunewright.ops.float8 import quantised_rows
from tunewright.ops.forest import Tree, build_forest
from tunewright.ops.head import SLOPE_SCALE, LogitRule
from tunewright.ops.kernels import Kernels


def both_ways(name, x, *arguments):
    grad, results = None, []
    for kernels in triton_kernels, Kernels():
        output = getattr(kernels, name)(x.requires_grad_(), *arguments)
        grad = torch.randn_like(output) if grad is None else grad
        results.append([output, *torch.autograd.grad(output, x, grad)])
    return max(map(oracle.error, *results))


def softmax(rule, dtype=torch.float32):
    """Wider than a block. One row is sure of its target, and one has it last."""
    logits, targets = 3 * torch.randn(4, 9001, dtype=dtype), torch.tensor([0, 5000, 77, 9000])
    logits[2, 77] = 17
    exact = logits.double().requires_grad_()
    scores = rule.softcap * (exact * rule.scale / rule.softcap).tanh() if rule.softcap else exact * rule.scale
    expected = -torch.nn.functional.cross_entropy(scores, targets, reduction="none")
    (slopes,) = torch.autograd.grad(SLOPE_SCALE * expected.sum(), exact)
    return max(
        oracle.error(triton_kernels.softmax(logits, targets, rule), expected), *map(oracle.error, logits, slopes)
    )


def float8():
    """Each value is its row's scale times one that FP8 holds, as the interpreter rounds wrongly."""
    rows = quantised_rows(torch.randn(5, 4112) * torch.tensor([1e-6, 0, 1, 30, 1e4])[:, None])
    x, weight = rows.values.float() * rows.scales.log2().round().exp2(), torch.randn(32, 4112) * torch.randn(32, 1)
    weight = quantised_rows(weight)
    expected = x @ (weight.values.float() * weight.scales).T
    if torch.__version__ >= "2.16":
        actual = float8_product(x, weight, torch.empty(5, 32), False)
    else:  # some CPUs have no FP8 product with a scale for each row
        mine = triton_kernels.quantised_rows(x)
        actual = (mine.values.float() * mine.scales) @ (weight.values.float() * weight.scales).T
    assert not actual[1].any()
    return max(oracle.error(actual[row], expected[row]) for row in (0, 2, 3, 4))


def attention(seed, window):
    """Branches of branches, which begin and end anywhere in the kernel's blocks, and then rows of zeros."""
    chance, rows = np.random.default_rng(seed), [[]]
    for _ in range(5):
        trunk = rows[chance.integers(len(rows))]
        rows.append([*trunk[: chance.integers(len(trunk) + 1)], *chance.integers(300, size=chance.integers(2, 140))])
    sequences = [TokenSequence(np.int32(row), np.arange(len(row)) > 0) for row in rows[1:]]
    segments, rule = build_forest(sequences, torch.from_numpy).segments, AttentionRule(0.4, window)
    count = segments.query_bounds[-1]
    inputs = [torch.randn(count + 9, heads, 24, requires_grad=True) for heads in (4, 2, 2)]
    tree = Tree(*(torch.nn.functional.pad(part, (0, 9)) for part in (segments.tree.heirs, segments.tree.depths)))
    actual = tree_attention(*inputs, replace(segments, tree=tree), rule)[:count]
    expected = Kernels().attention(*(part[:count] for part in inputs), segments, rule)
    grad = torch.randn_like(expected)
    return max(map(oracle.error, *([out, *torch.autograd.grad(out, inputs, grad)] for out in (actual, expected))))


if __name__ == "__main__":
    torch.manual_seed(0)
    angles, joined = torch.randn(5, 1, 12).repeat(1, 1, 2), torch.randn(5, 7, 24)
    errors = {
        "rms_norm": both_ways("rms_norm", 3 * torch.randn(5, 200), torch.randn(200).half(), 0.5),
        "rms_norm of heads": both_ways("rms_norm", joined[:, 2:5], torch.randn(24), 1e-6),
        "rope": both_ways("rope", joined[:, 2:5], angles.cos(), angles.sin()),
        "swiglu": both_ways("swiglu", 3 * torch.randn(3, 2 * 2100)),
        "softmax": softmax(LogitRule()),
        "softmax with a soft-cap": softmax(LogitRule(0.5, 2.0)),
        "softmax in fp16": softmax(LogitRule(), torch.float16) / 10,
        "float8_product": float8(),
    }
    if release(triton.__version__) >= (3, 9):  # 3.6's interpreter cannot loop to a bound that it has loaded
        errors["attention"] = max(attention(seed, None) for seed in range(3))
        errors["attention in a window"] = attention(3, 70)
    print(json.dumps(errors))
