"""`tunewright train`: rehearse, plan, load, train, save."""

import json
import logging
import os
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from tunewright.data import prepare_data
from tunewright.data.encoding import Encoder, load_encoder
from tunewright.devices import Device
from tunewright.errors import RecipeError
from tunewright.models.assembly import assemble
from tunewright.models.loading import place
from tunewright.models.scorer import Scorer
from tunewright.models.storage import save_model
from tunewright.objectives.sft import NextToken
from tunewright.ops.compiled import compiled_kernels
from tunewright.ops.twin_check import TwinCheck
from tunewright.planning.plan import Plan
from tunewright.planning.precision import choose_precision
from tunewright.planning.shape import Route
from tunewright.recipe import Recipe
from tunewright.training.history import History
from tunewright.training.loop import Loop
from tunewright.training.observer import Observer
from tunewright.training.optimizer import Optimizer
from tunewright.training.order import Order
from tunewright.training.resuming import find_run
from tunewright.training.saved_run import SavedRun
from tunewright.training.step import Stepper
from tunewright.workflows.blueprint import DTYPES, Blueprint, machine_with, working_device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    metrics: dict[str, float]  # the content of all_results.json


def train(recipe: Recipe, observer: Observer | None = None, device: Device | None = None) -> TrainResult:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RecipeError("Training runs in one process, on one card.", "Start it without a distributed launcher.")
    job = _TrainingJob(recipe, device or working_device(recipe.compute.use_cpu))
    folder = job.folder
    if folder.record.finished:
        logger.info("%s already holds this run, finished. Set overwrite_output_dir: true to run it again.", folder.path)
    else:
        job.run(observer or Observer())
    return TrainResult(folder.path, json.loads((folder.path / "all_results.json").read_bytes()))


class _TrainingJob:
    """Making one does all the checks that need no weights, quickest first, and changes nothing on disk."""

    def __init__(self, recipe: Recipe, device: Device) -> None:
        self.recipe, self.device = recipe, device
        precision, note = choose_precision(recipe.compute, device.card)
        if note:
            logger.info(note)
        self.dtype = DTYPES[precision]
        self.blueprint = blueprint = Blueprint(recipe)

        self.check = TwinCheck(blueprint.shape.widths, self.dtype, device.torch_device, device.probing)
        self.kernels = self.check.admit(device.plain_kernels(), self._used(device.fast_kernels(self.dtype)))
        if not blueprint.rehearsal.passes_with(blueprint.route, device, self.dtype, self.kernels):
            self.kernels = device.plain_kernels()

        self.data = prepare_data(recipe.model, recipe.data, recipe.encoding, recipe.schedule)
        self.order = Order(len(self.data.train), recipe.schedule)
        self.folder, self.origin = find_run(recipe, self.data.train.fingerprint, self.order)

    def run(self, observer: Observer) -> None:
        recipe, order = self.recipe, self.order
        encoder = load_encoder(recipe.model, recipe.encoding)
        summary = self.blueprint.summary(self.data, order, machine_with(self.device))
        observer.planned(summary)
        summary.require_fit()
        if summary.plan.compiles:
            self.kernels = self.check.admit(self.kernels, self._used(compiled_kernels()))

        history = self.origin.manifest.history.model_copy(deep=True) if self.origin else History()
        saved = SavedRun(self.folder, recipe.output, order, recipe.to_yaml(), self.origin)
        with self.folder.locked(), closing(saved):
            saved.check_disk(summary.plan.memory, history.step, whole_model=recipe.tuning.finetuning_type != "lora")
            stepper = self._stepper(self._load(encoder), summary.plan)
            stepper.rehearse(
                [self.data.train[index] for index in self.data.train.longest.argsort()[-order.samples_per_step :]]
            )
            write_model = partial(save_model, stepper.scorer.model, encoder, recipe.model.model_name_or_path)
            Loop(stepper, self.data, order, recipe.output, saved, write_model, observer, history).run()

    def _used(self, kernels: dict[str, object]) -> dict[str, object]:
        route = self.blueprint.route
        used = {"attention": route.is_flat, "softmax": route is not Route.STOCK}
        return {name: kernel for name, kernel in kernels.items() if used.get(name, route is Route.FUSED)}

    def _load(self, encoder: Encoder) -> nn.Module:
        blueprint, checkpoint = self.blueprint, self.origin.path if self.origin else None
        model = assemble(self.recipe, blueprint.config, blueprint.adapters, encoder, self.dtype, checkpoint)
        place(model, self.device.torch_device, self.dtype)
        return model

    def _stepper(self, model: nn.Module, plan: Plan) -> Stepper:
        optimizer = Optimizer(model, self.recipe.optimizer, self.order.steps, self.device, self.dtype == torch.float16)
        if self.origin:
            self.origin.restore(optimizer)
            logger.info("Resuming from %s.", self.origin.path)
        scorer = Scorer(model, self.blueprint.route, self.device, self.dtype, self.kernels)
        self.device.release_memory()
        return Stepper(scorer, NextToken(), optimizer, plan, self.recipe.schedule.seed)
