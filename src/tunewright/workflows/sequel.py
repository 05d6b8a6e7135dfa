"""What a recipe for `train` asks for beyond training: `do_predict`, and `do_eval` where nothing is trained."""

import gc
import os
from typing import TYPE_CHECKING

from tunewright.recipe import Recipe
from tunewright.training.ranks.environment import MEETING_FOLDER, is_follower, number
from tunewright.workflows.opening import open_recipe

if TYPE_CHECKING:
    from tunewright.workflows.predict import Progress


def run_sequel(recipe: Recipe, progress: "Progress | None" = None) -> dict[str, float]:
    """Runs in one process: the launcher on the first host, or rank 0 under another launcher."""
    output, metrics = recipe.output, dict[str, float]()
    if MEETING_FOLDER in os.environ or is_follower() or number("NODE_RANK", 0):
        return {}
    if output.do_eval and not output.do_train:
        from tunewright.workflows.evaluate import evaluate

        metrics |= evaluate(open_recipe(recipe))
    if output.do_predict or (output.do_eval and output.predict_with_generate):
        from tunewright.workflows.predict import predict

        gc.collect()  # training's weights leave before they are loaded again
        metrics |= predict(open_recipe(recipe), progress=progress).metrics
    return metrics
