"""Loads the model that `read_tuned_recipe` named onto this machine's device, for `chat`, `api` and Python."""

from tunewright.hub import adapter_folder
from tunewright.inference.model import TunedModel
from tunewright.inference.rewards import RewardModel
from tunewright.models.reward import is_reward_model
from tunewright.models.weights.loading import load_config
from tunewright.recipe import Recipe
from tunewright.workflows.blueprint import working_device


def load(recipe: Recipe) -> TunedModel | RewardModel:
    if scores_answers(recipe):
        return RewardModel(recipe, working_device(recipe.compute.use_cpu))
    return load_to_chat(recipe)


def scores_answers(recipe: Recipe) -> bool:
    adapters = [adapter_folder(name, recipe.model) for name in recipe.tuning.adapter_name_or_path]
    return recipe.encoding.stage == "rm" or is_reward_model(load_config(recipe.model), adapters)


def load_to_chat(recipe: Recipe) -> TunedModel:
    return TunedModel(recipe, working_device(recipe.compute.use_cpu))
