import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tunewright.errors import RecipeError
from tunewright.training.run_folder import RunRecord, read_stored
from tunewright.workflows.tuned_recipe import before_tuning, read_tuned_recipe


def named(recipe):
    return recipe.model.model_name_or_path, recipe.tuning.adapter_name_or_path, recipe.encoding.default_system


def test_every_way_of_naming_a_run_gives_its_model_and_its_prompts(adapted, tmp_path):
    base, run = adapted["model_name_or_path"], adapted["output_dir"]
    (tmp_path / "train.json").write_text(json.dumps(adapted | {"default_system": "Edited since."}))
    (tmp_path / "chat.yaml").write_text(f"model_name_or_path: {base}\nadapter_name_or_path: {run}\n")
    for words in (
        [run],
        [f"{tmp_path}/train.json"],
        [f"{tmp_path}/train.json", "do_train=false"],
        [f"{tmp_path}/chat.yaml"],
    ):
        assert named(read_tuned_recipe(words)) == (base, (run,), "Be brief.")
    assert named(read_tuned_recipe([f"{run}/checkpoint-2", "default_system=Other."])) == (
        base,
        (f"{run}/checkpoint-2",),
        "Other.",
    )
    assert named(read_tuned_recipe(adapted, adapter_name_or_path=f"{run}/checkpoint-2"))[1] == (f"{run}/checkpoint-2",)
    assert named(before_tuning(read_tuned_recipe(run)))[:2] == (base, ())


def test_a_whole_model_is_its_own_folder_and_remembers_its_base(taught, model_folder):
    recipe = read_tuned_recipe(taught)
    assert named(recipe)[:2] == (str(taught), ())
    assert Path(recipe.encoding.template).parent == taught
    assert before_tuning(recipe).model.model_name_or_path == str(model_folder())


def test_a_moved_run_and_a_bare_adapter_still_open(adapted, tmp_path):
    moved = shutil.copytree(adapted["output_dir"], tmp_path / "moved")
    assert read_tuned_recipe(moved).output.output_dir == moved
    (moved / "run.json").unlink()
    recipe = read_tuned_recipe(moved)
    assert named(recipe)[:2] == (adapted["model_name_or_path"], (str(moved),))
    assert recipe.encoding.template == str(moved / "chat_template.jinja")


@pytest.mark.parametrize("key", ["dataset", "eval_dataset"])
def test_new_data_replaces_the_held_out_share(adapted, key):
    data = read_tuned_recipe(adapted["output_dir"], **{key: "test.json"}).data
    assert (data.dataset, data.eval_dataset, data.val_size) == ((), ("test.json",), 0)


def test_what_cannot_be_opened_says_what_to_do(adapted, tmp_path):
    with pytest.raises(RecipeError, match=r"no finished run\.\nRun `tunewright train`"):
        read_tuned_recipe(adapted, output_dir=tmp_path / "nothing")
    with pytest.raises(RecipeError, match="holds no run"):
        read_tuned_recipe(tmp_path)
    with pytest.raises(RecipeError, match="num_beams"):
        read_tuned_recipe(adapted, num_beams=4)
    stopped = shutil.copytree(adapted["output_dir"], tmp_path / "stopped")
    record = read_stored(stopped / "run.json", RunRecord).model_copy(update={"finished": False})
    (stopped / "run.json").write_text(record.to_json())
    with pytest.raises(RecipeError, match=r"give a checkpoint, such as .*checkpoint-4"):
        read_tuned_recipe(stopped)


def test_naming_the_model_needs_no_torch(adapted):
    code = "import sys, tunewright.workflows.tuned_recipe as t; t.read_tuned_recipe(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, adapted["output_dir"]], text=True)
    assert "torch" not in modules.split()


def test_a_split_that_training_did_not_hold_out_is_refused(adapted):
    with pytest.raises(RecipeError, match="val_size differs from the run's"):
        read_tuned_recipe(adapted["output_dir"], val_size=5)
