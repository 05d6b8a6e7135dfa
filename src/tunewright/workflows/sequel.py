"""What a recipe for `train` asks for beyond training: `do_predict`, and `do_eval` where nothing is trained."""

import gc
import os
from typing import TYPE_CHECKING

from tunewright.recipe import Recipe
from tunewright.training.ranks.environment import MEETING_FOLDER, is_follower, is_on_first_host
from tunewright.workflows.tuned_recipe import read_tuned_recipe

if TYPE_CHECKING:
    from tunewright.workflows.predict import Progress


def has_sequel(recipe: Recipe) -> bool:
    """It runs in one process: the launcher on the first host, or rank 0 under another launcher."""
    runs_here = MEETING_FOLDER not in os.environ and is_on_first_host() and not is_follower()
    return runs_here and (_only_evaluates(recipe) or _predicts(recipe))


def run_sequel(recipe: Recipe, progress: "Progress | None" = None) -> dict[str, float]:
    metrics: dict[str, float] = {}
    if not has_sequel(recipe):
        return metrics
    if _only_evaluates(recipe):
        from tunewright.workflows.evaluate import evaluate

        metrics |= evaluate(read_tuned_recipe(recipe))
    if _predicts(recipe):
        from tunewright.workflows.predict import predict

        gc.collect()  # training's weights leave before they are loaded again
        metrics |= predict(read_tuned_recipe(recipe), progress=progress).metrics
    return metrics


def _only_evaluates(recipe: Recipe) -> bool:
    return recipe.output.do_eval and not recipe.output.do_train


def _predicts(recipe: Recipe) -> bool:
    return recipe.output.do_predict or (recipe.output.do_eval and recipe.output.predict_with_generate)
