"""The smallest changes that would make a job fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tunewright.hardware import CARDS
from tunewright.planning.plan import Machine, Plan, Workload, make_plan
from tunewright.planning.shape import ModelShape, Route
from tunewright.recipe.settings import ComputeSettings

SHORTEST_CUTOFF = 128


@dataclass(frozen=True)
class Job:
    shape: ModelShape
    route: Route
    work: Workload
    machine: Machine
    settings: ComputeSettings

    def plan(self) -> Plan:
        return make_plan(self.shape, self.route, self.work, self.machine, self.settings)

    def with_settings(self, **changes: object) -> "Job":
        return replace(self, settings=self.settings.model_copy(update=changes))


@dataclass(frozen=True)
class Remedy:
    change: str
    plan: Plan


def remedies(job: Job, with_lora: ModelShape | None) -> list[Remedy]:
    """One of each kind, each enough by itself. Those that leave what is learned alone come first."""
    found = []
    for kind in _recomputing(job), _precision(job), _cutoffs(job), _lora(job, with_lora), _larger_cards(job):
        plans = (Remedy(change, changed.plan()) for change, changed in kind)
        if remedy := next((remedy for remedy in plans if remedy.plan.fits), None):
            found.append(remedy)
    return found


Changes = Iterator[tuple[str, Job]]


def _recomputing(job: Job) -> Changes:
    if job.settings.recompute is False:
        allowed = job.with_settings(gradient_checkpointing=True, disable_gradient_checkpointing=None)
        yield "gradient_checkpointing=true disable_gradient_checkpointing=false", allowed


def _precision(job: Job) -> Changes:
    if job.settings.precision == "fp32":
        yield "precision=auto", job.with_settings(precision="auto")


def _cutoffs(job: Job) -> Changes:
    cutoff = 1 << (job.work.longest - 1).bit_length() - 1
    while cutoff >= SHORTEST_CUTOFF:
        yield f"cutoff_len={cutoff}", replace(job, work=replace(job.work, longest=cutoff))
        cutoff //= 2


def _lora(job: Job, shape: ModelShape | None) -> Changes:
    if shape:
        for change, changed in [("", job := replace(job, shape=shape)), *_cutoffs(job)]:
            yield f"finetuning_type=lora {change}".rstrip(), changed


def _larger_cards(job: Job) -> Changes:
    vendor = "nvidia" if job.machine.card.is_host else job.machine.card.vendor
    for card in sorted(CARDS, key=lambda card: card.memory_bytes):
        if card.vendor == vendor and card.trains:
            machine = replace(job.machine, card=card, device_bytes=card.memory_bytes, host_bytes=None)
            yield f"a card such as {card.name}", replace(job, machine=machine)
