"""Interrupted runs, and what may and may not happen to an output folder."""

import copy
import json
import os
import random
import re
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

import tunewright
from tests import oracle, tiny
from tests.workflows.mishaps import Killed, StopAt, killed_at
from tunewright.recipe import read_recipe
from tunewright.training.run_folder.records import Manifest, RunRecord, read_stored
from tunewright.workflows.train import train


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_run(first, second, tolerance=0.0):
    first, second = Path(first), Path(second)
    (name,) = [path.name for path in first.glob("*.safetensors")]
    oracle.assert_same(load_file(first / name), load_file(second / name), tolerance)
    logs = [
        [json.loads(line) for line in (run / "trainer_log.jsonl").read_text().splitlines()] for run in (first, second)
    ]
    for name in "current_steps", "loss", "total_tokens":
        assert [line.get(name, 0) for line in logs[0]] == pytest.approx(
            [line.get(name, 0) for line in logs[1]], rel=tolerance
        )


@pytest.fixture
def recipe(recipe):
    return recipe | {"max_steps": 7, "save_steps": 2, "overwrite_output_dir": True}


@pytest.fixture
def unbroken(recipe, tmp_path):
    return lambda: tunewright.train(recipe, output_dir=tmp_path / "unbroken").output_dir


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.3},
        {"precision": "fp16"},
        {"finetuning_type": "full", "precision": "bf16"},
        {"finetuning_type": "freeze", "precision": "bf16"},
    ],
    ids=str,
)
def test_a_resumed_run_ends_on_the_same_bits(settings, recipe, unbroken, caplog):
    recipe |= settings
    killed_at(5, recipe)  # in the second epoch
    with caplog.at_level("INFO"):
        tunewright.train(recipe)
    assert "checkpoint-4" in caplog.text
    assert_same_run(recipe["output_dir"], unbroken())


def test_a_kill_at_any_rename_loses_nothing(recipe, unbroken, tmp_path, monkeypatch):
    """The folder is copied before each rename of a run that replaces another, and each copy is resumed."""
    recipe |= {"max_steps": 2, "save_steps": 1, "save_total_limit": 1, "max_samples": 4}
    expected, run, moments = unbroken(), tunewright.train(recipe, learning_rate=0.5).output_dir, []
    with monkeypatch.context() as patch:
        for name in "rename", "replace":

            def photographed(self, target, real=getattr(Path, name)):  # noqa: B008
                if run in self.parents:
                    moments.append(shutil.copytree(run, tmp_path / f"moment-{len(moments)}"))
                return real(self, target)

            patch.setattr(Path, name, photographed)
        tunewright.train(recipe)
    assert len(moments) > 20
    for moment in moments:
        tunewright.train(recipe, output_dir=moment)
        assert_same_run(moment, expected)
        assert {path.name for path in moment.iterdir()} == {path.name for path in expected.iterdir()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(number, recipe, unbroken):
    recipe |= {"save_strategy": "no", "save_only_model": True}
    with pytest.raises(tunewright.TrainingError, match=r"saved .*checkpoint-[34]"):
        train(read_recipe(recipe), StopAt(3, lambda: os.kill(os.getpid(), number)))
    tunewright.train(recipe)
    assert_same_run(recipe["output_dir"], unbroken())


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    """In a value, so that the file still parses: a tensor's last number, or the count of steps or samples."""
    content = bytearray(path.read_bytes())
    content[re.search(rb'"steps?": ', content).end() if path.suffix == ".json" else -3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "method"),
    [
        ("optimizer.safetensors", cut_short, "lora"),
        ("optimizer.safetensors", flip_a_bit, "lora"),
        ("adapter_model.safetensors", flip_a_bit, "lora"),
        ("model.safetensors", flip_a_bit, "full"),
        ("checkpoint.json", cut_short, "lora"),
        ("checkpoint.json", flip_a_bit, "lora"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, damage, method, recipe, unbroken, caplog):
    recipe |= {"finetuning_type": method, "max_steps": 5}
    killed_at(5, recipe)
    damaged = Path(recipe["output_dir"], "checkpoint-4")
    damage(damaged / name)
    with pytest.raises(tunewright.RecipeError, match=f"cannot be resumed: .*{name}"):
        tunewright.train(recipe, resume_from_checkpoint=damaged)
    with caplog.at_level("INFO"):
        tunewright.train(recipe)
    assert re.search(rf"checkpoint-4 cannot be resumed: .*{name}.*\n.*Resuming from .*checkpoint-2", caplog.text)
    assert_same_run(recipe["output_dir"], unbroken())


@pytest.mark.parametrize(("damage", "overwrite"), [(cut_short, True), (flip_a_bit, False)])
def test_a_damaged_record_is_made_again_from_the_checkpoints(damage, overwrite, recipe, unbroken, caplog):
    killed_at(5, recipe)
    damage(Path(recipe["output_dir"], "run.json"))
    mine = shutil.copytree(Path(recipe["output_dir"], "checkpoint-2"), Path(recipe["output_dir"], "checkpoint-best"))
    with caplog.at_level("INFO"):
        tunewright.train(recipe, overwrite_output_dir=overwrite)
    shutil.rmtree(mine)  # it is still there
    assert re.search(r"run.json is damaged.*\n.*Resuming from .*checkpoint-4", caplog.text)
    assert_same_run(recipe["output_dir"], unbroken())


def test_a_finished_run_with_a_damaged_record_stays_usable(recipe):
    run = tunewright.train(recipe, max_steps=2).output_dir
    cut_short(run / "run.json")
    for _ in range(2):
        assert len(tunewright.predict(run, eval_dataset="chat", max_samples=1, max_new_tokens=1).rows) == 1
    assert "train_loss" in json.loads((run / "all_results.json").read_text())


def test_no_damage_to_a_record_makes_it_say_something_else(recipe):
    run, chance = tunewright.train(recipe, max_steps=2).output_dir, random.Random(0)
    for path, kind in (run / "run.json", RunRecord), (run / "checkpoint-2/checkpoint.json", Manifest):
        whole, expected = path.read_bytes(), read_stored(path, kind)
        assert expected
        for _ in range(300):
            content = bytearray(whole)
            content[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
            path.write_bytes(content[: chance.choice([None, chance.randrange(len(whole))])])
            assert read_stored(path, kind) in (None, expected)


def test_a_damaged_result_is_neither_called_finished_nor_trained_further(recipe, tmp_path):
    run = tunewright.train(recipe, max_steps=1).output_dir
    flip_a_bit(run / "adapter_model.safetensors")
    for settings in {"overwrite_output_dir": False}, {"adapter_name_or_path": run, "output_dir": tmp_path / "next"}:
        with pytest.raises(tunewright.RecipeError, match=r"adapter_model\.safetensors has been damaged"):
            tunewright.train(recipe, max_steps=1, **settings)
    shutil.copy(run / "checkpoint-1/adapter_model.safetensors", run)  # as the message says
    tunewright.train(recipe, max_steps=1, overwrite_output_dir=False)


def test_a_damaged_best_checkpoint_does_not_become_the_result(recipe, caplog):
    recipe |= {"val_size": 2, "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    recipe |= {"greater_is_better": True}  # so the earliest is the best
    killed_at(5, recipe)
    run = Path(recipe["output_dir"])
    flip_a_bit(run / "checkpoint-2/adapter_model.safetensors")
    tunewright.train(recipe)
    assert "checkpoint-2 evaluated best, and cannot be the result" in caplog.text
    assert (run / "adapter_model.safetensors").read_bytes() == (
        run / "checkpoint-4/adapter_model.safetensors"
    ).read_bytes()


def test_an_unfinished_run_is_not_resumed_on_other_data_or_settings(recipe, conversations, caplog):
    killed_at(3, recipe)
    before = files(recipe["output_dir"])
    for change, named in ({"seed": 1}, "seed was the default"), ({"max_steps": 9}, "steps was 7"):
        with pytest.raises(tunewright.RecipeError, match=named):
            tunewright.train(recipe, overwrite_output_dir=False, **change)
    edited = copy.deepcopy(conversations)
    edited[5][-1]["content"] = edited[5][-1]["content"][:-1] + "?"
    tiny.write_sharegpt(Path(recipe["dataset_dir"]), edited)
    with pytest.raises(tunewright.RecipeError, match="other data"):
        tunewright.train(recipe, overwrite_output_dir=False)
    assert files(recipe["output_dir"]) == before
    killed_at(1, recipe)
    assert re.search("unfinished run .* is a different one .other data", caplog.text)


def test_without_overwrite_nothing_is_touched(recipe):
    recipe["overwrite_output_dir"] = False
    first = tunewright.train(recipe)
    before = files(first.output_dir)
    assert tunewright.train(recipe, per_device_train_batch_size=4, gradient_accumulation_steps=1) == first
    with pytest.raises(tunewright.RecipeError, match=r"different run \(learning_rate was 0.01\)"):
        tunewright.train(recipe, learning_rate=1e-3)
    with pytest.raises(tunewright.RecipeError, match="other data"):
        tunewright.train(recipe, max_samples=8)
    assert files(first.output_dir) == before


def test_overwrite_removes_only_our_files(recipe):
    run = tunewright.train(recipe, finetuning_type="full").output_dir
    theirs = {"notes.txt": "notes", "adapter_config.json": "config", "checkpoint-3/weights.pt": "weights"}
    for name, text in theirs.items():
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(text)
    tunewright.train(recipe, max_steps=3)
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert not (run / "model.safetensors").exists()
    assert (run / "notes.txt").read_text() == "notes"
    assert (run / "earlier-files/adapter_config.json").read_text() == "config"
    assert (run / "earlier-files/checkpoint-3/weights.pt").read_text() == "weights"


def test_another_programs_result_needs_overwrite(recipe):
    Path(recipe["output_dir"], "checkpoint-500").mkdir(parents=True)
    with pytest.raises(tunewright.RecipeError, match="checkpoint-500, which another program wrote"):
        tunewright.train(recipe, overwrite_output_dir=False)


def test_a_run_never_replaces_the_adapter_that_it_starts_from(recipe):
    run = tunewright.train(recipe).output_dir
    for start in run, run / "checkpoint-2":
        with pytest.raises(tunewright.RecipeError, match="which it starts from"):
            tunewright.train(recipe, adapter_name_or_path=start)


def test_a_named_checkpoint_continues_with_more_steps(recipe, unbroken, caplog):
    recipe |= {"lr_scheduler_type": "constant", "overwrite_output_dir": False}
    run = tunewright.train(recipe, max_steps=4).output_dir
    for _ in range(2):  # the second finds it finished, and continues nothing
        tunewright.train(recipe, resume_from_checkpoint=run / "checkpoint-4")
    assert caplog.text.count("checkpoint-4 with other settings: steps was 4") == 1
    oracle.assert_same(*(load_file(folder / "adapter_model.safetensors") for folder in (run, unbroken())), tolerance=0)
    assert sorted(path.name for path in run.glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (2, 4, 6, 7)]


def test_two_runs_cannot_share_a_folder(recipe):
    def second_run():
        with pytest.raises(tunewright.RecipeError, match="another run is using"):
            tunewright.train(recipe)
        raise Killed

    with pytest.raises(Killed):
        train(read_recipe(recipe), StopAt(1, second_run))


def test_a_later_format_is_refused(recipe):
    record = tunewright.train(recipe).output_dir / "run.json"
    record.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(tunewright.RecipeError, match="later Tunewright"):
        tunewright.train(recipe)


def test_a_disk_too_small_for_the_checkpoints_is_found_before_training(recipe, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1_000_000)  # a checkpoint takes about 0.3 MB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(tunewright.RecipeError, match="4 checkpoints need"):
        tunewright.train(recipe)
    tunewright.train(recipe, save_total_limit=1)
    tunewright.train(recipe, learning_rate=0.1)  # there is room once the run that it replaces has gone


def test_a_named_checkpoint_that_was_pruned_since_does_not_stop_a_resume(recipe, unbroken):
    recipe["save_total_limit"] = 1
    killed_at(3, recipe)
    recipe["resume_from_checkpoint"] = Path(recipe["output_dir"], "checkpoint-2")
    killed_at(7, recipe)
    assert not recipe.pop("resume_from_checkpoint").exists()
    tunewright.train(recipe, resume_from_checkpoint=Path(recipe["output_dir"], "checkpoint-2"))
    assert_same_run(recipe["output_dir"], unbroken())


def test_the_best_checkpoint_is_one_that_the_folder_has(recipe, tmp_path):
    recipe |= {"eval_dataset": "chat", "eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    first = tunewright.train(recipe, output_dir=tmp_path / "first", max_steps=4).output_dir
    run = tunewright.train(
        recipe, resume_from_checkpoint=first / "checkpoint-4", load_best_model_at_end=True
    ).output_dir
    assert json.loads((run / "trainer_state.json").read_text())["best_model_checkpoint"] == str(run / "checkpoint-6")
