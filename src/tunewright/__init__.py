"""Fine-tuning that works on the first try.

A recipe is the path of a YAML or JSON file, or a mapping of the same keys. Imports are lazy, so that the command line
answers quickly and a mistyped key is found before torch loads.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tunewright.errors import DataError, DeviceError, RecipeError, TrainingError, TunewrightError

if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike

    from tunewright.planning.summary import PlanSummary
    from tunewright.workflows.train import TrainResult

__version__ = "0.1.0"
__all__ = ["DataError", "DeviceError", "RecipeError", "TrainingError", "TunewrightError", "evaluate", "plan", "train"]


def train(recipe: str | PathLike[str] | Mapping[str, Any], **overrides: Any) -> TrainResult:
    """Trains as `tunewright train` does. Notes go to the `tunewright` logger."""
    from tunewright.recipe import read_recipe
    from tunewright.workflows.admission import admit

    admitted = admit(read_recipe(recipe, **overrides))
    from tunewright.workflows.train import train

    return train(admitted)


def plan(
    recipe: str | PathLike[str] | Mapping[str, Any], *, device: str | None = None, devices: int = 1, **overrides: Any
) -> PlanSummary:
    """Whether and how the recipe would run, here or on `devices` cards named `device`."""
    from tunewright.recipe import read_recipe
    from tunewright.workflows.admission import admit

    admitted = admit(read_recipe(recipe, **overrides))
    from tunewright.workflows.plan import plan

    return plan(admitted, device, devices)


def evaluate(recipe: str | PathLike[str] | Mapping[str, Any], **overrides: Any) -> dict[str, float]:
    """Loss, perplexity and token accuracy of the tuned model on the evaluation data."""
    from tunewright.workflows.opening import open_recipe

    opened = open_recipe(recipe, **overrides)
    from tunewright.workflows.evaluate import evaluate

    return evaluate(opened)
