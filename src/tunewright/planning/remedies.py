"""The smallest changes that would make a job fit."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tunewright.hardware import CARDS, find_card
from tunewright.planning.plan import Machine, Plan, Workload, make_plan
from tunewright.planning.savers import Savers
from tunewright.planning.shape import ModelShape, Route
from tunewright.recipe import ComputeSettings

SHORTEST_CUTOFF = 128
MORE_DEVICES = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Change:
    settings: dict[str, Any] = field(default_factory=dict)
    card: str | None = None
    devices: int = 1

    def __str__(self) -> str:
        words = [f"{key}={str(value).lower()}" for key, value in self.settings.items()]
        if self.devices > 1:
            words.append(f"on {self.devices} cards")
        elif self.card:
            words.append("on a card")
        if self.card:
            words.append(f"such as {self.card}")
        return " ".join(words)


@dataclass(frozen=True)
class Remedy:
    change: Change
    plan: Plan


@dataclass(frozen=True)
class Situation:
    """All that a plan is made from."""

    shape: ModelShape
    route: Route
    work: Workload
    machine: Machine
    settings: ComputeSettings
    savers: Savers

    def plan(self) -> Plan:
        return make_plan(self.shape, self.route, self.work, self.machine, self.settings, self.savers)

    def changed(self, change: Change, with_lora: ModelShape | None) -> "Situation":
        machine, settings = self.machine, change.settings
        if change.card:
            card = find_card(change.card)
            machine = replace(machine, card=card, device_bytes=card.memory_bytes, host_bytes=None)
        return Situation(
            with_lora if with_lora and "finetuning_type" in settings else self.shape,
            self.route,
            replace(self.work, longest=settings.get("cutoff_len", self.work.longest)),
            replace(machine, devices=change.devices),
            self.settings.model_copy(update={k: v for k, v in settings.items() if k in ComputeSettings.model_fields}),
            replace(self.savers, quantization_bit=settings.get("quantization_bit", self.savers.quantization_bit)),
        )


def remedies(job: Situation, with_lora: ModelShape | None) -> list[Remedy]:
    """The first of each kind that is enough by itself. `with_lora` is the model under LoRA, if it is not already."""
    found = []
    for kind in _kinds(job, has_lora=with_lora is None):
        if job.settings.precision == "fp8":
            kind = list(map(_out_of_fp8_if_need_be, kind))
        plans = (Remedy(change, job.changed(change, with_lora).plan()) for change in kind)
        if remedy := next((remedy for remedy in plans if remedy.plan.fits), None):
            found.append(remedy)
    return found


def _out_of_fp8_if_need_be(change: Change) -> Change:
    """FP8 weights cannot be sharded, offloaded or quantised."""
    if change.settings.keys() & {"sharding", "offload", "quantization_bit"}:
        return replace(change, settings=change.settings | {"precision": "bf16"})
    return change


def _kinds(job: Situation, has_lora: bool) -> Iterator[list[Change]]:
    """Those that leave what is learned alone come first."""

    def here(*choices: dict[str, Any]) -> list[Change]:
        return [Change(settings, devices=job.machine.devices) for settings in choices]

    if job.settings.recompute is False:
        yield here({"gradient_checkpointing": True, "disable_gradient_checkpointing": False})
    if job.settings.precision == "fp32":
        yield here({"precision": "auto"})
    if not job.machine.card.is_host:
        yield here({"offload": "optimizer"}, {"offload": "all"})
    if job.machine.devices > 1:
        yield here({"sharding": "zero3"})
    if not job.machine.card.is_host:
        yield [Change({"sharding": "auto"}, devices=count) for count in MORE_DEVICES if count > job.machine.devices]
    vendor = "nvidia" if job.machine.card.is_host else job.machine.card.vendor
    cards = sorted((card for card in CARDS if card.vendor == vendor and card.trains), key=lambda c: c.memory_bytes)
    yield [Change(card=card.name, devices=job.machine.devices) for card in cards]

    powers = (2**power for power in reversed(range((job.work.longest - 1).bit_length())))
    cutoffs = [{"cutoff_len": cutoff} for cutoff in powers if cutoff >= SHORTEST_CUTOFF]
    yield here(*cutoffs)
    lora = {} if has_lora else {"finetuning_type": "lora"}
    if not has_lora:
        yield here(*(lora | cutoff for cutoff in [{}, *cutoffs]))
    if job.savers.quantization_bit != 4:
        yield here(*(lora | {"quantization_bit": 4} | cutoff for cutoff in [{}, *cutoffs]))
