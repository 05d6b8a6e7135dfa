"""Faults that users have met in other trainers, as far as no test of a single part rules them out."""

import json
import math
from contextlib import ExitStack
from pathlib import Path

import pytest

import tunewright
from tests import oracle, tiny
from tests.live_tensors import LiveTensors
from tests.workflows.mishaps import killed_at, spoiled_copy
from tunewright.doctor.finding import Finding
from tunewright.models.anatomy import trainable_parameters
from tunewright.training.engines.replicated import ReplicatedEngine
from tunewright.training.step import Stepper
from tunewright.workflows.job import Job


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])  # fused, the library's layers, and padded
def test_packed_conversations_never_see_each_other(family, recipe, model_folder, conversations):
    folder = model_folder(family)
    samples = oracle.encode(folder, conversations)
    ((loss, norm),) = oracle.train(oracle.load(folder), [samples], [0.0], epsilon=1e-2, decay=0.0, clip=1.0)
    recipe |= {"model_name_or_path": str(folder), "finetuning_type": "full", "packing": True, "cutoff_len": 1024}
    run = tunewright.train(recipe).output_dir
    first, _ = json.loads((run / "trainer_state.json").read_text())["log_history"]  # twelve rows make one step
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss, norm), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "weight", "value", "named"),
    [
        ("llama", {"precision": "fp16"}, "model.layers.1.mlp.down_proj.weight", 6e4, "model.layers.1."),
        ("gemma2", {"finetuning_type": "full"}, "model.layers.2.self_attn.v_proj.weight", math.nan, "model.layers.2."),
        ("llama", {}, "model.norm.weight", math.nan, "the final norm or the head"),
        ("llama", {"optim": "adafactor"}, "model.layers.1.mlp.up_proj.weight", math.nan, None),  # it skips no update
    ],
)
def test_the_first_layer_that_is_not_finite_is_named(
    family, settings, weight, value, named, recipe, model_folder, tmp_path
):
    recipe["model_name_or_path"] = str(model_folder(family))
    model = spoiled_copy(recipe, tmp_path / "spoiled", lambda tensors: tensors[weight].fill_(value))
    with pytest.raises(tunewright.TrainingError, match="loss is nan at step 1") as raised:
        tunewright.train(recipe, model_name_or_path=model, **settings)
    assert f"is that of {named}" in str(raised.value) if named else "is that of" not in str(raised.value)
    assert ("precision=bf16" in str(raised.value)) == ("precision" in settings)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda tensor: tensor[:0], "could be read back"), (lambda tensor: tensor / 0, "is not finite")],
    ids=["an empty shard", "not finite"],
)
def test_weights_that_were_not_gathered_are_never_published(method, spoil, message, recipe, monkeypatch):
    def whole_weights(self, frozen_too):
        state = self.scorer.model.state_dict()
        name = list(trainable_parameters(self.scorer.model))[-1]
        return state | {name: spoil(state[name])}

    monkeypatch.setattr(ReplicatedEngine, "whole_weights", whole_weights)
    with pytest.raises(tunewright.TrainingError, match=message):
        tunewright.train(recipe, finetuning_type=method, max_steps=1)
    assert not list(Path(recipe["output_dir"]).rglob("*.safetensors"))


def peak_of_training(recipe, monkeypatch, **settings):
    """From the loading of the weights on: the miniature that is rehearsed before that is larger than a tiny model."""
    live = LiveTensors()

    def stepper(self, *arguments, real=Job.stepper):
        stack.enter_context(live)
        return real(self, *arguments)

    with monkeypatch.context() as patch, ExitStack() as stack:
        patch.setattr(Job, "stepper", stepper)
        tunewright.train(recipe, **settings)
    return live.peak


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_resumed_run_needs_no_more_memory_than_an_unbroken_one(method, recipe, model_folder, tmp_path, monkeypatch):
    """The model is wide and the step is small, so that a second copy of weights or state would stand out."""
    wide = model_folder(hidden_size=256, intermediate_size=1024, num_hidden_layers=1)
    recipe |= {"model_name_or_path": str(wide), "finetuning_type": method, "max_steps": 3, "save_steps": 1}
    recipe |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "lora_rank": 128}
    unbroken = peak_of_training(recipe, monkeypatch, output_dir=tmp_path / "unbroken")
    state = (tmp_path / "unbroken/checkpoint-1/optimizer.safetensors").stat().st_size
    killed_at(2, recipe)
    assert unbroken / 4 < state < peak_of_training(recipe, monkeypatch) < unbroken + state / 20


def test_evaluating_more_rows_needs_no_more_memory(recipe, monkeypatch):
    held = []

    def score(self, batch, real=Stepper.score):
        held.append(live.bytes)
        return real(self, batch)

    tiny.write_sharegpt(Path(recipe["dataset_dir"]), tiny.conversations(30))
    monkeypatch.setattr("tunewright.training.evaluation.WINDOW", 8)
    monkeypatch.setattr(Stepper, "score", score)
    with LiveTensors() as live:
        tunewright.evaluate(recipe, eval_dataset="chat", micro_batch_tokens=200, do_train=False)
    assert len(held) > 12
    assert max(held) - held[0] < 200  # sums, and not even one batch's log-probabilities


def test_a_card_that_torch_cannot_use_stops_the_run_before_the_model_is_read(recipe, monkeypatch, tmp_path):
    fault = Finding("This torch was built without CUDA.", "Install another.", (), "cpu-only-torch")
    monkeypatch.setattr("tunewright.workflows.blueprint.unusable_card", lambda *_: fault)
    with pytest.raises(tunewright.DeviceError, match=r"without CUDA(.|\n)*use_cpu: true"):
        tunewright.train(recipe, use_cpu=False, model_name_or_path=tmp_path / "never-looked-at")
    assert math.isfinite(tunewright.train(recipe, precision="auto", fp16=True, max_steps=1).metrics["train_loss"])
