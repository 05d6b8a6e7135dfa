"""All that is known of a job before any weight is read. `plan` shows it, and `train` carries it out."""

from functools import partial

import numpy as np
import psutil
import torch
from torch import nn

from tunewright.data import PreparedData
from tunewright.devices import Device, open_device
from tunewright.doctor import describe_torch, language, unusable_card
from tunewright.errors import DeviceError
from tunewright.hardware import host_memory
from tunewright.hub import adapter_folder
from tunewright.models.loading import load_config, random_model
from tunewright.models.measure import measure
from tunewright.models.scorer import candidate_routes
from tunewright.models.tuning import tune_structure
from tunewright.planning.plan import Machine, Workload
from tunewright.planning.remedies import Job, remedies
from tunewright.planning.summary import PlanSummary
from tunewright.recipe import Recipe, TuningSettings
from tunewright.training.order import Order
from tunewright.training.rehearsal import Rehearsal

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def working_device(use_cpu: bool) -> Device:
    """A card that is present but unusable stops the run: falling to the CPU would only look like slowness."""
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
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.config = load_config(recipe.model)
        self.adapters = [adapter_folder(name, recipe.model) for name in recipe.tuning.adapter_name_or_path]
        skeleton = self._skeleton(recipe.tuning)
        self.shape = measure(skeleton)
        tune = partial(tune_structure, settings=recipe.tuning, adapters=self.adapters)
        self.rehearsal = Rehearsal(self.config, skeleton, tune)
        self.route = self.rehearsal.fastest_route(candidate_routes(self.config, recipe.encoding.cutoff_len))

    def summary(self, data: PreparedData, order: Order, machine: Machine) -> PlanSummary:
        recipe, tuning, samples = self.recipe, self.recipe.tuning, data.train
        work = Workload(
            longest=max(int(part.longest.max()) for part in [samples, *data.evaluation.values()]),
            step_tokens=int(np.sort(samples.tokens)[-order.samples_per_step :].sum()),
            run_tokens=int(samples.tokens.sum() * order.steps / order.steps_per_epoch),
        )
        job = Job(self.shape, self.route, work, machine, recipe.compute)
        plan, fixes = job.plan(), []
        if not plan.fits:
            fixes = remedies(
                job, None if tuning.finetuning_type == "lora" else measure(self._skeleton(TuningSettings()))
            )
        name = recipe.model.model_name_or_path
        return PlanSummary(name, tuning.finetuning_type, len(samples), order.samples_per_step, order.steps, plan, fixes)

    def _skeleton(self, tuning: TuningSettings) -> nn.Module:
        with torch.device("meta"):
            return tune_structure(random_model(self.config), tuning, self.adapters)
