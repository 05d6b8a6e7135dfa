"""From whatever a user has at hand to a recipe that names the tuned model. No torch.

That may be the training recipe, an inference or export recipe, or a folder: a run, a checkpoint, an adapter or a model.
A run's own record decides the model and the template, so that prompts are rendered as they were in training.
"""

import json
import logging
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from tunewright.errors import RecipeError
from tunewright.recipe import SECRET_KEYS, SECTIONS, Recipe, read_recipe
from tunewright.recipe.catalogue import RENAMED
from tunewright.recipe.draft import spelling
from tunewright.recipe.flags import split_command_line
from tunewright.training.run_folder import RECORD, SAVED_RECIPE, RunRecord, read_stored, require_undamaged, step_in
from tunewright.training.run_folder.starting_weights import names_in
from tunewright.workflows.lineage import (
    adapters_beneath,
    require_own_base,
    require_unreplaced,
    run_behind,
    run_of,
    saved_recipe,
)

logger = logging.getLogger(__name__)

Source = str | PathLike[str] | Mapping[str, Any]
SAVED_TEMPLATE = "chat_template.jinja"
_SPLIT_KEYS = ("val_size", "max_samples", "seed", "mix_strategy")
_BASE_KEYS = (
    *("add_tokens", "add_special_tokens", "resize_vocab", "rope_scaling"),
    *("quantization_bit", "quantization_type", "double_quantization"),
)
# Other refusals concern training alone, so a model that was trained elsewhere with them can still be used.
_REFUSED_HERE = (
    *("adapter_folder", "finetuning_type", "mixture_of_depths", "quantization_method", "split_special_tokens"),
    *("tool_format", "num_beams", "eval_num_beams", "generation_num_beams"),
    *("export_legacy_format", "export_quantization_bit"),
)


def read_tuned_recipe(source: Source | Recipe | list[str], /, **overrides: Any) -> Recipe:
    """A list is a command line. The result never asks for training, and its `output_dir` is where results belong."""
    if isinstance(source, list):
        command = split_command_line(source)
        source, overrides = command.file or {}, dict(command.values) | overrides
    overrides = {RENAMED.get(spelling(key), spelling(key)): value for key, value in overrides.items()}
    for key, other in ("eval_dataset", "val_size"), ("val_size", "eval_dataset"):
        if overrides.get(key):
            overrides.setdefault(other, None)

    if isinstance(source, Recipe):
        recipe = _from_settings(source, {})
    elif not isinstance(source, Mapping) and Path(source).expanduser().is_dir():
        recipe = _from_folder(Path(source).expanduser(), overrides)
    else:
        given = read_recipe(source, **overrides)
        recipe = _from_settings(given, overrides)
        if not _is_for_training(given):  # or training has shown them
            for note in given.notes:
                logger.info("%s", note)
    if refused := [refusal.message for refusal in recipe.refusals if refusal.key in _REFUSED_HERE]:
        raise RecipeError("\n".join(refused), "Remove or change each setting named.")
    for name in recipe.model.model_name_or_path, *recipe.tuning.adapter_name_or_path:
        require_undamaged(Path(name))
    require_own_base(recipe)
    if recipe.data.eval_dataset:  # the training data matters only to a share that is held out from it
        recipe = _with(recipe, dataset=(), interleave_probs=())
    return _with(recipe, do_train=False, resume_from_checkpoint=None)


def before_tuning(recipe: Recipe) -> Recipe:
    """The tuned recipe, but naming the model that its training began with."""
    folder = run_behind(recipe)
    if folder:
        trained = saved_recipe(folder)
        require_unreplaced(folder, [trained.model.model_name_or_path, *trained.tuning.adapter_name_or_path])
        if recipe.tuning.adapter_name_or_path:
            return _with(recipe, adapter_name_or_path=trained.tuning.adapter_name_or_path)
        return recipe.model_copy(update={"model": _with(trained, **_secrets(recipe)).model, "tuning": trained.tuning})
    if recipe.tuning.adapter_name_or_path:
        return _with(recipe, adapter_name_or_path=recipe.tuning.adapter_name_or_path[:-1])
    raise RecipeError(
        f"{recipe.model.model_name_or_path} has no adapter and no record of a run, so there is nothing to compare.",
        "Give the run's folder, or the base model and adapter_name_or_path.",
    )


def checkpoints_in(run: Path) -> list[Path]:
    """Newest first."""
    steps = {path: step for path in run.glob("checkpoint-*") if (step := step_in(path.name)) is not None}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def _is_for_training(recipe: Recipe) -> bool:
    """With do_train turned off it still is, if its output_dir holds a run on its model and it names no adapter."""
    folder = recipe.output.output_dir
    if folder is None or recipe.output.do_train:
        return bool(folder and recipe.data.dataset)
    if recipe.tuning.adapter_name_or_path or run_of(folder) != folder:
        return False
    return read_recipe(folder / SAVED_RECIPE).model.model_name_or_path == recipe.model.model_name_or_path


def _from_settings(given: Recipe, overrides: Collection[str]) -> Recipe:
    if given.output.output_dir and _is_for_training(given):
        return _tuned_in(given.output.output_dir, given, overrides)
    return _scoring_its_data(_as_its_adapter_was_trained(given))


def _from_folder(folder: Path, overrides: dict[str, Any]) -> Recipe:
    if run := run_of(folder):
        saved = run / SAVED_RECIPE
        if "dataset" in overrides and "val_size" not in overrides:  # a finished run has no use for training data
            overrides = {"eval_dataset": overrides.pop("dataset"), "val_size": None} | overrides
        return _tuned_in(folder, read_recipe(saved, **{"output_dir": folder} | overrides), overrides)
    if (folder / "adapter_config.json").is_file():
        values = {"model_name_or_path": _base_of(folder), "adapter_name_or_path": [folder]}
        return _scoring_its_data(_as_its_adapter_was_trained(read_recipe(values, **overrides)))
    if (folder / "config.json").is_file():
        return _scoring_its_data(read_recipe({"model_name_or_path": folder}, **overrides))
    raise RecipeError(
        f"{folder} holds no run, adapter or model.", "Give a run's output_dir, or one of its checkpoints."
    )


def _base_of(adapter: Path) -> str | None:
    file = adapter / "adapter_config.json"
    try:
        return dict(json.loads(file.read_bytes())).get("base_model_name_or_path")
    except (OSError, ValueError, TypeError) as error:
        raise RecipeError(f"{file} cannot be read: {error}.", "Copy the adapter again.") from None


def _tuned_in(folder: Path, given: Recipe, overrides: Collection[str]) -> Recipe:
    """`given`, with the model that was saved in `folder` and with all else that its training fixed."""
    run = run_of(folder)
    trained = saved_recipe(run) if run else given
    adapts = trained.tuning.finetuning_type == "lora"
    key = "adapter_name_or_path" if adapts else "model_name_or_path"
    if key in overrides and names_in(given.resolved(), key) != names_in(trained.resolved(), key):
        return given
    record = read_stored(folder / RECORD, RunRecord)
    has_weights = (folder / ("adapter_config.json" if adapts else "config.json")).is_file()
    if not has_weights or (record and record.learns and not record.finished):
        remedy = "Run `tunewright train` first. To use the model that the recipe starts from, add do_train=false."
        if checkpoints := checkpoints_in(folder):
            remedy = f"Finish it with `tunewright train`, or give a checkpoint, such as {checkpoints[0]}."
        raise RecipeError(f"output_dir: {folder} holds no finished run.", remedy)

    moved = [key for key in _SPLIT_KEYS if given.resolved()[key] != trained.resolved()[key]]
    if given.data.val_size and moved:
        raise RecipeError(
            f"{moved[0]} differs from the run's, so val_size would hold out rows that it was trained on.",
            "Leave it as it was, or score other data with eval_dataset.",
        )

    fixed = {name: getattr(trained, name) for name in ("model", "tuning", "encoding", "preference")}
    chosen = {key: value for name in fixed for key, value in getattr(given, name) if key in overrides}
    recipe = _with(given.model_copy(update=fixed), **chosen | _secrets(given))
    if "template" not in overrides and (recipe.encoding.template or "").endswith(".jinja"):
        recipe = _with(recipe, template=str(folder / SAVED_TEMPLATE))  # the user's file may have changed since
    if not adapts:  # the saved config and weights already have all that these asked for
        return _with(recipe, model_name_or_path=str(folder), train_from_scratch=False, rope_scaling="none")
    return _with(recipe, adapter_name_or_path=(*adapters_beneath(recipe), str(folder)), create_new_adapter=False)


def _as_its_adapter_was_trained(recipe: Recipe) -> Recipe:
    """An adapter fits one template and one base, quantised or not. They hold unless the recipe names others."""
    adapters = recipe.tuning.adapter_name_or_path
    if not adapters:
        return recipe
    if run := run_behind(recipe):
        trained = saved_recipe(run)
        values = {key: getattr(trained.model, key) for key in _BASE_KEYS if key not in recipe.model.model_fields_set}
        unset = trained.encoding.model_fields_set - recipe.encoding.model_fields_set - {"template"}
        recipe = _with(recipe, **values, **{key: getattr(trained.encoding, key) for key in unset})
        unset = trained.preference.model_fields_set - recipe.preference.model_fields_set
        recipe = _with(recipe, **{key: getattr(trained.preference, key) for key in unset})
        if recipe.encoding.template not in (None, trained.encoding.template):
            logger.warning("%s was trained on another template than %s.", adapters[-1], recipe.encoding.template)
    saved = Path(adapters[-1]) / SAVED_TEMPLATE
    return _with(recipe, template=str(saved)) if recipe.encoding.template is None and saved.is_file() else recipe


def _scoring_its_data(recipe: Recipe) -> Recipe:
    """Where nothing is trained or held out, `dataset` can only be meant for evaluation."""
    data = recipe.data
    return recipe if data.eval_dataset or data.val_size else _with(recipe, eval_dataset=data.dataset)


def _secrets(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key, value in recipe.model if key in SECRET_KEYS}


def _with(recipe: Recipe, **values: Any) -> Recipe:
    """A copy with values that are already of their fields' types."""
    sections = {
        name: getattr(recipe, name).model_copy(update={k: v for k, v in values.items() if k in section.model_fields})
        for name, section in SECTIONS.items()
    }
    return recipe.model_copy(update=sections)
