"""Draws a plan."""

from dataclasses import asdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tunewright.planning.plan import Plan
from tunewright.planning.shape import Recomputed
from tunewright.planning.summary import PlanSummary, gib


def _count(number: int) -> str:
    for size, unit in (1e9, "B"), (1e6, "M"):
        if number >= size:
            return f"{number / size:.3g}{unit}"
    return f"{number:,}"


def _recomputed(what: Recomputed, layers: int) -> str:
    if what.layers:
        return f"{what.layers} of {layers} layers" + (", their inputs kept on the host" if what.on_host else "")
    return f"the feed-forward half of {what.feed_forwards} of {layers} layers" if what else "none"


def _recomputation(plan: Plan) -> str:
    if plan.recompute:
        return "every layer, as the recipe asks; that costs about a quarter of the speed"
    if plan.recompute is False:
        return "none, as the recipe asks"
    if not plan.most_recomputed:
        return "none needed"
    layers = plan.memory.shape.layers_with_gradients
    usual, most = _recomputed(plan.recomputed(plan.budget), layers), _recomputed(plan.most_recomputed, layers)
    return usual if most == usual else f"{usual}; for the longest samples, {most}"


def show_plan(console: Console, summary: PlanSummary) -> None:
    plan, memory = summary.plan, summary.plan.memory
    trained = f"{_count(memory.shape.trainable)} of {_count(memory.shape.parameters)} weights train"
    cards = f"{memory.devices} x {memory.card.name}" if memory.devices > 1 else memory.card.name
    route = memory.route.value + ", compiled" * plan.compiles + ", CUDA graphs" * memory.replays
    rows = {
        "Model": f"{summary.model}: {summary.method}, {trained}",
        "Steps": f"{summary.steps:,} of {summary.samples_per_step:,} samples, from {summary.samples:,} samples",
        "Device": f"{cards}, {memory.precision}",
        "Batches": f"up to {plan.budget:,} tokens; {route}",
        "Recompute": _recomputation(plan),
        "Memory": f"{gib(plan.peak.total)} at the peak, of {gib(plan.room)}",
    }
    if memory.devices > 1 or memory.offload != "none":
        rows["Sharding"] = f"{memory.sharding}, offload: {memory.offload}"
    for name, text in rows.items():
        console.print(Text.assemble((f"{name:<11}", "bold"), text))


def show_memory(console: Console, summary: PlanSummary) -> None:
    memory = summary.plan.memory
    sides = {memory.card.name: summary.plan.peak} | ({} if memory.card.is_host else {"host": summary.plan.host_peak})
    table = Table("", box=None, pad_edge=False)
    for side in sides:
        table.add_column(side, justify="right")
    for part in asdict(summary.plan.peak):
        table.add_row(part, *(gib(getattr(footprint, part), 2) for footprint in sides.values()))
    table.add_row("total", *(gib(footprint.total, 2) for footprint in sides.values()), style="bold")
    console.print("", table, "", sep="\n")
    if summary.fits:
        console.print("It fits.", style="green")
