"""Whole runs, held against the plain loop."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

import tunewright
from tests import oracle, tiny
from tests.workflows.mishaps import spoiled_copy

# AdamW's usual epsilon would turn every gradient into its sign, and hide a wrong scale.
EXACT = {"disable_shuffling": True, "adam_epsilon": 1e-2, "weight_decay": 0.1, "max_grad_norm": 0.5}
RATES = [1e-2, 1e-2 * 2 / 3, 1e-2 / 3]


def history(recipe, name="loss"):
    entries = json.loads(Path(recipe["output_dir"], "trainer_state.json").read_text())["log_history"]
    return [entry for entry in entries if name in entry]


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def assert_trains_like(recipe, expected, conversations, load_result):
    start, samples = weights(expected), oracle.encode(recipe["model_name_or_path"], conversations)
    log = oracle.train(expected, [samples[:4], samples[4:8], samples[8:]], RATES, epsilon=1e-2, decay=0.1, clip=0.5)
    tunewright.train(recipe, **EXACT)
    for entry, (loss, norm), rate in zip(history(recipe), log, RATES, strict=True):
        assert (entry["loss"], entry["grad_norm"], entry["learning_rate"]) == pytest.approx(
            (loss, norm, rate), rel=1e-4
        )
    updates = [{name: end[name] - start[name] for name in start} for end in (weights(load_result()), weights(expected))]
    oracle.assert_same(*updates, tolerance=1e-3)  # of the update, which is far smaller than the weight


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_lora(family, recipe, model_folder, conversations, tmp_path):
    folder = model_folder(family)
    adapter = oracle.write_random_adapter(folder, tmp_path / "start")
    recipe |= {"model_name_or_path": str(folder), "adapter_name_or_path": str(adapter), "micro_batch_tokens": 200}
    assert_trains_like(
        recipe, oracle.load(folder, adapter), conversations, lambda: oracle.load(folder, tmp_path / "run")
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_full(family, recipe, model_folder, conversations):
    recipe |= {
        "model_name_or_path": str(model_folder(family)),
        "finetuning_type": "full",
        "gradient_checkpointing": True,
    }
    assert_trains_like(
        recipe, oracle.load(model_folder(family)), conversations, lambda: oracle.load(recipe["output_dir"])
    )


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ({}, ("layers.1.", "layers.2.")),
        ({"freeze_trainable_layers": -1, "freeze_trainable_modules": "mlp"}, ("layers.0.mlp",)),
        ({"freeze_trainable_layers": 1, "freeze_extra_modules": "lm_head"}, ("layers.2.", "lm_head")),
    ],
)
def test_freeze(settings, trained, recipe, model_folder, conversations):
    recipe |= {"model_name_or_path": str(model_folder("qwen2")), "finetuning_type": "freeze", **settings}
    expected = oracle.load(model_folder("qwen2"))
    for name, parameter in expected.named_parameters():
        parameter.requires_grad = any(part in name for part in trained)
    assert_trains_like(recipe, expected, conversations, lambda: oracle.load(recipe["output_dir"]))


def test_a_new_adapter_and_its_order_of_data_are_those_of_transformers_trainer(recipe, conversations, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer, TrainingArguments

    shared = {"num_train_epochs": 2, "seed": 7, "lr_scheduler_type": "cosine", "warmup_steps": 2, "logging_steps": 2}
    shared |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5, "learning_rate": 1e-2}
    model = oracle.load(recipe["model_name_or_path"])
    torch.manual_seed(7)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    rows = [
        {"input_ids": ids, "labels": labels}
        for ids, labels in oracle.encode(recipe["model_name_or_path"], conversations)
    ]
    trainer = Trainer(model, TrainingArguments(tmp_path / "theirs", use_cpu=True, **shared), train_dataset=rows)
    trainer.train()

    tunewright.train(recipe, **shared)
    for ours, theirs in zip(history(recipe), trainer.state.log_history[:-1], strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)


def test_the_files_that_scripts_read(recipe, conversations):
    settings = {"plot_loss": True, "report_to": "tensorboard", "hf_hub_token": "hf_secret", "eval_dataset": "chat"}
    result = tunewright.train(recipe, eval_strategy="steps", eval_steps=2, save_steps=1, save_total_limit=2, **settings)
    run, samples = result.output_dir, oracle.encode(recipe["model_name_or_path"], conversations)

    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert result.metrics["num_input_tokens_seen"] == sum(len(ids) for ids, _ in samples)
    assert result.metrics["train_loss"] == pytest.approx(sum(entry["loss"] for entry in history(recipe)) / 3)
    for loss, adapter in (
        (history(recipe, "eval_loss")[0]["eval_loss"], "checkpoint-2"),
        (result.metrics["eval_loss"], ""),
    ):
        assert loss == pytest.approx(
            oracle.mean_loss(oracle.load(recipe["model_name_or_path"], run / adapter), samples), rel=1e-5
        )

    lines = [json.loads(line) for line in (run / "trainer_log.jsonl").read_text().splitlines()]
    assert [(line["current_steps"], "loss" in line) for line in lines] == [
        (1, True),
        (2, True),
        (2, False),
        (3, True),
        (3, False),
    ]
    assert (lines[0]["total_steps"], lines[0]["percentage"], lines[0]["lr"]) == (3, 33.33, 1e-2)
    assert lines[0]["grad_norm"] > 0 and lines[0]["peak_memory_bytes"] > 2**20 and "train_loss" not in lines[-1]
    board = EventAccumulator(str(run / "runs")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([e["loss"] for e in history(recipe)])
    assert (run / "training_loss.png").read_bytes().startswith(b"\x89PNG")
    assert "train_runtime" in json.loads((run / "train_results.json").read_text())
    assert AutoTokenizer.from_pretrained(run).apply_chat_template(conversations[0], return_dict=False) == samples[0][0]
    assert not any(b"hf_secret" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert not list(run.rglob("*.bin")) + list(run.rglob("*.pt"))
    assert (run / "adapter_model.safetensors").stat().st_mode == (run / "trainer_log.jsonl").stat().st_mode


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_fp32_weights_along_the_same_curve(precision, recipe):
    exact = tunewright.train(recipe, output_dir=recipe["output_dir"] + "-fp32").metrics["train_loss"]
    result = tunewright.train(recipe, precision=precision)
    assert result.metrics["train_loss"] == pytest.approx(exact, rel=0.02)
    assert result.metrics["train_loss"] != exact
    for name in "adapter_model.safetensors", "checkpoint-3/optimizer.safetensors":
        assert {tensor.dtype for tensor in load_file(result.output_dir / name).values()} == {torch.float32}


def test_an_fp16_overflow_skips_the_step(recipe, tmp_path):
    # A tiny residual stream gives large gradients behind each norm, and the first loss scales overflow.
    def shrink(tensors):
        tensors["model.embed_tokens.weight"] *= 0.02
        tensors["model.norm.weight"] *= 200

    model = spoiled_copy(recipe, tmp_path / "steep", shrink)
    tunewright.train(recipe, model_name_or_path=model, precision="fp16", max_steps=14, save_steps=1)
    entries = history(recipe)
    assert all(math.isfinite(entry["loss"]) and entry["loss"] > 0 for entry in entries)
    assert ("grad_norm" in entries[0], "grad_norm" in entries[-1]) == (False, True)
    first = load_file(Path(recipe["output_dir"], "checkpoint-1/adapter_model.safetensors"))
    assert not any(tensor.any() for name, tensor in first.items() if "lora_B" in name)


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_last_one(recipe, tmp_path):
    before = (tunewright.train(recipe).output_dir / "adapter_model.safetensors").read_bytes()
    model = spoiled_copy(recipe, tmp_path / "nan", lambda tensors: tensors["model.norm.weight"].fill_(math.nan))
    with pytest.raises(tunewright.TrainingError, match="loss is nan at step 1"):
        tunewright.train(recipe, model_name_or_path=model, overwrite_output_dir=True)
    assert Path(recipe["output_dir"], "adapter_model.safetensors").read_bytes() == before


def test_missing_weights_are_not_filled_at_random(recipe, tmp_path):
    model = spoiled_copy(recipe, tmp_path / "partial", lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(tunewright.RecipeError, match=r"layers\.1\.mlp\.up_proj"):
        tunewright.train(recipe, model_name_or_path=model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_target": "q_proj,v_prj"}, "lora_target.*v_prj.*\n.*Did you mean v_proj"),
        ({"additional_target": "head"}, "additional_target"),
        ({"finetuning_type": "freeze", "freeze_trainable_modules": "ffn"}, "freeze_trainable_modules"),
        ({"finetuning_type": "freeze", "freeze_trainable_layers": 0}, "nothing is left"),
    ],
)
def test_names_that_the_model_lacks_are_refused(settings, message, recipe):
    with pytest.raises(tunewright.RecipeError, match=message):
        tunewright.train(recipe, **settings)


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # with a tied head, and without
def test_a_base_model_learns_an_end_token_that_it_never_saw(family, recipe, model_folder, conversations, tmp_path):
    def forget(tensors):
        head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
        head[[2, 259, 260, 261, 262, 263]] = head[2].clone()

    recipe["model_name_or_path"] = str(model_folder(family))
    model = spoiled_copy(recipe, tmp_path / "base", forget)
    run = tunewright.train(recipe, model_name_or_path=model, max_steps=30).output_dir
    ids, _ = oracle.encode(model, conversations)[1]
    logits = oracle.load(model, run)(torch.tensor([ids[:-1]])).logits[0, -1]
    assert logits[2] > logits[259:].max() + 3  # LoRA alone could never tell it from its unused twins
    rows = [tensor for name, tensor in load_file(run / "adapter_model.safetensors").items() if "lora" not in name]
    assert {len(tensor) for tensor in rows} == {1}
