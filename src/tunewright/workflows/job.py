"""What training and evaluating share, on one rank: rehearse, plan, load."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from tunewright.data import PreparedData, prepare_data
from tunewright.data.encoding import load_encoder, load_tokenizer
from tunewright.devices import DTYPES, Device
from tunewright.errors import RecipeError
from tunewright.models.assembly import assemble
from tunewright.models.scoring.scorer import Scorer
from tunewright.objectives import objective_for
from tunewright.ops.twin_check import TwinCheck
from tunewright.planning.memory import LONG_KEYS
from tunewright.planning.plan import Machine, Plan
from tunewright.planning.precision import choose_precision
from tunewright.planning.shape import Route
from tunewright.recipe import OptimizerSettings, Recipe, TuningSettings
from tunewright.training.engines.choice import start_engine
from tunewright.training.observer import Observer
from tunewright.training.order import Order
from tunewright.training.ranks.environment import SHRINKS, local_rank, local_ranks, number
from tunewright.training.ranks.group import Group
from tunewright.training.references import Due, References
from tunewright.training.step import Stepper
from tunewright.workflows.blueprint import Blueprint, machine_with

logger = logging.getLogger(__name__)


def untrained(recipe: Recipe) -> Recipe:
    """For running the recipe's model as it is.

    With no adapter to load, a new one is the identity, and spares the fp32 copy that full tuning would plan for.
    """
    tuning = TuningSettings(adapter_name_or_path=recipe.tuning.adapter_name_or_path, lora_rank=1)
    compute = recipe.compute.model_copy(update={"engine": "fsdp", "deepspeed_options": {}, "torch_compile": None})
    return recipe.model_copy(update={"tuning": tuning, "compute": compute, "optimizer": OptimizerSettings()})


def _with_ref_model(recipe: Recipe) -> Recipe:
    """The recipe, naming its `ref_model` as the model."""
    given = recipe.preference
    changes = {"model_name_or_path": given.ref_model, "quantization_bit": given.ref_model_quantization_bit}
    same = given.ref_model == recipe.model.model_name_or_path
    model = recipe.model.model_copy(
        update=changes | {"train_from_scratch": False} | ({} if same else {"model_revision": "main"})
    )
    if not load_tokenizer(model).get_vocab().items() >= load_tokenizer(recipe.model).get_vocab().items():
        raise RecipeError(
            f"ref_model: {given.ref_model} has another vocabulary than the model, and both must read the same tokens.",
            "Choose one with the same tokenizer, or remove the key to compare with the model as the run finds it.",
        )
    tuning = TuningSettings(adapter_name_or_path=given.ref_model_adapters)
    compute = recipe.compute if same else recipe.compute.without_fp8()
    return recipe.model_copy(update={"model": model, "tuning": tuning, "compute": compute})


class Job:
    """Making one does all the checks that need no weights, quickest first, and changes no run folder."""

    def __init__(
        self, recipe: Recipe, device: Device, group: Group, prepare: Callable[[], PreparedData] | None = None
    ) -> None:
        self.recipe, self.device, self.group, self.objective = recipe, device, group, objective_for(recipe)
        self.precision, note = choose_precision(recipe.compute, device.card)
        if note and not prepare:
            logger.info(note)
        self.dtype = DTYPES[self.precision]
        self.blueprint = blueprint = Blueprint(recipe, prepare or self._prepare_data)
        empties_weights = recipe.compute.engine == "deepspeed" and recipe.compute.sharding in ("auto", "zero3")
        if blueprint.route is Route.FUSED and empties_weights:  # it fills them only when their own module is called
            blueprint.route = blueprint.rehearsal.fastest_route(list(Route)[1:])

        self.check = TwinCheck(blueprint.shape.widths, self.dtype, device.torch_device, device.probing)
        self.kernels = self.check.admit(device.plain_kernels(), self._used(device.fast_kernels(self.dtype)))
        if not blueprint.rehearsal.passes_with(blueprint.route, device, self.dtype, self.kernels):
            self.kernels = device.plain_kernels()
        self.data = blueprint.data

    def plan(self, data: PreparedData, order: Order, observer: Observer) -> Plan:
        self.encoder = data.encoder or load_encoder(self.recipe.model, self.recipe.encoding)
        summary = self.blueprint.summary(data, order, self._machine())
        for _ in range(number(SHRINKS, 0)):
            summary = replace(summary, plan=summary.plan.shrunk() or summary.plan)
        observer.planned(summary)
        summary.require_fit()
        if summary.plan.compiles:
            self.kernels = self.check.admit(self.kernels, self._used(self.device.compiled_kernels()))
        if summary.plan.longest >= LONG_KEYS:
            at_length = replace(self.check, longest=LONG_KEYS + self.check.longest)
            self.kernels = at_length.admit(self.kernels, self._used(self.device.long_context_kernels(self.dtype)))
        return summary.plan

    def stepper(self, plan: Plan, steps: int, checkpoint: Path | None) -> Stepper:
        recipe, blueprint, device = self.recipe, self.blueprint, self.device
        load = partial(assemble, recipe, blueprint.config, blueprint.adapters, self.encoder, self.dtype, checkpoint)
        scorer = partial(self._scorer, plan)
        engine = start_engine(recipe, plan.memory, steps, device, self.dtype, self.group, load, scorer)
        engine.scorer.lockstep = engine.lockstep
        engine.scorer.neftune_alpha = recipe.optimizer.neftune_noise_alpha
        device.prepare_for_steps()
        return Stepper(engine, self.objective, plan, recipe.schedule.seed)

    def score_apart(self, start: Recipe, references: References, due: Due, data: PreparedData, order: Order) -> None:
        """Loads `ref_model`, or failing that the model of `start`, and frees it once it has given its values."""
        recipe = untrained(_with_ref_model(self.recipe) if self.recipe.preference.ref_model else start)
        data = replace(data, encoder=None)  # that model may have another
        job = Job(recipe, self.device, self.group, lambda: data)
        references.compute(job.stepper(job.plan(data, order, Observer()), 1, None), due)
        del job
        gc.collect()
        self.device.release_memory()

    def _scorer(self, plan: Plan, model: nn.Module) -> Scorer:
        scorer = Scorer(model, self.blueprint.route, self.device, self.dtype, self.kernels, self.blueprint.media)
        if self.precision == "fp8":
            scorer.hold_in_float8()
        elif plan.memory.lays_out:
            scorer.lay_out()
        return scorer

    def _used(self, kernels: dict[str, object]) -> dict[str, object]:
        route = self.blueprint.route
        used = {
            "attention": route.is_flat,
            "softmax": route is not Route.STOCK,
            "float8_product": self.precision == "fp8",
        }
        return {name: kernel for name, kernel in kernels.items() if used.get(name, route is Route.FUSED)}

    def _prepare_data(self) -> PreparedData:
        """One rank on each host fills the cache, and the others then read it."""
        recipe = self.recipe
        # Streaming draws as many rows as the steps of all ranks take.
        accumulation = recipe.schedule.gradient_accumulation_steps * self.group.size
        schedule = recipe.schedule.model_copy(update={"gradient_accumulation_steps": accumulation})
        prepare = partial(prepare_data, recipe.model, encoding=recipe.encoding, schedule=schedule)
        first = None if local_rank() else prepare(recipe.data)
        self.group.wait()
        return first or prepare(recipe.data.model_copy(update={"overwrite_cache": False}))

    def _machine(self) -> Machine:
        """The least of each rank's, so that all make the same plan."""
        self.group.wait()
        mine = machine_with(self.device)
        others = (local_ranks() - 1) * mine.process_bytes
        room = (mine.device_bytes + others) // local_ranks() if mine.card.is_host else mine.device_bytes
        figures = room, (mine.host_bytes or 0) + others, mine.process_bytes, mine.can_compile
        rooms, hosts, processes, compilers = self.group.gather(*figures)
        hosts_together = min(hosts) * self.group.size // local_ranks()
        return Machine(mine.card, self.group.size, min(rooms), hosts_together, max(processes), all(compilers))
