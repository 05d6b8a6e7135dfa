"""Ways to make a run go wrong."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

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


def spoiled_copy(recipe, destination, change):
    shutil.copytree(recipe["model_name_or_path"], destination)
    tensors = load_file(destination / "model.safetensors")
    change(tensors)
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    return str(destination)
