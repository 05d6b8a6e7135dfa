"""All that is known of a job before any weight is read. `plan` shows it, and `train` carries it out."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import psutil
import torch
from torch import nn

from tunewright.data import PreparedData, prepare_data
from tunewright.data.media import Media, load_media
from tunewright.devices import Device, open_device
from tunewright.doctor import describe_torch, language, unusable_card
from tunewright.errors import DeviceError, RecipeError
from tunewright.hardware import host_memory
from tunewright.hardware.variables import set_torch_variables
from tunewright.hub import adapter_folder
from tunewright.models.anatomy import trainable_parameters, vision_tower
from tunewright.models.measure import measure
from tunewright.models.scoring.scorer import candidate_routes
from tunewright.models.tuning.trainable import tune_structure
from tunewright.models.vision import vision_parts
from tunewright.models.weights.loading import load_config, random_model
from tunewright.models.weights.positions import stretched
from tunewright.objectives import objective_for
from tunewright.planning.plan import Machine, Workload
from tunewright.planning.remedies import Situation, remedies
from tunewright.planning.savers import Savers
from tunewright.planning.shape import Route
from tunewright.planning.summary import PlanSummary
from tunewright.recipe import Recipe, TuningSettings
from tunewright.training.order import Order
from tunewright.training.rehearsal import Rehearsal
from tunewright.training.update_rules import require_update_rule


def working_device(use_cpu: bool) -> Device:
    """A card that is present but unusable stops the run: falling to the CPU would only look like slowness."""
    set_torch_variables()  # a program may have come here with torch loaded, but some are read at first use
    if not use_cpu and (fault := unusable_card(describe_torch(torch), language(None))):
        raise DeviceError(fault.cause, f"{fault.remedy}\nTo train on the CPU instead, set use_cpu: true.")
    return open_device(use_cpu)


def process_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def machine_with(device: Device) -> Machine:
    held = process_bytes()
    room = device.free_bytes() + (held if device.card.is_host else 0)
    return Machine(device.card, 1, room, host_memory()[1] + held, held, device.can_compile())


class Blueprint:
    """The data is prepared when it is first asked for: at once for a model with a tower, whose route depends on it."""

    def __init__(self, recipe: Recipe, prepare: Callable[[], PreparedData] | None = None) -> None:
        self.recipe = recipe
        self._prepare = prepare or partial(prepare_data, recipe.model, recipe.data, recipe.encoding, recipe.schedule)
        require_update_rule(recipe.optimizer)
        config = load_config(recipe.model)
        self.adapters = [adapter_folder(name, recipe.model) for name in recipe.tuning.adapter_name_or_path]
        self.config = stretched(config, recipe, self.adapters)
        skeleton = self._skeleton(recipe.tuning)
        self.media = None if vision_tower(skeleton) is None else self._media(skeleton)
        self.shape = measure(skeleton, bool(self.media))
        tune = partial(tune_structure, settings=recipe.tuning, adapters=self.adapters)
        self.rehearsal = Rehearsal(self.config, skeleton, tune, self.media)
        self.route = self.rehearsal.fastest_route(candidate_routes(self.config, recipe.encoding.cutoff_len))
        if recipe.compute.precision == "fp8" and self.route is not Route.FUSED:
            raise RecipeError(
                f"precision: fp8 needs our fused layers, which cannot run this {config.model_type} model.",
                "Set precision: bf16.",
            )

    @cached_property
    def data(self) -> PreparedData:
        return self._prepare()

    def summary(self, data: PreparedData, order: Order, machine: Machine) -> PlanSummary:
        recipe, tuning, samples = self.recipe, self.recipe.tuning, data.train
        groups = partial(objective_for(recipe).largest_groups, route=self.route)
        work = Workload(
            longest=max(int(groups(part).max()) for part in [samples, *data.evaluation.values()]),
            step_tokens=int(np.sort(samples.tokens)[-order.samples_per_step :].sum()),
            run_tokens=int(samples.tokens.sum() * order.steps / order.steps_per_epoch),
        )
        job = Situation(self.shape, self.route, work, machine, recipe.compute, Savers.of(recipe))
        plan, fixes = job.plan(), []
        if not plan.fits:
            as_lora = tuning.finetuning_type != "lora" and measure(self._skeleton(TuningSettings()), bool(self.media))
            fixes = remedies(job, as_lora or None)
        name = recipe.model.model_name_or_path
        return PlanSummary(name, tuning.finetuning_type, len(samples), order.samples_per_step, order.steps, plan, fixes)

    def _media(self, skeleton: nn.Module) -> Media | None:
        if kinds := self.data.media_kinds:
            return load_media(self.recipe.model, self.recipe.encoding, kinds)
        seeing = {parameter for part in vision_parts(skeleton) for parameter in part.parameters()}
        if seeing.issuperset(trainable_parameters(skeleton).values()):
            raise RecipeError(
                "freeze_language_model: the data has no images or videos, so nothing that is trained would be reached.",
                "Add data that has some, or set freeze_language_model: false.",
            )
        return None

    def _skeleton(self, tuning: TuningSettings) -> nn.Module:
        with torch.device("meta"):
            return tune_structure(random_model(self.config), tuning, self.adapters)
