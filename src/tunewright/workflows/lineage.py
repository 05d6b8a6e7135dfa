"""The run that made a model or an adapter, and whether the weights that it was trained on are still there. No torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunewright.errors import RecipeError
from tunewright.recipe import Recipe, read_recipe
from tunewright.training.run_folder import RECORD, SAVED_RECIPE, RunRecord, read_stored
from tunewright.training.run_folder.starting_weights import (
    START_KEYS,
    Start,
    as_setting,
    found,
    names_in,
    recorded,
    whole_path,
)


def run_of(folder: Path) -> Path | None:
    """The run's folder, given it or one of its checkpoints."""
    places = [folder, folder.resolve().parent] if folder.resolve().name.startswith("checkpoint-") else [folder]
    return next((place for place in places if (place / SAVED_RECIPE).is_file() and (place / RECORD).is_file()), None)


def run_behind(recipe: Recipe) -> Path | None:
    """The folder of the run that made the recipe's model."""
    return run_of(Path((recipe.model.model_name_or_path, *recipe.tuning.adapter_name_or_path)[-1]))


def saved_recipe(run: Path) -> Recipe:
    """It names the starting weights where they are now."""
    as_written, learns, places = read_recipe(run / SAVED_RECIPE).resolved(), _learns(run), {}
    for key in START_KEYS:
        pairs = zip(recorded(learns, key), names_in(as_written, key), strict=False)
        if names := [_place_of(start, written, key) for start, written in pairs]:
            places[key] = as_setting(key, names)
    return read_recipe(run / SAVED_RECIPE, **places)


def adapters_beneath(trained: Recipe) -> tuple[str, ...]:
    """Those that were merged into the base, and that the run's own adapter therefore needs."""
    earlier = trained.tuning.adapter_name_or_path
    return earlier if trained.tuning.create_new_adapter else earlier[:-1]


def require_own_base(recipe: Recipe) -> None:
    """An adapter on other weights than it was trained on loads without a fault, and is a model that nobody trained."""
    model, adapters = recipe.model.model_name_or_path, recipe.tuning.adapter_name_or_path
    if not adapters or not (run := run_behind(recipe)):
        return
    require_unreplaced(run, [model, *adapters[:-1]])
    trained = saved_recipe(run)
    beneath = adapters_beneath(trained)
    if len(adapters) <= len(beneath) and whole_path(model) == trained.model.model_name_or_path:
        raise RecipeError(
            f"adapter_name_or_path: {adapters[-1]} was trained on top of {', '.join(beneath)}.",
            f"Set adapter_name_or_path={','.join([*beneath, adapters[-1]])}",
        )


def require_unreplaced(run: Path, names: Iterable[str]) -> None:
    """Of those names that the run began with. Any other is the user's own choice."""
    used, learns, trained = set(map(whole_path, names)), _learns(run), saved_recipe(run).resolved()
    for key in START_KEYS:
        for start, name in zip(recorded(learns, key), names_in(trained, key), strict=False):
            if name in used and start.fingerprint and found(name, key).fingerprint not in (None, start.fingerprint):
                raise RecipeError(
                    f"{key}: {name} holds other weights than when {run} was trained with it.",
                    f"Restore them, or train {run} again. To use the new ones on purpose, give them another path.",
                )


def _learns(run: Path) -> dict[str, Any]:
    record = read_stored(run / RECORD, RunRecord)
    return record.learns if record else {}


def _place_of(start: Start, written: str, key: str) -> str:
    """The record's path is whole. The recipe's may be relative, and so still holds once a project has moved."""
    here = [name for name in (start.name, written) if Path(name).is_absolute() and Path(name).is_dir()]
    if len(set(here)) < 2:  # with no choice to make, no weights are read
        return here[0] if here else written
    return next((name for name in here if start.matches(found(name, key))), start.name)
