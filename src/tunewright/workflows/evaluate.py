"""`tunewright eval`: the loss of a model as it is, by the path that trains it."""

from dataclasses import replace

from tunewright.errors import RecipeError
from tunewright.recipe import ComputeSettings, OptimizerSettings, Recipe, TuningSettings
from tunewright.training.evaluation import evaluate as evaluate_sets
from tunewright.training.logs import add_results
from tunewright.training.observer import Observer
from tunewright.training.order import Order
from tunewright.training.ranks.group import ALONE
from tunewright.workflows.blueprint import working_device
from tunewright.workflows.job import Job


def evaluate(recipe: Recipe) -> dict[str, float]:
    """The figures also go to `eval_results.json`, if the recipe has an output_dir."""
    if not (recipe.data.eval_dataset or recipe.data.val_size):
        raise RecipeError("There is no evaluation data.", "Give eval_dataset=NAME_OR_FILE.")
    # With no adapter to load, a new one is the identity, and spares the fp32 copy that full tuning would plan for.
    tuning = TuningSettings(adapter_name_or_path=recipe.tuning.adapter_name_or_path, lora_rank=1)
    compute = ComputeSettings(**recipe.compute.model_dump(include={"precision", "bf16", "fp16", "use_cpu"}))
    frozen = recipe.model_copy(update={"tuning": tuning, "compute": compute, "optimizer": OptimizerSettings()})

    job = Job(frozen, working_device(compute.use_cpu), ALONE)
    samples = max(job.data.evaluation.values(), key=len)
    whole = {"max_steps": 1, "per_device_train_batch_size": len(samples), "gradient_accumulation_steps": 1}
    order = Order(len(samples), recipe.schedule.model_copy(update=whole))
    plan = job.plan(replace(job.data, train=samples), order, Observer())
    metrics = evaluate_sets(job.stepper(plan, 1, None), job.data.evaluation, accuracy=True)
    if recipe.output.output_dir:
        add_results(recipe.output.output_dir, "eval", metrics)
    return metrics
