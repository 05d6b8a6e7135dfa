"""Whether a recipe is the run that its output folder holds, and where that run goes on from."""

import logging
from pathlib import Path

from tunewright.data import Samples
from tunewright.errors import RecipeError
from tunewright.recipe import Recipe
from tunewright.recipe.preference import PREFERENCE_STAGES
from tunewright.training.order import Order
from tunewright.training.run_folder import RECORD, RunFolder, RunRecord, read_stored
from tunewright.training.run_folder.checkpoint import Checkpoint, latest_checkpoint, named_checkpoint
from tunewright.training.run_folder.identity import differences, what_is_learned

logger = logging.getLogger(__name__)


def find_run(recipe: Recipe, samples: Samples, ranks: int) -> tuple[RunFolder, Order, Checkpoint | None]:
    """The run's own latest checkpoint comes before one that the recipe names, so the same command always resumes."""
    output = recipe.output
    assert output.output_dir
    home = output.output_dir.resolve()
    for name in recipe.model.model_name_or_path, *recipe.tuning.adapter_name_or_path:
        start = Path(name).resolve()
        if start.is_dir() and home == (start.parent if start.name.startswith("checkpoint-") else start):
            raise RecipeError(f"output_dir: the run would replace {name}, which it starts from.", "Choose another.")

    record = read_stored(home / RECORD, RunRecord)
    order = _order_of(recipe, samples, ranks, record)
    learns, path = what_is_learned(recipe, samples.fingerprint, order), output.resume_from_checkpoint
    if (
        path
        and record
        and path.resolve().parent == home
        and not path.exists()
        and not differences(record.learns, learns)
    ):
        learns, path = record.learns, None  # save_total_limit has removed it since
    named = named_checkpoint(path) if path else None
    if named and (changed := differences(named.manifest.learns, learns)):
        logger.warning("Continuing %s with other settings: %s.", named.path, changed)
        learns["continues"] = f"{named.manifest.run} at step {named.manifest.history.step}"
        if named.manifest.history.step >= order.steps:
            raise RecipeError(
                f"resume_from_checkpoint: {named.path} is past the last step, {order.steps}.",
                "Raise max_steps or num_train_epochs.",
            )
        if named.manifest.learns.get("stage") != learns.get("stage") and recipe.encoding.stage in PREFERENCE_STAGES:
            raise RecipeError(
                f"resume_from_checkpoint: {named.path} was trained in another stage than {recipe.encoding.stage}.",
                "To start from its weights, give it as adapter_name_or_path (a whole model: model_name_or_path).",
            )
        if named.manifest.learns.get("optim") != learns.get("optim"):
            raise RecipeError(f"optim: {named.path} holds another optimizer's state.", "Resume with that optimizer.")
    elif named:
        learns = named.manifest.learns
    continues = named is not None and named.path.resolve().parent == home
    folder = RunFolder(output.output_dir, learns, output.overwrite_output_dir, continues)
    folder.record.samples_per_rank = recipe.schedule.samples_per_rank
    return folder, order, None if folder.record.finished else latest_checkpoint(folder) or named


def _order_of(recipe: Recipe, samples: Samples, ranks: int, record: RunRecord | None) -> Order:
    """An unfinished run that comes back on another number of cards keeps its samples per step."""
    schedule = recipe.schedule
    if record and not record.finished and record.samples_per_rank == schedule.samples_per_rank:
        before, rest = divmod(record.learns["samples per step"], schedule.samples_per_rank)
        if before != ranks and not rest:
            order = Order(len(samples), schedule, before)
            if not differences(record.learns, what_is_learned(recipe, samples.fingerprint, order)):
                logger.info(
                    "This run began on %d ranks, and keeps its %d samples a step.", before, order.samples_per_step
                )
                return order
    return Order(len(samples), schedule, ranks)
