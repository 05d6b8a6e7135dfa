"""Whole runs: the reference, what is saved, resuming, evaluation and ranks."""

import json
import logging
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import tunewright
from tests import oracle
from tests.models.runs import logged
from tests.preference import papers
from tests.ranks import run_on_ranks
from tunewright import RecipeError


def plain_run(model, loss, step):
    optimizer = torch.optim.AdamW(oracle.trainable(model).values(), 2e-3, eps=1e-4, weight_decay=0)
    losses = []
    for rows in [step[:4], step[4:]] * 2:
        (value := loss(rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
    return losses


def passes(caplog):
    return [record.getMessage() for record in caplog.records if "reference model" in record.getMessage()]


@pytest.mark.parametrize(("stage", "tuning"), [("dpo", "lora"), ("dpo", "full"), ("kto", "lora")])
def test_the_reference_is_the_model_as_the_run_found_it(recipe, tuned_adapter, step, stage, tuning, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tunewright")
    base, adapter = recipe["model_name_or_path"], tuned_adapter if tuning == "lora" else None
    held_out = papers.write(tmp_path / "held.jsonl", papers.rows(5, seed=1))
    recipe |= {"stage": stage, "finetuning_type": tuning, "adapter_name_or_path": adapter, "eval_dataset": held_out}
    result = tunewright.train(recipe)
    assert passes(caplog) == ["Scoring 13 samples with the reference model, once for all epochs."]

    model, reference, formula = oracle.load(base, adapter), oracle.load(base, adapter), getattr(papers, stage)
    losses = logged(result.output_dir)
    assert losses[0] == pytest.approx(math.log(2) if stage == "dpo" else 0.5, abs=1e-6)
    assert losses == pytest.approx(plain_run(model, lambda rows: formula(model, reference, rows), step), abs=1e-4)
    expected = formula(model, reference, papers.tokenized(base, papers.rows(5, seed=1))).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-4)
    evaluated = tunewright.evaluate(result.output_dir)
    assert evaluated["eval_loss"] == pytest.approx(expected, abs=1e-4) and "eval_perplexity" not in evaluated
    assert evaluated["eval_rewards/margins"] == pytest.approx(result.metrics["eval_rewards/margins"], abs=1e-4)


@pytest.mark.parametrize("more", [{"quantization_bit": 4}, {"precision": "bf16", "micro_batch_tokens": 200}])
def test_the_first_loss_is_ln_2_under_rounding_too_and_the_margin_rises(recipe, more):
    run = tunewright.train(recipe | more, lora_dropout=0.5, neftune_noise_alpha=5, disable_shuffling=False).output_dir
    assert logged(run)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert logged(run, "rewards/margins")[-1] > 0.2


def test_a_resumed_run_has_the_values_that_it_began_with(recipe, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tunewright")
    recipe |= {"save_steps": 1, "logging_steps": 2, "val_size": 2, "eval_strategy": "epoch", "plot_loss": True}
    recipe |= {"load_best_model_at_end": True, "metric_for_best_model": "rewards/margins", "num_train_epochs": 3}
    whole = tunewright.train(recipe).output_dir
    margins = logged(whole, "eval_rewards/margins")
    state = json.loads((whole / "trainer_state.json").read_text())
    assert state["best_model_checkpoint"].endswith(f"-{2 + 2 * margins.index(max(margins))}")
    assert (whole / "training_rewards_accuracies.png").exists() and not [*whole.glob("reference*")]
    assert json.loads((whole / "trainer_log.jsonl").read_text().splitlines()[0])["accuracy"] >= 0

    caplog.clear()
    again = {"resume_from_checkpoint": whole / "checkpoint-1", "load_best_model_at_end": False}
    resumed = tunewright.train(recipe | again, output_dir=tmp_path / "resumed").output_dir
    assert not passes(caplog)
    for name in "loss", "rewards/margins", "eval_loss":
        assert logged(resumed, name) == logged(whole, name)
    # Under other settings they are computed again, and not by the checkpoint's weights.
    longer = tunewright.train(recipe | again, output_dir=tmp_path / "longer", num_train_epochs=4).output_dir
    assert len(passes(caplog)) == 1 and logged(longer)[:3] == pytest.approx(logged(whole), abs=1e-5)
    for change in {"pref_beta": 0.2}, {"pref_loss": "ipo"}, {"stage": "rm"}, {"ref_model": whole}:
        with pytest.raises(RecipeError, match=f"different run.*{next(iter(change))}"):
            tunewright.train(recipe | change)


def test_only_samples_that_the_run_uses_are_scored(recipe, caplog):
    caplog.set_level(logging.INFO, "tunewright")
    tunewright.train(recipe, max_steps=1)
    assert "Scoring 4 samples" in passes(caplog)[0]
    # Each epoch leaves out other samples.
    uneven = {"per_device_train_batch_size": 5, "dataloader_drop_last": True, "disable_shuffling": False}
    assert math.isfinite(tunewright.train(recipe | uneven, overwrite_output_dir=True).metrics["train_loss"])


def test_a_reference_with_other_tokens_is_refused(recipe, tmp_path):
    other = shutil.copytree(recipe["model_name_or_path"], tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"a":', '"ab":'))
    with pytest.raises(RecipeError, match=r"ref_model: .* another vocabulary"):
        tunewright.train(recipe, ref_model=other)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("qwen2", {"finetuning_type": "full"}),
        ("gemma2", {"finetuning_type": "freeze"}),
        ("qwen2", {"add_tokens": "red,oak"}),
        ("llama", {"adapter_name_or_path": True}),
    ],
)
def test_stock_transformers_loads_a_reward_model(recipe, model_folder, tuned_adapter, tmp_path, family, more):
    # Where the end token is also the padding, transformers reads the reward before it.
    base = model_folder(family, pad_token_id=2) if "add_tokens" in more else model_folder(family)
    more = {key: tuned_adapter if value is True else value for key, value in more.items()}
    recipe |= more | {"stage": "rm", "model_name_or_path": base, "eval_dataset": recipe["dataset"], "save_steps": 2}
    result = tunewright.train(recipe)
    run = result.output_dir
    stock = papers.classifier(run) if "finetuning_type" in more else papers.classifier(base, run)
    expected = papers.rm(stock, papers.tokenized(run, papers.rows())).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-4) and expected < logged(run)[0] - 0.05
    assert tunewright.evaluate(run)["eval_loss"] == pytest.approx(expected, abs=1e-4)
    resumed = tunewright.train(recipe, resume_from_checkpoint=run / "checkpoint-2", output_dir=tmp_path / "resumed")
    assert logged(resumed.output_dir) == logged(run)
    assert AutoTokenizer.from_pretrained(run).chat_template


def test_a_reward_model_and_a_language_model_are_not_mistaken_for_each_other(recipe, tmp_path):
    with pytest.raises(RecipeError, match="no `score` layer"):
        tunewright.evaluate(recipe, stage="rm", do_train=False, eval_dataset=recipe["dataset"])
    with pytest.raises(RecipeError, match="trains the output head"):
        tunewright.train(recipe, stage="rm", lora_target="q_proj,lm_head")
    run = tunewright.train(recipe, stage="rm", max_steps=1, quantization_bit=4).output_dir
    with pytest.raises(RecipeError, match="not a reward model"):
        tunewright.train(recipe, adapter_name_or_path=run, output_dir=tmp_path / "next")


@pytest.mark.slow
def test_two_ranks_learn_what_one_does(recipe, tuned_adapter, tmp_path):
    """The last step has one sample, so one rank has none."""
    base, zero3 = recipe["model_name_or_path"], {"sharding": "zero3"}
    recipe |= {"val_size": 3, "gradient_accumulation_steps": 1, "micro_batch_tokens": 100}
    variants = {
        "dpo": {"sharding": "none"},
        "dpo ref_model": zero3 | {"adapter_name_or_path": tuned_adapter, "ref_model": base},
        "kto full": zero3 | {"stage": "kto", "finetuning_type": "full"},
        "rm full": {"stage": "rm", "finetuning_type": "full", "sharding": "zero2"},
        "rm lora": zero3 | {"stage": "rm"},
        "kto deepspeed": zero3 | {"stage": "kto", "engine": "deepspeed"},
        "rm deepspeed": zero3 | {"stage": "rm", "engine": "deepspeed"},
    }
    run_on_ranks([recipe | more | {"output_dir": tmp_path / name} for name, more in variants.items()], tmp_path)
    for name, more in variants.items():
        one = {"engine": "fsdp", "gradient_accumulation_steps": 2, "output_dir": tmp_path / f"{name} alone"}
        runs = tmp_path / name, tunewright.train(recipe | more | one).output_dir
        for figure in "loss", "rewards/chosen", "kl":
            assert logged(runs[0], figure) == pytest.approx(logged(runs[1], figure), abs=2e-4), (name, figure)
        losses = [json.loads((run / "eval_results.json").read_text())["eval_loss"] for run in runs]
        assert losses[0] == pytest.approx(losses[1], abs=2e-4), name
        oracle.assert_same(*(load_file(next(run.glob("*model.safetensors"))) for run in runs), tolerance=1e-3)
