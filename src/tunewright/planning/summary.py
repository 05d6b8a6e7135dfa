"""A plan as people and scripts read it."""

from dataclasses import asdict, dataclass
from typing import Any

from tunewright.errors import RecipeError
from tunewright.planning.plan import Plan
from tunewright.planning.remedies import Remedy


def gib(size: int, digits: int = 1) -> str:
    return f"{size / 2**30:.{digits}f} GiB"


def _needs(plan: Plan) -> str:
    if plan.memory.offload == "none" and not plan.most_recomputed.on_host:
        return gib(plan.peak.total)
    return f"{gib(plan.peak.total)}, and {gib(plan.host_peak.total)} on the host"


@dataclass(frozen=True)
class PlanSummary:
    model: str
    method: str
    samples: int
    samples_per_step: int
    steps: int
    plan: Plan
    remedies: list[Remedy]

    @property
    def fits(self) -> bool:
        return self.plan.fits

    def as_dict(self) -> dict[str, Any]:
        plan, memory = self.plan, self.plan.memory
        return {
            "fits": plan.fits,
            "peak_bytes": plan.peak.total,
            "available_bytes": plan.room,
            "precision": memory.precision,
            "device": memory.card.name,
            "devices": memory.devices,
            "device_memory": asdict(plan.peak),
            "host_memory": asdict(plan.host_peak),
            "route": memory.route.name.lower(),
            "micro_batch_tokens": plan.budget,
            "recomputed_layers": plan.most_recomputed.layers,
            "recomputed_feed_forwards": plan.most_recomputed.feed_forwards,
            "sharding": memory.sharding,
            "offload": memory.offload,
            "compile": plan.compiles,
            "parameters": memory.shape.parameters,
            "trainable_parameters": memory.shape.trainable,
            "samples_per_step": self.samples_per_step,
            "steps": self.steps,
            "suggestions": [{"change": str(one.change), "peak_bytes": one.plan.peak.total} for one in self.remedies],
        }

    def require_fit(self) -> None:
        plan = self.plan
        if plan.fits:
            return
        if plan.fits_device:
            need, room = f"{gib(plan.host_peak.total)} of host memory", plan.machine.host_bytes or 0
        else:
            need, room = f"{gib(plan.peak.total)} on {plan.memory.card.name}", plan.room
        changes = [f"  {remedy.change}  ({_needs(remedy.plan)})" for remedy in self.remedies]
        raise RecipeError(
            f"This job does not fit: it needs {need}, and {gib(room)} can be used.",
            "\n".join(["Any one of these would make it fit:", *changes]) if changes else "Choose a smaller model.",
        )
