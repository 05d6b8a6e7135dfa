"""Whether a recipe is the run that its output folder holds, and where that run goes on from."""

import logging
from pathlib import Path
from typing import Any

from tunewright.data import Samples
from tunewright.errors import RecipeError
from tunewright.recipe import PREFERENCE_STAGES, Recipe
from tunewright.training.order import Order
from tunewright.training.run_folder.checkpoint import (
    Checkpoint,
    checkpoint_paths,
    latest_checkpoint,
    named_checkpoint,
    require_undamaged,
)
from tunewright.training.run_folder.folder import SET_ASIDE, RunFolder
from tunewright.training.run_folder.identity import differences, what_is_learned
from tunewright.training.run_folder.records import RECORD, RunRecord

logger = logging.getLogger(__name__)


def find_run(recipe: Recipe, samples: Samples, ranks: int) -> tuple[RunFolder, Order, Checkpoint | None]:
    """The run's own latest checkpoint comes before one that the recipe names, so the same command always resumes."""
    assert recipe.output.output_dir
    folder = RunFolder(recipe.output.output_dir)
    _check_starting_weights(recipe, folder.path)
    order = _order_of(recipe, samples, ranks, folder.found)
    learns, named = _with_named_checkpoint(recipe, folder, what_is_learned(recipe, samples.fingerprint, order))

    continues_here = named is not None and named.lies_in(folder.path)
    folder.record = _record_for(folder, learns, recipe.output.overwrite_output_dir, continues_here)
    folder.record.samples_per_rank = recipe.schedule.samples_per_rank
    if folder.record.finished:
        require_undamaged(folder.path)
        return folder, order, None
    origin = latest_checkpoint(folder) or named
    if origin and (changed := differences(origin.manifest.learns, learns)):
        logger.warning("Continuing %s with other settings: %s.", origin.path, changed)
    if not origin and checkpoint_paths(folder):
        logger.warning("No checkpoint in %s can be resumed, so the run starts over.", folder.path)
    return folder, order, origin


def _check_starting_weights(recipe: Recipe, output_dir: Path) -> None:
    for name in recipe.model.model_name_or_path, *recipe.tuning.adapter_name_or_path:
        start = Path(name).resolve()
        run = start.parent if start.name.startswith("checkpoint-") else start
        if start.is_dir() and run == output_dir.resolve():
            raise RecipeError(f"output_dir: the run would replace {name}, which it starts from.", "Choose another.")
        require_undamaged(start)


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


def _with_named_checkpoint(
    recipe: Recipe, folder: RunFolder, learns: dict[str, Any]
) -> tuple[dict[str, Any], Checkpoint | None]:
    """Reads `resume_from_checkpoint`. Continuing it with other settings makes a run of its own."""
    path = recipe.output.resume_from_checkpoint
    if not path:
        return learns, None
    was_pruned = path.resolve().parent == folder.path.resolve() and not path.exists()
    if was_pruned and folder.found and not differences(folder.found.learns, learns):
        return folder.found.learns, None
    named = named_checkpoint(path)
    before = named.manifest.learns
    if not differences(before, learns):
        return before, named

    if named.step >= learns["steps"]:
        raise RecipeError(
            f"resume_from_checkpoint: {path} is past the last step, {learns['steps']}.",
            "Raise max_steps or num_train_epochs.",
        )
    if before.get("stage") != learns.get("stage") and recipe.encoding.stage in PREFERENCE_STAGES:
        raise RecipeError(
            f"resume_from_checkpoint: {path} was trained in another stage than {recipe.encoding.stage}.",
            "To start from its weights, give it as adapter_name_or_path (a whole model: model_name_or_path).",
        )
    if before.get("optim") != learns.get("optim"):
        raise RecipeError(f"optim: {path} holds another optimizer's state.", "Resume with that optimizer.")
    return learns | {"continues": f"{named.manifest.run} at step {named.step}"}, named


def _record_for(folder: RunFolder, learns: dict[str, Any], overwrite: bool, continues_here: bool) -> RunRecord:
    """The folder's record if this is its run, and otherwise a new one, where that is allowed."""
    found = folder.found
    if not found or not found.learns:
        if not overwrite:
            _require_no_weights(folder)
    elif not differences(found.learns, learns) and found.learns.get("continues") == learns.get("continues"):
        if not (found.finished and overwrite):
            return folder.record.model_copy(update={"learns": found.learns | learns})  # its weights may have moved
    elif not continues_here:
        changed = differences(found.learns, learns) or "it began at another checkpoint"
        if not overwrite:
            raise RecipeError(
                f"output_dir: {folder.path} holds a different run ({changed}).",
                "Choose another output_dir, or set overwrite_output_dir: true to replace it.",
            )
        if not found.finished and checkpoint_paths(folder):
            logger.warning(
                "The unfinished run in %s is a different one (%s). It is not resumed, and overwrite_output_dir "
                "replaces it once the first step is taken.",
                folder.path,
                changed,
            )
    return RunRecord(learns=learns)


def _require_no_weights(folder: RunFolder) -> None:
    path = folder.path
    if weights := [*path.glob("*.safetensors"), *path.glob("*_model.bin"), *path.glob("checkpoint-*")]:
        whose = f"and its {RECORD} is damaged" if folder.record_is_damaged else "which another program wrote"
        raise RecipeError(
            f"output_dir: {path} holds {weights[0].name}, {whose}.",
            f"Choose another output_dir, or set overwrite_output_dir: true to move such files to {SET_ASIDE}/.",
        )
