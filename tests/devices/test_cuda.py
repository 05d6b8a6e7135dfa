"""The CUDA path: on a card where there is one, and elsewhere against stand-ins that follow torch's contracts."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tunewright
from tests import oracle
from tunewright.data.sample import TokenSequence
from tunewright.devices import open_device
from tunewright.devices.cuda import attention
from tunewright.ops.attention import AttentionRule
from tunewright.ops.forest import build_forest
from tunewright.ops.kernels import Kernels
from tunewright.ops.twin_check import TwinCheck
from tunewright.planning.memory import LONG_KEYS
from tunewright.planning.shape import Widths
from tunewright.training.step import Stepper

WIDTHS = Widths(hidden=256, intermediate=96, heads=4, kv_heads=2, head=64, vocabulary=300)
ON_HOST = TwinCheck(WIDTHS, torch.float32, torch.device("cpu"))


def variable_length(query, key, value, query_bounds, key_bounds, longest, scale, left=None):
    assert (query_bounds.dtype, key_bounds.dtype) == (torch.int32, torch.int32)
    assert longest == (query_bounds.diff().max(), key_bounds.diff().max())
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        mask = (behind >= 0) & (behind <= (d - c if left is None else left))
        parts = (states.transpose(0, 1) for states in (query[a:b], key[c:d], value[c:d]))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


def flash(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
    assert (dropout, causal, window.get("window_size_right", 0)) == (0, True, 0)
    return variable_length(query, key, value, cu_q, cu_k, (max_q, max_k), scale, window.get("window_size_left"))


def efficient(query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, keeps_statistics, *, scale):
    assert (len(query), key.shape[2], bias, dropout, mask_type, keeps_statistics) == (
        1,
        query.shape[2],
        None,
        0,
        2,
        True,
    )
    return variable_length(query[0], key[0], value[0], cu_q, cu_k, (max_q, max_k), scale)[None]


class Card(torch.overrides.TorchFunctionMode):
    """Binds each call of a card's operator to torch's schema, and runs the stand-in."""

    def __init__(self, name, stand_in):
        self.operator, self.stand_in = getattr(torch.ops.aten, f"_{name}_attention_forward"), stand_in
        self.calls, self.squares = 0, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.squares.append(args[0].shape[2])
        if func is not self.operator:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        schema, given = func.default._schema.arguments, dict(kwargs)
        assert given.keys() <= {argument.name for argument in schema}
        rest = [given.pop(argument.name) for argument in schema[len(args) :] if not argument.kwarg_only]
        return [self.stand_in(*args, *rest, **given)]


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(("name", "stand_in"), [("flash", flash), ("efficient", efficient)])
def test_calls_bind_to_torchs_schemas_and_match_the_twin(name, stand_in):
    with Card(name, stand_in) as card:
        fault = ON_HOST.fault("attention", getattr(attention, f"{name}_attention"))
    assert (fault, card.calls) == (None, 2 if name == "flash" else 1)


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(("longest", "squares"), [(150, [160]), (300, [224, 320])])
def test_long_segments_go_to_cudnn_in_few_sizes(longest, squares, monkeypatch):
    """At 300 the branch is long too, and has fewer queries than keys."""
    monkeypatch.setattr(attention, "LONG_KEYS", 100)
    monkeypatch.setattr(attention, "CUDNN_STEP", 32)
    with Card("flash", flash) as card:
        fault = replace(ON_HOST, longest=longest).fault("attention", attention.hopper_attention)
    assert (fault, sorted(card.squares)) == (None, squares)


def test_one_long_segment_keeps_its_output_once(monkeypatch):
    monkeypatch.setattr(attention, "LONG_KEYS", 100)
    segments = build_forest([TokenSequence(np.arange(131), np.arange(131) > 0)], torch.from_numpy).segments
    states, rule = torch.randn(3, 130, 2, 16, requires_grad=True), AttentionRule(0.3)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        output = attention.hopper_attention(*states, segments, rule)
    assert output.flatten(1).data_ptr() in saved
    assert oracle.error(output, Kernels().attention(*states, segments, rule)) < 1e-5


def test_a_step_never_reads_a_value_back(recipe, monkeypatch):
    """Each of these would make the host wait for a card."""
    waits = ("_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal", "unique")

    class NoWaiting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func.overloadpacket.__name__ not in waits
            return func(*args, **(kwargs or {}))

    def watched(*arguments, train=Stepper.train):
        with NoWaiting():
            return train(*arguments)

    monkeypatch.setattr(Stepper, "train", watched)
    for precision in "bf16", "fp16":
        assert tunewright.train(recipe, precision=precision, overwrite_output_dir=True).metrics["epoch"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_cards_kernels_match_their_twins(dtype):
    device = open_device()
    if dtype == torch.bfloat16 and not device.card.bf16:
        pytest.skip("no bf16")
    check = TwinCheck(WIDTHS, dtype, device.torch_device)
    for name, kernel in device.fast_kernels(dtype).items():
        assert (name, check.fault(name, kernel)) == (name, None)
    assert check.fault("attention", device.prompt_attention(dtype)) is None
    for name, kernel in device.long_context_kernels(dtype).items():
        assert replace(check, longest=LONG_KEYS + 150).fault(name, kernel) is None
    assert check.fault("attention", Kernels().attention, TwinCheck(WIDTHS, dtype, torch.device("cpu"))) is None


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"precision": "fp16"}, {"precision": "fp8"}, {"finetuning_type": "full"}])
def test_a_run_on_the_card_follows_the_cpus_and_never_waits_in_a_step(settings, recipe, monkeypatch, caplog):
    expected = tunewright.train(recipe | settings, precision="fp32").metrics["train_loss"]

    def watched(self, share, step, train=Stepper.train):
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            return train(self, share, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "train", watched)
    result = tunewright.train(recipe | {"use_cpu": False, "precision": "auto", "overwrite_output_dir": True} | settings)
    assert result.metrics["train_loss"] == pytest.approx(expected, rel=0.02)
    assert "plain" not in caplog.text
