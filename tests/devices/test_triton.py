"""With no card: the kernels' arithmetic in Triton's interpreter, and their compilation to a card's machine code."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tunewright.ops.head import LogitRule

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def test_each_kernel_equals_its_twin():
    command, root = [sys.executable, "-m", "tests.devices.interpreted"], Path(__file__).parents[2]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    errors = json.loads(subprocess.run(command, env=environment, cwd=root, stdout=subprocess.PIPE, check=True).stdout)
    assert len(errors) == 8
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_for_a_7b_model(capability, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    from tunewright.devices.cuda import triton_kernels

    target, built = GPUTarget("cuda", capability, 32), []
    # Kernels are cached by device, so each capability poses as one.
    card = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=id, get_current_target=lambda: target
    )

    def compile_only(kernel, *arguments, run=triton.JITFunction.run, **options):
        built.append(run(kernel, *arguments, **options | {"warmup": True}).asm["cubin"])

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
    if capability >= 90:
        triton_kernels.quantised_rows(states(2, 18944))
    assert len(built) == (9 if capability >= 90 else 8)
    assert all(code.startswith(b"\x7fELF") for code in built)
