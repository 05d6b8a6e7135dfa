"""Evaluation's figures, the best checkpoint, and stopping early."""

import json
import math

import pytest
import torch

import tunewright
from tests import oracle, tiny


def accuracy(model, samples):
    hits = []
    for ids, labels in samples:
        guesses, labels = model(torch.tensor([ids])).logits[0, :-1].argmax(-1), torch.tensor(labels[1:])
        hits += (guesses == labels)[labels != -100].tolist()
    return sum(hits) / len(hits)


@pytest.mark.parametrize("settings", [{}, {"finetuning_type": "full"}, {"lora_target": "v_proj,lm_head"}], ids=str)
def test_a_finished_run_is_scored_as_stock_transformers_scores_it(settings, recipe, conversations):
    run = tunewright.train(recipe, max_steps=10, **settings).output_dir
    base = recipe["model_name_or_path"]
    model = oracle.load(run) if "finetuning_type" in settings else oracle.load(base, run)
    samples = oracle.encode(base, conversations)
    loss = oracle.mean_loss(model, samples)

    metrics = tunewright.evaluate(run, eval_dataset="chat")
    assert 0 < accuracy(model, samples) < 1
    found = metrics["eval_loss"], metrics["eval_perplexity"], metrics["eval_accuracy"]
    assert found == pytest.approx((loss, math.exp(loss), accuracy(model, samples)), rel=1e-4)
    assert {"train_loss", "eval_accuracy"} <= json.loads((run / "all_results.json").read_text()).keys()


def test_each_set_can_be_scored_by_itself(recipe, conversations, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps([{"messages": row} for row in conversations[:2]]))
    sets = {"eval_dataset": ["chat", str(tmp_path / "other.json")], "eval_on_each_dataset": True}
    metrics = tunewright.evaluate(recipe, do_train=False, do_eval=True, **sets)
    base = recipe["model_name_or_path"]
    expected = [
        oracle.mean_loss(oracle.load(base), oracle.encode(base, rows)) for rows in (conversations, conversations[:2])
    ]
    assert [value for name, value in metrics.items() if name.endswith("loss")] == pytest.approx(expected, rel=1e-5)


def test_overfitting_stops_early_and_the_best_checkpoint_is_the_result(recipe, tmp_path):
    held_out = tiny.conversations(6, seed=1)
    (tmp_path / "held.json").write_text(json.dumps([{"messages": row} for row in held_out]))
    recipe |= {"eval_dataset": str(tmp_path / "held.json"), "eval_strategy": "steps", "eval_steps": 4}
    recipe |= {"finetuning_type": "full", "max_steps": 200, "save_steps": 3, "save_total_limit": 1}
    result = tunewright.train(recipe, load_best_model_at_end=True, early_stopping_steps=2)

    state = json.loads((result.output_dir / "trainer_state.json").read_text())
    losses = {entry["step"]: entry["eval_loss"] for entry in state["log_history"] if "eval_loss" in entry}
    best = min(losses, key=losses.get)
    assert state["global_step"] == best + 2 * 4 < 200
    assert state["best_model_checkpoint"] == str(result.output_dir / f"checkpoint-{best}")
    assert {path.name for path in result.output_dir.glob("checkpoint-*")} == {
        f"checkpoint-{n}" for n in (best, best + 8)
    }
    saved = oracle.mean_loss(oracle.load(result.output_dir), oracle.encode(result.output_dir, held_out))
    assert (result.metrics["eval_loss"], saved) == pytest.approx((losses[best], losses[best]), rel=1e-5)
    assert not list(result.output_dir.glob("optimizer*"))


def test_an_unknown_metric_is_refused_before_training(recipe):
    with pytest.raises(tunewright.RecipeError, match="metric_for_best_model: there is no bleu"):
        tunewright.train(
            recipe, val_size=2, eval_strategy="epoch", early_stopping_steps=1, metric_for_best_model="bleu"
        )
