"""Full disks, kills, rivals for a folder, damaged files and secrets, as `export` and `predict` meet them."""

import json
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import tunewright
from tests import tiny
from tests.inference.full_disk import no_file_over
from tunewright.errors import RecipeError, TunewrightError
from tunewright.inference.export.destination import Destination
from tunewright.workflows import export as exporting
from tunewright.workflows.predict import predict
from tunewright.workflows.tuned_recipe import read_tuned_recipe


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("writer", ["safetensors", "gguf", "scratch"])
def test_a_disk_that_fills_during_an_export_is_named_and_the_earlier_one_stays(adapted, tmp_path, monkeypatch, writer):
    if writer == "gguf":
        pytest.importorskip("gguf")
    if writer == "scratch":
        monkeypatch.setattr(exporting, "MEMORY_SHARE", 0)
    options = {"export_dir": tmp_path / "out", "export_format": "gguf" if writer == "gguf" else "safetensors"}
    tunewright.export(adapted, **options)
    earlier = contents(tmp_path / "out")
    with pytest.raises(TunewrightError, match=r"export_dir: .*out cannot be written"), no_file_over(30_000):
        tunewright.export(adapted, **options)
    assert contents(tmp_path / "out") == earlier


def test_a_disk_that_fills_during_prediction_is_named_and_the_answers_stay(adapted, tmp_path):
    recipe = read_tuned_recipe(adapted["output_dir"], output_dir=tmp_path / "out", max_new_tokens=4)
    journal, counts = tmp_path / "out" / "generated_predictions.partial.jsonl", []
    with pytest.raises(TunewrightError, match=r"output_dir: .*File too large"), ExitStack() as disk:

        def fill_after_two(done, _):
            if done == 2:
                disk.enter_context(no_file_over(journal.stat().st_size + 10))

        predict(recipe, progress=fill_after_two)
    rows = predict(recipe, progress=lambda done, _: counts.append(done)).rows
    assert counts == [2, 3, 4]
    assert rows == tunewright.predict(adapted["output_dir"], output_dir=tmp_path / "whole", max_new_tokens=4).rows


def test_a_kill_at_any_moment_leaves_one_whole_export_or_none_and_a_folder_that_takes_the_next(tmp_path, monkeypatch):
    def export(folder, names, text):
        with Destination(folder, []).staged(0) as (result, _):
            for name in names:
                (result / name).write_text(text)
        return dict.fromkeys(names, text)

    def noting(change):
        def noted(*arguments, **options):
            moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
            return change(*arguments, **options)

        return noted

    out, moments = tmp_path / "out", []
    old = export(out, ["a.safetensors", "b.safetensors", "config.json", "z.json"], "old")
    with monkeypatch.context() as patch:
        for name in "replace", "unlink", "write_text":
            patch.setattr(Path, name, noting(getattr(Path, name)))
        new = export(out, ["a.safetensors", "c.safetensors", "config.json", "z.json"], "newer")
    assert len(moments) > 12
    for folder in moments:
        found = {file.name: file.read_text() for file in folder.glob("[!.]*")}
        assert found in (old, new) or "config.json" not in found
        export(folder, ["config.json"], "next")
        assert [file.name for file in folder.glob("[!.]*")] == ["config.json"]


def test_a_second_job_in_one_folder_is_turned_away_and_the_first_finishes(adapted, tmp_path):
    with Destination(tmp_path / "merged", []).staged(0) as (result, _):
        (result / "config.json").write_text("first")
        with pytest.raises(RecipeError, match="another export is writing"):
            tunewright.export(adapted, export_dir=tmp_path / "merged")
    assert (tmp_path / "merged" / "config.json").read_text() == "first"

    recipe = read_tuned_recipe(adapted["output_dir"], output_dir=tmp_path / "out", max_new_tokens=2)

    def rival(done, _):
        if done == 1:
            with pytest.raises(RecipeError, match="another run is using"):
                predict(recipe)

    assert len(predict(recipe, progress=rival).file.read_text().splitlines()) == 4


@pytest.mark.parametrize(("command", "key"), [(tunewright.export, "export_dir"), (tunewright.predict, "output_dir")])
def test_a_folder_that_cannot_be_made_is_named(adapted, tmp_path, command, key):
    (tmp_path / "file").touch()  # permissions would not stop root
    with pytest.raises(RecipeError, match=f"{key}: .*(Not a directory|file is not a folder)"):
        command(adapted["output_dir"], **{key: tmp_path / "file" / "out"})


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("run/adapter_model.safetensors", r"adapter_model\.safetensors"),
        ("run/adapter_config.json", r"adapter_config\.json"),
        ("base/model.safetensors", r"base.*model\.safetensors"),
        ("base/config.json", r"config\.json"),
        ("base/tokenizer.json", "tokenizer"),
    ],
)
def test_a_file_that_is_cut_short_is_named_by_every_command(adapted, tmp_path, name, said):
    run = shutil.copytree(adapted["output_dir"], tmp_path / "run")
    base = str(shutil.copytree(adapted["model_name_or_path"], tmp_path / "base"))
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    for command in tunewright.export, tunewright.predict, tunewright.load:
        with pytest.raises(RecipeError, match=said):
            command(run, model_name_or_path=base)
    assert not list(run.glob("export/*"))
    (run / "run.json").unlink()  # as another trainer's adapter
    with pytest.raises(RecipeError, match=said):
        tunewright.load(run, model_name_or_path=base)


@pytest.mark.parametrize("saved", [".", "checkpoint-2"])
def test_one_changed_bit_of_a_runs_weights_is_found(adapted, tmp_path, saved):
    file = shutil.copytree(adapted["output_dir"], tmp_path / "run") / saved / "adapter_model.safetensors"
    *start, last = file.read_bytes()
    file.write_bytes(bytes([*start, last ^ 1]))
    with pytest.raises(RecipeError, match=r"adapter_model\.safetensors has been damaged"):
        tunewright.load(file.parent)


def test_an_adapter_that_holds_nan_is_not_exported(adapted, tmp_path):
    file = shutil.copytree(adapted["output_dir"], tmp_path / "run") / "adapter_model.safetensors"
    (file.parent / "run.json").unlink()  # whose digests would tell
    save_file({name: tensor * float("nan") for name, tensor in load_file(file).items()}, file)
    with pytest.raises(TunewrightError, match="not finite, so nothing was exported"):
        tunewright.export(file.parent, export_dir=tmp_path / "out")


def test_names_with_spaces_and_chinese_work_and_no_secret_is_written(model_folder, tmp_path, monkeypatch, caplog):
    pytest.importorskip("gguf")
    caplog.set_level(logging.DEBUG)
    home = tmp_path / "我的 模型 [v1]"
    base = shutil.copytree(model_folder("qwen2"), home / "基座 模型")
    rows = [{"messages": messages} for messages in tiny.conversations(6)]
    (home / "训练 数据.json").write_text(json.dumps(rows))
    for variable in "HF_TOKEN", "MODELSCOPE_API_TOKEN", "API_KEY":
        monkeypatch.setenv(variable, "s3cret")
    recipe = {"model_name_or_path": base, "dataset": home / "训练 数据.json", "output_dir": home / "第 1 次"}
    recipe |= {"val_size": 2, "max_steps": 2, "max_new_tokens": 3, "precision": "fp32"}
    recipe |= dict.fromkeys(["hf_hub_token", "ms_hub_token", "hub_token", "swanlab_api_key"], "s3cret")

    run = tunewright.train(recipe).output_dir
    answers = [row["predict"] for row in tunewright.predict(recipe, compare=True).rows]
    merged = tunewright.export(recipe, export_dir=home / "合并 后").export_dir
    assert tunewright.export(recipe, export_format="gguf").files == ["Modelfile", "model-f16.gguf"]
    assert len(answers) == 2
    replies = [
        tunewright.load(each, precision="fp32").chat("河", max_tokens=4, temperature=0) for each in (run, merged)
    ]
    assert replies[0] == replies[1]
    assert [name for name, content in contents(home).items() if b"s3cret" in content] == []
    assert "s3cret" not in caplog.text
