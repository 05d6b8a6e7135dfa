"""A later stage, when the weights that it began with are replaced, moved or left out."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tunewright
from tests import oracle
from tests.workflows.mishaps import killed_at
from tunewright.hub import weight_files
from tunewright.training.run_folder.starting_weights import fingerprint

STAGES = [("model_name_or_path", "freeze"), ("adapter_name_or_path", "lora")]


@pytest.fixture
def recipe(recipe, tmp_path, monkeypatch):
    """Its runs lie in project/, under relative paths."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return recipe | {"max_steps": 3, "save_steps": 1, "output_dir": "second"}


@pytest.fixture
def first(recipe):
    """Trains the earlier stage, anew at each call."""
    settings = recipe | {"output_dir": "first", "max_steps": 1, "overwrite_output_dir": True}
    return lambda method="lora", seed=0: tunewright.train(settings, finetuning_type=method, seed=seed)


def loss(source, recipe, **settings):
    return tunewright.evaluate(source, eval_dataset="chat", dataset_dir=recipe["dataset_dir"], **settings)["eval_loss"]


def assert_same_adapter(*runs):
    oracle.assert_same(*(load_file(Path(run, "adapter_model.safetensors")) for run in runs), tolerance=0)


@pytest.mark.parametrize(("key", "method"), STAGES)
def test_a_run_starts_over_when_the_stage_before_it_was_trained_again(key, method, recipe, first):
    first(method)
    recipe[key] = "first"
    killed_at(3, recipe)
    first(method, seed=1)
    with pytest.raises(tunewright.RecipeError, match=r"different run \(\S+first held other weights\)"):
        tunewright.train(recipe)
    tunewright.train(recipe, overwrite_output_dir=True)
    assert_same_adapter("second", tunewright.train(recipe, output_dir="unbroken").output_dir)


def test_a_link_that_points_at_other_weights_makes_another_run(recipe, first):
    first()
    Path("latest").symlink_to(shutil.copytree("first", "earlier"))
    killed_at(3, recipe, adapter_name_or_path="latest")
    first(seed=1)
    Path("latest").unlink()
    Path("latest").symlink_to("first")
    with pytest.raises(tunewright.RecipeError, match=r"adapter_name_or_path was \S+earlier\)"):
        tunewright.train(recipe, adapter_name_or_path="latest")


@pytest.mark.parametrize(("key", "method"), STAGES)
def test_a_project_that_has_moved_resumes_and_is_used_from_anywhere(key, method, recipe, first, monkeypatch, caplog):
    first(method)
    recipe |= {key: "first", "create_new_adapter": key == "adapter_name_or_path"}
    expected = loss(tunewright.train(recipe, output_dir="unbroken").output_dir, recipe)
    killed_at(3, recipe)
    moved = Path.cwd().rename(Path.cwd().with_name("moved"))
    assert loss("unbroken", recipe) == expected
    with caplog.at_level("INFO"):
        tunewright.train(recipe, **{key: "./first/"}, overwrite_output_dir=True)
    assert re.search("Resuming from .*checkpoint-2", caplog.text)
    assert tunewright.evaluate(recipe, eval_dataset="chat", **{key: "first"})["eval_loss"] == expected
    monkeypatch.chdir(moved.parent)
    assert loss("moved/second", recipe) == expected


@pytest.mark.parametrize(("key", "method"), STAGES)
def test_a_result_is_never_put_on_weights_that_replaced_its_own(key, method, recipe, first):
    first(method)
    stacks = key == "adapter_name_or_path"
    tunewright.train(recipe, **{key: "first"}, create_new_adapter=stacks)
    expected = loss("second", recipe)
    shutil.copytree("first", "kept")
    first(method, seed=1)
    named = {"model_name_or_path": recipe["model_name_or_path"], "adapter_name_or_path": "second"}
    named[key] = "first,second" if stacks else "first"
    for use in (
        lambda: tunewright.export("second"),
        lambda: tunewright.load("second/checkpoint-1"),
        lambda: tunewright.load(named),
        lambda: tunewright.train(recipe | named, output_dir="third"),
    ):
        with pytest.raises(tunewright.RecipeError, match=rf"{key}: \S+first holds other weights than when \S*second"):
            use()
    named[key] = named[key].replace("first", "kept")
    assert loss(named, recipe, precision="fp32") == expected


@pytest.mark.parametrize("reference", ["start", "ref_model"])
def test_a_replaced_reference_stops_evaluation_and_not_chat(reference, recipe, first):
    first()
    Path("pairs.jsonl").write_text(json.dumps({"instruction": "Why?", "chosen": "So.", "rejected": "No"}))
    given = {"ref_model": recipe["model_name_or_path"], "ref_model_adapters": "first"}
    settings = given if reference == "ref_model" else {"adapter_name_or_path": "first"}
    tunewright.train(recipe | settings, stage="dpo", dataset="pairs.jsonl", max_steps=1)
    first(seed=1)
    with pytest.raises(tunewright.RecipeError, match="first holds other weights"):
        tunewright.evaluate("second", eval_dataset="pairs.jsonl")
    assert tunewright.load("second").chat("Why?", max_tokens=1).finish_reason


def test_a_stacked_adapter_is_refused_without_those_beneath_it(recipe, first):
    first()
    tunewright.train(recipe, adapter_name_or_path="first", create_new_adapter=True)
    named = {"model_name_or_path": recipe["model_name_or_path"], "adapter_name_or_path": "second", "precision": "fp32"}
    with pytest.raises(tunewright.RecipeError, match="trained on top of") as refusal:
        tunewright.load(named)
    advised = refusal.value.remedy.partition("=")[2]
    assert loss(named, recipe, adapter_name_or_path=advised) == loss("second", recipe)
    merged = tunewright.export("first").export_dir  # which has the first inside it
    assert loss(named, recipe, model_name_or_path=merged) == pytest.approx(loss("second", recipe), rel=1e-4)


def test_a_fingerprint_sees_every_tensor_and_not_the_shards(model_folder, tmp_path):
    expected = fingerprint(weight_files(model_folder()))
    AutoModelForCausalLM.from_pretrained(model_folder()).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(weight_files(tmp_path)) > 1
    assert fingerprint(weight_files(tmp_path)) == expected
    tensors, changed = load_file(model_folder() / "model.safetensors"), tmp_path / "changed.safetensors"
    for name, tensor in tensors.items():
        save_file(tensors | {name: tensor + 1e-3}, changed)
        assert fingerprint([changed]) != expected, name
