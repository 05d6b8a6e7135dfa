"""Typed settings, read from the recipes and commands of LLaMA-Factory and FastChat."""

from tunewright.recipe.keys import is_switched_on
from tunewright.recipe.reader import read_arguments, read_recipe
from tunewright.recipe.sections.compute import ComputeSettings
from tunewright.recipe.sections.data import DataSettings, EncodingSettings
from tunewright.recipe.sections.inference import ExportSettings, GenerationSettings
from tunewright.recipe.sections.model import ModelSettings, TuningSettings
from tunewright.recipe.sections.optimization import OptimizerSettings, ScheduleSettings
from tunewright.recipe.sections.output import OutputSettings
from tunewright.recipe.sections.preference import PAIRED_STAGES, PREFERENCE_STAGES, PreferenceSettings
from tunewright.recipe.settings import FIELDS, SECRET_KEYS, SECTIONS, Recipe, Refusal

__all__ = [
    "FIELDS",
    "PAIRED_STAGES",
    "PREFERENCE_STAGES",
    "SECRET_KEYS",
    "SECTIONS",
    "ComputeSettings",
    "DataSettings",
    "EncodingSettings",
    "ExportSettings",
    "GenerationSettings",
    "ModelSettings",
    "OptimizerSettings",
    "OutputSettings",
    "PreferenceSettings",
    "Recipe",
    "Refusal",
    "ScheduleSettings",
    "TuningSettings",
    "is_switched_on",
    "read_arguments",
    "read_recipe",
]
