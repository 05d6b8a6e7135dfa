"""Interrupted runs, and what may and may not happen to an output folder."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

import tunewright
from tests import oracle
from tunewright.recipe import read_recipe
from tunewright.training.observer import Observer
from tunewright.workflows.train import train


class Killed(BaseException):
    pass


class StopAt(Observer):
    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def logged(self, entry):
        if entry["step"] == self.step:
            if not self.action:
                raise Killed
            self.action()


def killed_at(step, recipe, **overrides):
    with pytest.raises(Killed):
        train(read_recipe(recipe, **overrides), StopAt(step))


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


@pytest.mark.slow
def test_kill_9_then_the_same_command(recipe, unbroken, command, run):
    recipe |= {"max_steps": 40, "save_steps": 1, "save_total_limit": 2}
    with subprocess.Popen(command("train", recipe), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(Path(recipe["output_dir"]).glob("checkpoint-[3-9]")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = run("train", recipe)
    assert "Resuming from" in resumed.stderr
    assert_same_run(recipe["output_dir"], unbroken(), tolerance=1e-5)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(recipe, unbroken, caplog):
    killed_at(5, recipe)
    os.truncate(Path(recipe["output_dir"], "checkpoint-4/optimizer.safetensors"), 100)
    tunewright.train(recipe)
    assert "checkpoint-4 cannot be resumed" in caplog.text
    assert_same_run(recipe["output_dir"], unbroken())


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


def test_a_named_checkpoint_continues_with_more_steps(recipe, unbroken):
    recipe |= {"lr_scheduler_type": "constant", "overwrite_output_dir": False}
    run = tunewright.train(recipe, max_steps=4).output_dir
    tunewright.train(recipe, resume_from_checkpoint=run / "checkpoint-4")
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
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(tunewright.RecipeError, match="later Tunewright"):
        tunewright.train(recipe)


def test_a_disk_too_small_for_the_checkpoints_is_found_before_training(recipe, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1_000_000)  # a checkpoint takes about 0.3 MB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(tunewright.RecipeError, match="4 checkpoints need"):
        tunewright.train(recipe)
    tunewright.train(recipe, save_total_limit=1)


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
