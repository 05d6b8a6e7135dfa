"""Plans for real sizes, from a config alone."""

import json
from dataclasses import replace

import pytest
from transformers import Qwen2Config

import tunewright
from tests import tiny
from tunewright.hardware import Card, find_card
from tunewright.planning.plan import Machine, Workload, make_plan
from tunewright.planning.precision import choose_precision
from tunewright.planning.savers import Savers
from tunewright.planning.shape import Recomputed, Route
from tunewright.recipe import ComputeSettings

GIB = 2**30


@pytest.fixture(scope="module")
def qwen2_7b(tmp_path_factory):
    """Eight samples that fill cutoff_len, and no weights."""
    folder = tmp_path_factory.mktemp("qwen2-7b")
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    Qwen2Config(vocab_size=152064, num_hidden_layers=28, **sizes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    rows = [{"instruction": f"Question {row}", "output": "word " * 2000} for row in range(32)]
    (folder / "rows.json").write_text(json.dumps(rows))
    return {"model_name_or_path": folder, "dataset": str(folder / "rows.json"), "output_dir": folder / "run"}


@pytest.fixture(scope="module")
def offloaded_full_tuning(qwen2_7b):
    deepspeed = "examples/deepspeed/ds_z3_offload_config.json"
    return qwen2_7b | {
        "finetuning_type": "full",
        "fp16": True,
        "per_device_train_batch_size": 8,
        "deepspeed": deepspeed,
    }


def test_full_tuning_with_offload_fits_four_first_generation_910s(offloaded_full_tuning):
    plan = tunewright.plan(offloaded_full_tuning, device="ascend-910a", devices=4).as_dict()
    assert (plan["fits"], plan["precision"], plan["sharding"], plan["samples_per_step"]) == (True, "fp16", "zero3", 32)
    assert plan["parameters"] == 7_615_616_512
    assert plan["host_memory"]["optimizer"] == 8 * plan["parameters"]
    assert plan["device_memory"]["optimizer"] == 0
    assert plan["micro_batch_tokens"] >= 8192  # each one sends the whole model to the card


def test_on_one_small_card_it_does_not_and_each_suggestion_works(offloaded_full_tuning):
    recipe = offloaded_full_tuning | {"deepspeed": None}
    summary = tunewright.plan(recipe, device="v100-16g")
    with pytest.raises(tunewright.RecipeError, match=r"does not fit(.|\n)*GiB\)"):
        summary.require_fit()
    assert any(remedy.change.settings.get("quantization_bit") == 4 for remedy in summary.remedies)
    for remedy in summary.remedies:
        change = remedy.change
        again = tunewright.plan(recipe | change.settings, device=change.card or "v100-16g", devices=change.devices)
        assert again.fits
        assert again.plan.peak.total == pytest.approx(remedy.plan.peak.total, rel=0.02)


def test_recomputation_is_only_what_memory_forces(qwen2_7b):
    plan = tunewright.plan(qwen2_7b, device="rtx4090", cutoff_len=8192).plan
    assert not plan.recomputed(plan.budget)
    ladder = plan.memory.ladder
    chosen = [plan.recomputed(tokens) for tokens in (4096, 8192, 32768)]
    assert [(0 < one.feed_forwards < 28, 0 < one.layers < 28, one.on_host) for one in chosen] == [
        (True, False, False),
        (False, True, False),
        (False, False, True),
    ]
    for tokens, rung in zip((4096, 8192, 32768), chosen, strict=True):
        below = ladder[ladder.index(rung) - 1]
        assert plan.memory.on_device(tokens, rung).total <= plan.room < plan.memory.on_device(tokens, below).total
    assert replace(plan, longest=32768).host_peak.activations == 32768 * 28 * 2 * 3584 * 2

    roomy = replace(plan, machine=replace(plan.machine, device_bytes=80 * GIB))
    assert not roomy.recomputed(8192)
    assert replace(roomy, recompute=True).recomputed(10) == Recomputed(28, 28)
    assert not replace(plan, recompute=False).fits


@pytest.mark.parametrize(("device", "expected"), [("v100-32g", [False, True]), ("h100", [False, False])])
def test_only_a_long_run_on_a_card_without_ready_kernels_is_compiled(device, expected, qwen2_7b):
    assert [tunewright.plan(qwen2_7b, device=device, max_steps=n).plan.compiles for n in (2, 1000)] == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"devices": 2, "quantization_bit": 4}, True),
        ({"device": "rtx4090", "cutoff_len": 512}, True),
        ({"device": "rtx4090"}, False),  # it must recompute
        ({"cutoff_len": 4200}, False),
        ({"device": "v100-32g"}, False),
        ({"device": "ascend-910b2"}, False),
        ({"devices": 2, "sharding": "zero2"}, False),
        ({"precision": "fp32"}, False),
        ({"gradient_checkpointing": True}, False),
        ({"torch_compile": False}, False),
    ],
    ids=str,
)
def test_layers_are_replayed_only_where_they_can_be_recorded(changes, expected, qwen2_7b):
    plan = tunewright.plan(qwen2_7b, **{"device": "h100"} | changes).plan
    assert (plan.fits, plan.memory.replays) == (True, expected)


def test_each_suggestion_for_fp8_is_a_recipe_that_fits(qwen2_7b):
    recipe = qwen2_7b | {"precision": "fp8"}
    assert tunewright.plan(recipe, device="h100").as_dict()["precision"] == "fp8"
    changes = [remedy.change for remedy in tunewright.plan(recipe, device="t4").remedies]
    assert {"quantization_bit": 4, "precision": "bf16"} in [change.settings for change in changes]
    for change in changes:
        assert tunewright.plan(recipe | change.settings, device=change.card or "t4", devices=change.devices).fits


@pytest.mark.parametrize(
    ("flops", "gib", "expected"),
    [(1e11, 200, False), (1e11, 40, True), (1e15, 200, True)],
    ids=["slow", "tight", "quick"],
)
def test_a_cpu_skips_the_worst_batch_only_if_it_is_slow_and_memory_is_ample(flops, gib, expected, qwen2_7b):
    plan, card = tunewright.plan(qwen2_7b, device="h200").plan, replace(cpu(bf16=True), matmul_flops=flops)
    assert plan.tries_worst_batch
    machine = replace(plan.machine, card=card, device_bytes=gib * GIB)
    assert (
        replace(plan, machine=machine, memory=replace(plan.memory, card=card), budget=2048).tries_worst_batch
        == expected
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"gib": 100}, False),
        ({"tokens": 1000}, False),
        ({"card": find_card("h200")}, False),
        ({"savers": Savers(quantization_bit=4)}, False),
        ({"settings": ComputeSettings(sharding="zero3"), "devices": 2}, False),
    ],
    ids=["ample", "tight", "short", "card", "quantised", "sharded"],
)
def test_a_cpu_lays_frozen_weights_out_where_that_is_cheap_and_safe(changes, expected, qwen2_7b):
    def plan(gib=400, tokens=10**6, card=None, savers=None, settings=None, devices=1):
        machine = Machine(card or cpu(bf16=True), devices, gib * GIB, None, GIB, can_compile=False)
        work = Workload(longest=500, step_tokens=2000, run_tokens=tokens)
        return make_plan(shape, Route.FUSED, work, machine, settings or ComputeSettings(), savers or Savers())

    shape = tunewright.plan(qwen2_7b, device="h200").plan.memory.shape
    chosen = plan(**changes)
    assert chosen.memory.lays_out == expected
    copies = chosen.peak.weights - plan(**changes | {"tokens": 1}).peak.weights
    assert copies == expected * 2 * 2 * 7_615_616_512


def cpu(bf16):
    return Card("CPU", "cpu", 8 * GIB, bf16, fused_attention=False, trains=True, matmul_flops=1e11)


@pytest.mark.parametrize(
    ("card", "settings", "expected", "says_so"),
    [
        (find_card("h100"), {}, "bf16", False),
        (find_card("h100"), {"fp16": True}, "fp16", False),
        (find_card("h100"), {"bf16": True, "precision": "fp32"}, "fp32", False),
        (find_card("v100-32g"), {}, "fp16", False),
        (find_card("v100-32g"), {"bf16": True}, "fp16", True),
        (find_card("ascend-910a"), {"precision": "bf16"}, "fp16", True),
        (find_card("h100"), {"precision": "fp8"}, "fp8", False),
        (find_card("a100-80g"), {"precision": "fp8"}, "bf16", True),
        (cpu(bf16=True), {"precision": "fp8"}, "fp8", True),
        (cpu(bf16=True), {}, "bf16", False),
        (cpu(bf16=False), {}, "fp32", False),
        (cpu(bf16=False), {"bf16": True}, "fp32", True),
        (cpu(bf16=False), {"fp16": True}, "fp32", True),
    ],
)
def test_precision(card, settings, expected, says_so):
    precision, note = choose_precision(ComputeSettings(**settings), card)
    assert (precision, bool(note)) == (expected, says_so)
