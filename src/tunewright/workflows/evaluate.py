"""`tunewright eval`: the loss of a model as it is, by the path that trains it."""

from dataclasses import replace

from tunewright.errors import RecipeError
from tunewright.models.reward import require_reward_model
from tunewright.recipe import ComputeSettings, Recipe
from tunewright.training.evaluation import evaluate as evaluate_sets
from tunewright.training.evaluation import windows_over
from tunewright.training.observer import Observer
from tunewright.training.order import Order
from tunewright.training.ranks.group import ALONE
from tunewright.training.references import References
from tunewright.training.run_folder import add_results
from tunewright.workflows.blueprint import working_device
from tunewright.workflows.job import Job, untrained
from tunewright.workflows.lineage import require_unreplaced, run_behind
from tunewright.workflows.tuned_recipe import before_tuning

_COMPUTE_KEYS = {"precision", "bf16", "fp16", "use_cpu", "micro_batch_tokens"}  # the others are about gradients


def evaluate(recipe: Recipe) -> dict[str, float]:
    """The figures also go to `eval_results.json`, if the recipe has an output_dir."""
    if not (recipe.data.eval_dataset or recipe.data.val_size):
        raise RecipeError("There is no evaluation data.", "Give eval_dataset=NAME_OR_FILE.")
    compute = ComputeSettings(**recipe.compute.model_dump(include=_COMPUTE_KEYS))
    frozen = recipe.model_copy(update={"compute": compute})

    job = Job(untrained(frozen), working_device(compute.use_cpu), ALONE)
    if recipe.encoding.stage == "rm":
        require_reward_model(job.blueprint.config, job.blueprint.adapters)
    samples = max(job.data.evaluation.values(), key=len)
    whole = {"max_steps": 1, "per_device_train_batch_size": len(samples), "gradient_accumulation_steps": 1}
    order = Order(len(samples), recipe.schedule.model_copy(update=whole))
    data, references = replace(job.data, train=samples), References()
    plan = job.plan(data, order, Observer())
    if job.objective.needs_reference:
        due = references.due((each, windows_over(each, 1)) for each in data.evaluation.values())
        job.score_apart(_reference_of(frozen), references, due, data, order)
    metrics = evaluate_sets(job.stepper(plan, 1, None), references.attached(data).evaluation, accuracy=True)
    if recipe.output.output_dir:
        add_results(recipe.output.output_dir, "eval", metrics)
    return metrics


def _reference_of(recipe: Recipe) -> Recipe:
    run, given = run_behind(recipe), recipe.preference
    if given.ref_model:
        if run:
            require_unreplaced(run, [given.ref_model, *given.ref_model_adapters])
        return recipe
    if not (run or recipe.tuning.adapter_name_or_path):
        raise RecipeError(
            f"stage: {recipe.encoding.stage} compares with a reference, and no run's record says which.",
            "Give the run's folder, or set ref_model.",
        )
    return before_tuning(recipe)
