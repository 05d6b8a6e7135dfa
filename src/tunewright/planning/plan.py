"""Picks micro-batch size, recomputation, sharding and compilation from the memory model."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from tunewright.hardware import Card
from tunewright.planning.memory import LONG_KEYS, WIDEST_REPLAYED_HEAD, Footprint, MemoryModel, Sharding
from tunewright.planning.precision import choose_precision
from tunewright.planning.savers import Savers
from tunewright.planning.shape import KEEP_ALL, ModelShape, Recomputed, Route, TowerShape
from tunewright.recipe import ComputeSettings

# The share of free memory that a plan may use. A CPU's heap fragments, and running out there kills the process.
CARD_HEADROOM, HOST_HEADROOM = 0.97, 0.85
# A micro-batch that keeps the device busy this long gains nothing by growing.
FULL_SECONDS = 0.5
FULL_TOKENS = (2048, 32768)
# Below this, reading the weights outlasts the arithmetic, and recomputing to fit more tokens is the faster choice.
STARVED_TOKENS = 256
# Each micro-batch of a sharded model moves its weights between devices, which only a large one hides.
STARVED_SHARDED_TOKENS = 8192
UTILISATION = 0.5
# Compiling takes about twenty seconds. It saves a card a tenth of a step or more, and a CPU a fifteenth.
CARD_COMPILE_REPAID_SECONDS, HOST_COMPILE_REPAID_SECONDS = 200, 300
SLOW_TRIAL_SECONDS = 10
LAYING_OUT_REPAID_TOKENS = 4096  # on each rank


@dataclass(frozen=True)
class Workload:
    longest: int  # tokens of the longest sequence
    step_tokens: int  # the most that a step can hold, over all devices
    run_tokens: int


@dataclass(frozen=True)
class Machine:
    card: Card
    devices: int
    device_bytes: int  # what the run may use on each device
    host_bytes: int | None  # unknown for a machine that is not here
    process_bytes: int
    can_compile: bool

    @property
    def headroom(self) -> float:
        return HOST_HEADROOM if self.card.is_host else CARD_HEADROOM


@dataclass(frozen=True)
class Plan:
    machine: Machine
    memory: MemoryModel
    longest: int
    budget: int  # tokens in a micro-batch; a longer sequence has one to itself
    recompute: bool | None  # the user's demand
    compiles: bool

    @property
    def room(self) -> int:
        return int(self.machine.headroom * self.machine.device_bytes)

    def recomputed(self, tokens: int) -> Recomputed:
        """The least to recompute so that a micro-batch of `tokens` fits, or failing that the most."""
        rungs = self.memory.ladder
        if self.recompute is False:
            return KEEP_ALL
        if self.recompute:
            rungs = [rung for rung in rungs if rung.layers == rungs[-1].layers]
        return rungs[
            bisect_left(rungs[:-1], True, key=lambda rung: self.memory.on_device(tokens, rung).total <= self.room)
        ]

    @property
    def most_recomputed(self) -> Recomputed:
        return self.recomputed(max(self.budget, self.longest))

    def footprint(self, tokens: int) -> Footprint:
        return self.memory.on_device(tokens, self.recomputed(tokens))

    @property
    def peak(self) -> Footprint:
        return max(map(self.footprint, (self.budget, self.longest)), key=lambda footprint: footprint.total)

    @property
    def host_peak(self) -> Footprint:
        return self.memory.on_host(max(self.budget, self.longest), self.most_recomputed)

    @property
    def effort(self) -> tuple[int, Recomputed]:
        """Plans that agree on this are equally fast."""
        return self.budget, self.most_recomputed

    @property
    def fits_device(self) -> bool:
        return self.peak.total <= self.room

    @property
    def fits(self) -> bool:
        host = self.machine.host_bytes
        return self.fits_device and (host is None or self.host_peak.total <= host)

    @property
    def tries_worst_batch(self) -> bool:
        """Before step 1, unless that is both slow and sure to pass: a long sample in under half of a CPU's memory."""
        seconds = max(self.budget, self.longest) / (UTILISATION * _peak_tokens_per_second(self.memory))
        return not (self.machine.card.is_host and seconds > SLOW_TRIAL_SECONDS and 2 * self.peak.total < self.room)

    def largest_batch(self, limit: int) -> int:
        """The most tokens, up to `limit`, that fit one micro-batch."""
        return bisect_left(range(1, limit + 1), True, key=lambda tokens: self.footprint(tokens).total > self.room)

    def shrunk(self) -> "Plan | None":
        """A plan for less memory than this one turned out to need, or None when there is nothing left to give."""
        fixed = self.memory.on_device(0, KEEP_ALL).total
        machine = replace(
            self.machine, device_bytes=int((fixed + (self.peak.total - fixed) // 2) / self.machine.headroom)
        )
        budget = max(self.budget // 2, min(self.budget, 64))
        smaller = replace(self, machine=machine, memory=replace(self.memory, replays=False), budget=budget)
        return smaller if smaller.peak.total < self.peak.total or smaller.budget < self.budget else None


def make_plan(
    shape: ModelShape, route: Route, work: Workload, machine: Machine, settings: ComputeSettings, savers: Savers
) -> Plan:
    """With `sharding: auto`, the least sharding that fits."""
    if not savers.can_shard:  # so no remedy suggests it
        settings = settings.model_copy(update={"sharding": "none", "offload": "none"})
    choices: list[Sharding] = ["none", "zero2", "zero3"] if settings.sharding == "auto" else [settings.sharding]
    if settings.offload != "none":  # what is offloaded is held in shards
        choices = ["zero3"] if settings.offload == "all" else [one for one in choices if one != "none"] or ["zero2"]
    elif machine.devices == 1 and settings.engine != "deepspeed":
        choices = ["none"]
    precision, _ = choose_precision(settings, machine.card)
    if precision == "fp8":  # its weights are no longer parameters that could be sharded
        choices = [one for one in choices if one != "zero3"]
    for sharding in choices:
        memory = MemoryModel(
            shape,
            route,
            precision,
            machine.card,
            machine.process_bytes,
            machine.devices,
            sharding,
            settings.offload,
            savers=savers,
        )
        if settings.offload != "none" and not machine.card.is_host:
            pinned = replace(memory, pins=True)
            memory = pinned if pinned.on_host().total <= (machine.host_bytes or 0) else memory
        plan, once = (_plan(one, work, machine, settings) for one in (memory, replace(memory, reduces_once=True)))
        several_batches = work.step_tokens > plan.budget * machine.devices
        if memory.is_sharded and several_batches and once.fits and once.effort == plan.effort:
            return once
        if plan.fits and not plan.most_recomputed.on_host:
            break
    return _laid_out(plan, work) if machine.card.is_host else _replayed(plan, work, settings)


def _replayed(plan: Plan, work: Workload, settings: ComputeSettings) -> Plan:
    """Worth slightly smaller micro-batches, as those are the ones that it speeds up most."""
    memory, card, shape = plan.memory, plan.machine.card, plan.memory.shape
    has_kernels = card.vendor == "nvidia" and card.fused_attention and memory.precision != "fp32"
    is_short_text = work.longest < LONG_KEYS and shape.tower == TowerShape()
    is_whole = not memory.is_sharded and settings.engine != "deepspeed"
    suits = memory.route is Route.FUSED and shape.widths.head <= WIDEST_REPLAYED_HEAD
    suits = suits and shape.joinable_adapters and shape.layers_with_gradients > 1  # the last layer is not recorded
    if not (has_kernels and is_short_text and is_whole and suits) or settings.torch_compile is False:
        return plan
    replayed = _plan(replace(memory, replays=True), work, plan.machine, settings)
    return replayed if replayed.fits and not replayed.most_recomputed else plan


def _laid_out(plan: Plan, work: Workload) -> Plan:
    """It saves a twentieth to a third of a CPU's step, which is worth only memory that is plainly to spare."""
    memory = plan.memory
    has_whole_weights = not (memory.is_sharded or memory.savers.quantization_bit or memory.precision == "fp8")
    suits = memory.card.is_host and memory.route is Route.FUSED and memory.frozen_bytes and has_whole_weights
    if not suits or work.run_tokens < LAYING_OUT_REPAID_TOKENS * memory.devices:
        return plan
    roomier = replace(plan, memory=replace(memory, lays_out=True))
    return roomier if roomier.effort == plan.effort and 2 * roomier.peak.total < plan.room else plan


def _peak_tokens_per_second(memory: MemoryModel) -> float:
    return memory.card.matmul_flops / (4 * memory.shape.parameters + 2 * memory.shape.trainable)


def _plan(memory: MemoryModel, work: Workload, machine: Machine, settings: ComputeSettings) -> Plan:
    card, shape, route = memory.card, memory.shape, memory.route
    tokens_per_second = _peak_tokens_per_second(memory)
    seconds = work.run_tokens / (UTILISATION * tokens_per_second * machine.devices)
    long_run = seconds > (HOST_COMPILE_REPAID_SECONDS if card.is_host else CARD_COMPILE_REPAID_SECONDS)
    compiles = machine.can_compile and (long_run if settings.torch_compile is None else settings.torch_compile)

    full = min(max(int(FULL_SECONDS * tokens_per_second), FULL_TOKENS[0]), FULL_TOKENS[1])
    moves_weights = not card.is_host and (memory.shards_frozen or (memory.is_sharded and shape.trains_layers))
    full, starved = (FULL_TOKENS[1], STARVED_SHARDED_TOKENS) if moves_weights else (full, STARVED_TOKENS)
    wanted = min(settings.micro_batch_tokens or full, -(-work.step_tokens // machine.devices))
    if route in (Route.SINGLE, Route.STOCK):
        wanted = min(wanted, work.longest)
    plan = Plan(machine, memory, work.longest, wanted, settings.recompute, compiles)
    without_recomputing = replace(plan, recompute=bool(settings.recompute)).largest_batch(wanted)
    floor = wanted if settings.micro_batch_tokens else min(wanted, starved)
    return replace(plan, budget=max(without_recomputing, plan.largest_batch(floor), 1))
