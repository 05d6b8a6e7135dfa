"""Loads the model of an opened recipe onto this machine's device, for `chat`, `api` and Python."""

from tunewright.inference.model import TunedModel
from tunewright.recipe import Recipe
from tunewright.workflows.blueprint import working_device


def load(recipe: Recipe) -> TunedModel:
    return TunedModel(recipe, working_device(recipe.compute.use_cpu))
