"""With no card: the kernels' arithmetic in Triton's interpreter, and their compilation to a card's machine code."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tunewright.data.sample import TokenSequence
from tunewright.ops.attention import AttentionRule
from tunewright.ops.forest import build_forest
from tunewright.ops.head import LogitRule

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def test_each_kernel_equals_its_twin():
    command, root = [sys.executable, "-m", "tests.devices.interpreted"], Path(__file__).parents[2]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    errors = json.loads(subprocess.run(command, env=environment, cwd=root, stdout=subprocess.PIPE, check=True).stdout)
    assert len(errors) >= 8
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_for_a_7b_model(capability, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    from tunewright.devices.cuda import triton_kernels
    from tunewright.devices.cuda.tree_attention import tree_attention

    target, built = GPUTarget("cuda", capability, 32), []
    # Kernels are cached by device, so each capability poses as one.
    card = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=id, get_current_target=lambda: target
    )

    def compile_only(kernel, *arguments, run=triton.JITFunction.run, **options):
        built.append(run(kernel, *arguments, **options | {"warmup": True}))

    def states(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=card))
    table = states(2, 1, 128).detach()
    triton_kernels.rms_norm(states(2, 3584), states(3584).detach(), 1e-6).sum().backward()
    triton_kernels.rope(states(2, 28, 128), table, table).sum().backward()
    triton_kernels.swiglu(states(2, 2 * 18944)).sum().backward()
    for rule in LogitRule(), LogitRule(0.5, 30.0):
        triton_kernels.softmax(states(2, 152064), torch.arange(2), rule)
    segments = build_forest([TokenSequence(np.arange(3), np.arange(3) > 0)], torch.from_numpy).segments
    tree_attention(
        states(2, 28, 128), states(2, 4, 128), states(2, 4, 128), segments, AttentionRule(0.1)
    ).sum().backward()
    if capability >= 90:
        triton_kernels.quantised_rows(states(2, 18944))
    assert len(built) == (12 if capability >= 90 else 11)
    assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in built)
    assert max(kernel.metadata.shared for kernel in built) <= 99 * 1024  # the most that an RTX card gives a program
