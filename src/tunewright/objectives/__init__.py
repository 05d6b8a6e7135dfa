"""What is minimised. An objective is a data shape and a plain function of what the scorer gives."""

from tunewright.objectives.base import Objective
from tunewright.objectives.kto import Kto
from tunewright.objectives.pairs import DirectPreference, Reward
from tunewright.objectives.sft import NextToken
from tunewright.recipe import Recipe

__all__ = ["Objective", "objective_for"]


def objective_for(recipe: Recipe) -> Objective:
    stage, settings = recipe.encoding.stage, recipe.preference
    if stage == "dpo":
        return DirectPreference(settings)
    if stage == "kto":
        return Kto(settings)
    return Reward() if stage == "rm" else NextToken()
