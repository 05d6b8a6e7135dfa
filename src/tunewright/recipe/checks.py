"""What training asks of a recipe as a whole. A rule on one section's keys stands in that section."""

from collections.abc import Iterator
from os.path import isdir, realpath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunewright.recipe.settings import Recipe


def training_faults(recipe: "Recipe") -> list[str]:
    return [*_of_the_job(recipe), *_of_evaluation(recipe), *_of_the_output(recipe), *_of_frozen_weights(recipe)]


def _of_the_job(recipe: "Recipe") -> Iterator[str]:
    output, schedule = recipe.output, recipe.schedule
    if output.do_train and not recipe.data.dataset:
        yield "dataset is missing: give a name from dataset_info.json, or the path of a file"
    if not (output.do_train or output.do_eval or output.do_predict):
        yield "do_train is false, and neither do_eval nor do_predict is true: there is nothing to do"
    if recipe.export.export_dir:
        yield "export_dir belongs to `tunewright export`: run that, or remove the key"
    if recipe.data.streaming and schedule.max_steps < 0:
        yield "streaming data has no known length: set max_steps"
    if not schedule.num_train_epochs and schedule.max_steps < 0:
        yield "num_train_epochs is 0: raise it, or set max_steps"


def _of_evaluation(recipe: "Recipe") -> Iterator[str]:
    output = recipe.output
    if (output.load_best_model_at_end or output.early_stopping_steps) and output.eval_strategy == "no":
        yield "load_best_model_at_end and early_stopping_steps compare evaluations: set eval_strategy"
    if recipe.data.val_size or recipe.data.eval_dataset:
        return
    if output.do_predict:
        yield "do_predict has no data: set val_size or eval_dataset"
    askers = {
        "eval_strategy": output.eval_strategy != "no",  # which implies do_eval
        "do_eval": output.do_eval,
        "eval_on_start": output.eval_on_start,
    }
    if asking := [key for key, asks in askers.items() if asks]:
        yield f"{asking[0]} asks for evaluation, which has no data: set val_size or eval_dataset"


def _of_the_output(recipe: "Recipe") -> Iterator[str]:
    folder, model = recipe.output.output_dir, recipe.model.model_name_or_path
    if not folder:
        yield "output_dir is missing: give a folder for the result"
    elif isdir(model) and realpath(folder) == realpath(model):  # noqa: PTH112 (never raises)
        yield "output_dir is the base model's own folder: choose another"


def _of_frozen_weights(recipe: "Recipe") -> Iterator[str]:
    method, compute = recipe.tuning.finetuning_type, recipe.compute
    if recipe.model.quantization_bit and method != "lora" and recipe.output.do_train:
        yield "quantization_bit freezes the weights that it holds: use finetuning_type: lora"
    if compute.precision != "fp8":
        return
    for present, setting, instead in (
        (method != "lora", f"finetuning_type: {method}", "finetuning_type: lora"),
        (recipe.model.quantization_bit, "quantization_bit", "quantization_bit: none"),
        (recipe.tuning.use_dora, "use_dora", "use_dora: false"),
        (compute.engine == "deepspeed", "engine: deepspeed", "engine: fsdp"),
        (compute.sharding == "zero3", "sharding: zero3", "sharding: zero2"),
        (compute.offload == "all", "offload: all", "offload: optimizer"),
    ):
        if present:
            yield (
                f"precision: fp8 is for LoRA's frozen weights, whole on each card, and does not go with {setting}: "
                f"use {instead}, or precision: bf16"
            )
