"""Fine-tuning that works on the first try.

A recipe is the path of a YAML or JSON file, or a mapping of the same keys. The functions that use a tuned model also
take the folder of a run or of a checkpoint. Notes go to the `tunewright` logger. Imports are lazy, so that the command
line answers quickly and a mistyped key is found before torch loads.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tunewright.errors import DataError, DeviceError, RecipeError, TrainingError, TunewrightError

if TYPE_CHECKING:
    from tunewright.inference.model import TunedModel
    from tunewright.inference.rewards import RewardModel
    from tunewright.planning.summary import PlanSummary
    from tunewright.workflows.export import ExportResult
    from tunewright.workflows.predict import PredictResult
    from tunewright.workflows.train import TrainResult
    from tunewright.workflows.tuned_recipe import Source

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "DeviceError",
    "RecipeError",
    "TrainingError",
    "TunewrightError",
    "evaluate",
    "export",
    "load",
    "plan",
    "predict",
    "serve",
    "train",
]


def train(recipe: Source, **overrides: Any) -> TrainResult:
    """Trains as `tunewright train` does, and then predicts if the recipe says so."""
    from tunewright.recipe import read_recipe
    from tunewright.workflows.admission import admit

    admitted = admit(read_recipe(recipe, **overrides))
    from tunewright.workflows.sequel import run_sequel
    from tunewright.workflows.train import TrainResult, train

    assert admitted.output.output_dir
    metrics = train(admitted).metrics if admitted.output.do_train else {}
    return TrainResult(admitted.output.output_dir, metrics | run_sequel(admitted))


def plan(recipe: Source, *, device: str | None = None, devices: int | None = None, **overrides: Any) -> PlanSummary:
    """Whether and how the recipe would run, here or on `devices` cards named `device`."""
    from tunewright.recipe import read_recipe
    from tunewright.workflows.admission import admit

    admitted = admit(read_recipe(recipe, **overrides))
    from tunewright.workflows.plan import plan

    return plan(admitted, device, devices)


def evaluate(recipe: Source, **overrides: Any) -> dict[str, float]:
    """Loss, perplexity and token accuracy of the tuned model on the evaluation data."""
    from tunewright.workflows.tuned_recipe import read_tuned_recipe

    tuned = read_tuned_recipe(recipe, **overrides)
    from tunewright.workflows.evaluate import evaluate

    return evaluate(tuned)


def predict(recipe: Source, *, compare: bool = False, **overrides: Any) -> PredictResult:
    """Answers the evaluation data and scores the answers. With `compare`, the base model's stand beside them."""
    from tunewright.workflows.tuned_recipe import read_tuned_recipe

    tuned = read_tuned_recipe(recipe, **overrides)
    from tunewright.workflows.predict import predict

    return predict(tuned, compare)


def load(recipe: Source, **overrides: Any) -> TunedModel | RewardModel:
    """The tuned model, with `chat`, `chat_all`, `stream` and `complete`. A reward model has `score`."""
    from tunewright.workflows.tuned_recipe import read_tuned_recipe

    tuned = read_tuned_recipe(recipe, **overrides)
    from tunewright.workflows.tuned_model import load

    return load(tuned)


def export(recipe: Source, **overrides: Any) -> ExportResult:
    """Writes the merged model to `export_dir`, once it has given the tuned model's logits."""
    from tunewright.workflows.tuned_recipe import read_tuned_recipe

    tuned = read_tuned_recipe(recipe, **overrides)
    from tunewright.workflows.export import export

    return export(tuned)


def serve(
    recipe: Source,
    *,
    host: str | None = None,
    port: int | None = None,
    api_key: str | None = None,
    name: str | None = None,
    **overrides: Any,
) -> None:
    """Serves OpenAI's protocol until Ctrl-C. What is not given comes from API_HOST and its like."""
    from tunewright.workflows.serve import Endpoint
    from tunewright.workflows.tuned_recipe import read_tuned_recipe

    tuned = read_tuned_recipe(recipe, **overrides)
    with Endpoint(host, port, api_key, name) as endpoint:
        from tunewright.workflows.tuned_model import load

        endpoint.serve(load(tuned), tuned)
