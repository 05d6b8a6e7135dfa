"""The plan against the CUDA path's tensors at a 7B model's widths, on the meta device, where nothing is computed."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen2Config

from tests.live_tensors import LiveTensors
from tunewright.data.sample import TokenSequence
from tunewright.devices import CpuDevice
from tunewright.devices.cuda.attention import flash_attention
from tunewright.hardware import find_card
from tunewright.models.measure import measure
from tunewright.models.scoring.scorer import Scorer
from tunewright.models.weights.loading import place, random_model
from tunewright.ops.kernels import Kernels
from tunewright.planning.memory import MemoryModel
from tunewright.planning.shape import Route

triton = pytest.importorskip("triton")
SIZES = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
LAYERS = 4


@pytest.fixture
def scorer(monkeypatch):
    from tunewright.devices.cuda import triton_kernels as fast

    def on_the_host():
        return torch.autograd.graph.saved_tensors_hooks(
            lambda x: (x.shape, x.dtype), lambda kept: torch.empty(kept[0], dtype=kept[1], device="meta")
        )

    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: None)
    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", on_the_host)
    device = CpuDevice()
    with (meta := torch.device("meta")):
        model = random_model(Qwen2Config(vocab_size=152064, num_hidden_layers=LAYERS, **SIZES), torch.bfloat16)
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    device.torch_device = meta
    place(model, meta, torch.bfloat16)
    model.base_model.model.model.rotary_emb.forward = lambda x, at: [x.new_empty(*at.shape, 128)] * 2
    kernels = Kernels(flash_attention, fast.rms_norm, fast.rope, fast.swiglu, fast.softmax)
    return Scorer(model, Route.FUSED, device, torch.bfloat16, kernels)


def test_each_rung_of_recomputation_takes_less_memory_and_no_more_than_planned(scorer):
    memory, tokens = MemoryModel(measure(scorer.model), Route.FUSED, "bf16", find_card("h100"), process_bytes=0), 32768
    sequence, peaks = TokenSequence(np.arange(tokens, dtype=np.int32), np.arange(tokens) > 0), []
    for rung in [*memory.ladder[::LAYERS], memory.ladder[-1]]:
        with LiveTensors("meta") as live:
            scorer([sequence], rung).sum().backward()
        planned = memory.on_device(tokens, rung)
        # The plan also counts the allocator's slack and the kernels' scratch, which a model this shallow magnifies.
        assert 1 < (planned.activations + planned.loss) / live.peak < 1.7
        peaks.append(live.peak)
    assert all(after < 0.7 * before for before, after in pairwise(peaks))
    assert peaks[-1] < tokens * 2 * SIZES["intermediate_size"] * 2  # gate and up are never whole
