"""Typed settings, read from the recipes and commands of LLaMA-Factory and FastChat."""

from tunewright.recipe.preference import PreferenceSettings
from tunewright.recipe.reader import read_arguments, read_recipe
from tunewright.recipe.settings import (
    ComputeSettings,
    DataSettings,
    EncodingSettings,
    ModelSettings,
    OptimizerSettings,
    OutputSettings,
    Recipe,
    Refusal,
    ScheduleSettings,
    TuningSettings,
)

__all__ = [
    "ComputeSettings",
    "DataSettings",
    "EncodingSettings",
    "ModelSettings",
    "OptimizerSettings",
    "OutputSettings",
    "PreferenceSettings",
    "Recipe",
    "Refusal",
    "ScheduleSettings",
    "TuningSettings",
    "read_arguments",
    "read_recipe",
]
