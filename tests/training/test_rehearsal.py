"""What the rehearsal must catch, and what happens when memory runs out."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

import tunewright
from tests import oracle, tiny
from tunewright.devices import CpuDevice
from tunewright.models.scoring import fused
from tunewright.models.scoring.scorer import Scorer
from tunewright.ops.attention import AttentionRule, plain_attention
from tunewright.ops.kernels import Kernels
from tunewright.planning.shape import Route
from tunewright.recipe import read_recipe
from tunewright.training import rehearsal
from tunewright.workflows.blueprint import Blueprint
from tunewright.workflows.train import train


class Chip(TorchDispatchMode):
    """Passes the result of one operator through `fault`, which may raise."""

    def __init__(self, operator, fault, dtype=None):
        super().__init__()
        self.operator, self.fault, self.dtype = operator, fault, dtype

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ == self.operator and self.dtype in (None, getattr(args[0], "dtype", None)):
            return self.fault(lambda: func(*args, **(kwargs or {})))
        return func(*args, **(kwargs or {}))


def missing(_):
    raise RuntimeError("Op does not has any binary")


@pytest.fixture
def weightless(recipe, tmp_path):
    """Reading this model's weights would fail in another way."""
    tiny.config("llama").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return recipe | {"model_name_or_path": str(tmp_path / "model"), "precision": "bf16"}


@pytest.mark.parametrize(
    ("family", "route"),
    [("llama", "fused"), ("qwen3", "fused"), ("gemma2", "flat"), ("qwen3_moe", "flat"), ("lfm2", "padded")],
)
def test_the_fastest_right_route_is_found(family, route, recipe, model_folder):
    assert tunewright.plan(recipe, model_name_or_path=model_folder(family)).as_dict()["route"] == route


def test_a_wrongly_fused_family_is_caught(recipe, model_folder, monkeypatch):
    monkeypatch.setattr(fused, "sliding_window", lambda *_: None)
    folder = model_folder("mistral", sliding_window=4096)  # far beyond any rehearsal, until it is shrunk
    assert tunewright.plan(recipe, model_name_or_path=folder).as_dict()["route"] == "flat"


def test_an_adapted_head_keeps_the_models_own(recipe):
    assert tunewright.plan(recipe, lora_target="q_proj,lm_head").as_dict()["route"] == "stock"


@pytest.mark.parametrize("dtype", [torch.bfloat16, None])
def test_a_missing_operator_is_named_before_any_weight_is_read(dtype, weightless):
    with Chip("silu_backward", missing, dtype), pytest.raises(tunewright.DeviceError) as caught:
        tunewright.train(weightless)
    assert "CPU" in caught.value.problem
    assert "aten.silu_backward" in caught.value.problem
    assert len(str(caught.value).splitlines()) <= 4


def test_a_chip_with_wrong_numbers_is_caught(weightless):
    wrong = Chip("silu_backward", lambda compute: compute() * -3, torch.bfloat16)
    with wrong, pytest.raises(tunewright.DeviceError, match="gradients differed"):
        tunewright.train(weightless)


def test_a_missing_fused_optimizer_gives_way_to_the_plain_one(recipe, caplog):
    expected = tunewright.train(recipe).metrics["train_loss"]
    with Chip("_fused_adamw_", missing):
        assert tunewright.train(recipe, overwrite_output_dir=True).metrics["train_loss"] == pytest.approx(
            expected, rel=1e-5
        )
    assert "plain ones" in caplog.text


@pytest.mark.parametrize(
    "kernel",
    [
        lambda *arguments: missing(None),
        lambda *arguments: plain_attention(*arguments[:-1], AttentionRule(arguments[-1].scale)),
    ],
    ids=["raises", "ignores the window"],
)
def test_a_bad_fast_kernel_gives_way_to_its_twin(kernel, recipe, model_folder, caplog):
    class Device(CpuDevice):
        def fast_kernels(self, dtype):
            return {"attention": kernel}

    recipe |= {"model_name_or_path": str(model_folder("mistral")), "overwrite_output_dir": True}
    assert (
        train(read_recipe(recipe), device=Device()).metrics["train_loss"]
        == tunewright.train(recipe).metrics["train_loss"]
    )
    assert "The fast attention is unusable" in caplog.text


@contextmanager
def memory_for(tokens, after_calls, monkeypatch):
    """After so many forward passes of the real model, one of more than `tokens` runs out of memory."""
    calls = []

    def limited(self, sequences, *recomputed, real=Scorer.forward):
        log_probs = real(self, sequences, *recomputed)
        calls.extend([1] * (self.model.config.vocab_size == tiny.SIZES["vocab_size"]))
        if len(calls) > after_calls and sum(map(len, sequences)) > tokens:
            (log_probs.sum() * 100).backward()  # gradients that the second try must not inherit
            raise torch.OutOfMemoryError("out of memory")
        return log_probs

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "forward", limited)
        yield


@pytest.mark.parametrize("after_calls", [0, 2], ids=["in the worst batch", "mid-run"])
def test_running_out_of_memory_redoes_the_step_in_smaller_pieces(after_calls, recipe, tmp_path, monkeypatch, caplog):
    recipe["adam_epsilon"] = 1e-2
    expected = tunewright.train(recipe, output_dir=tmp_path / "roomy").output_dir
    with memory_for(220, after_calls, monkeypatch):
        actual = tunewright.train(recipe).output_dir
    assert "Out of memory" in caplog.text
    oracle.assert_same(*(load_file(run / "adapter_model.safetensors") for run in (actual, expected)))
    assert json.loads((actual / "trainer_state.json").read_text())["global_step"] == 3


def test_memory_that_can_never_suffice_stops_the_run_before_step_1(recipe, monkeypatch):
    with memory_for(10, 0, monkeypatch), pytest.raises(tunewright.DeviceError, match="ran out of memory"):
        tunewright.train(recipe)
    assert not Path(recipe["output_dir"], "run.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "route"),
    [
        ("gemma4_text", "flat"),
        ("gemma3n_text", "flat"),
        ("deepseek_v3", "flat"),
        ("gpt2", "padded"),
        ("gpt_oss", "padded"),
    ],
)
def test_full_sized_configs_of_other_families_pass(family, route, weightless, tmp_path, monkeypatch):
    """Among them heads that differ by layer, and attention scores that are not scaled."""
    monkeypatch.setattr(rehearsal, "SAME_FUNCTION", rehearsal.SAME_FUNCTION / 2)  # room for another CPU's rounding
    AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    blueprint = Blueprint(read_recipe(weightless))
    assert blueprint.route.name.lower() == route
    if family == "gemma3n_text" and not CpuDevice().card.bf16:
        pytest.skip("emulating bf16 on its 25 layers takes most of a minute")
    assert blueprint.rehearsal.passes_with(blueprint.route, CpuDevice(), torch.bfloat16, Kernels())


def test_a_miniature_that_magnifies_rounding_does_not_condemn_the_device(weightless, monkeypatch, caplog):
    def sharpened(model, stir=rehearsal.stir):
        stir(model)
        for name, parameter in model.named_parameters():
            parameter.data *= 8 if re.search(r"[qk]_proj.base_layer", name) else 1

    monkeypatch.setattr(rehearsal, "stir", sharpened)
    monkeypatch.setitem(rehearsal.SAME_DEVICE, torch.bfloat16, 0.015)
    caplog.set_level("DEBUG", "tunewright")
    assert Blueprint(read_recipe(weightless)).rehearsal.passes_with(Route.FLAT, CpuDevice(), torch.bfloat16, Kernels())
    assert caplog.text.count("Rehearsal errors") == 2  # the second are a stand-in's
