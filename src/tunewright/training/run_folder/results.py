"""The results and plots that LLaMA-Factory's users and their scripts read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewright.training.run_folder.folder import RunFolder
from tunewright.training.run_folder.records import ALL_RESULTS, History

if TYPE_CHECKING:
    from tunewright.training.order import Order

PLOTTED = ("loss", "accuracy", "rewards/accuracies", "rewards/chosen", "rewards/margins")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_state(folder: Path, history: History, order: "Order", best: Path | None) -> None:
    state = {
        "global_step": history.step,
        "max_steps": order.steps,
        "epoch": order.epoch(history.step),
        "num_input_tokens_seen": history.tokens,
        "best_model_checkpoint": best and str(best),
        "log_history": history.entries,
    }
    write_json(folder / "trainer_state.json", state)


def read_results(folder: Path) -> dict[str, float]:
    """Empty if the file is missing or damaged: each kind of result also has a file of its own."""
    try:
        return dict(json.loads((folder / ALL_RESULTS).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def add_results(folder: Path, kind: str, metrics: Mapping[str, float]) -> None:
    """Writes the results of a later command beside those that the folder already has."""
    run = RunFolder(folder)
    with run.locked(), run.staged() as staging:
        known = read_results(folder) if ALL_RESULTS in run.record.entries else {}
        others = {name: value for name, value in known.items() if not name.startswith(f"{kind}_")}
        write_json(staging / f"{kind}_results.json", metrics)
        write_json(staging / ALL_RESULTS, dict(sorted((others | dict(metrics)).items())))


def write_results(folder: Path, results: Mapping[str, Mapping[str, float]]) -> None:
    """`train_results.json` and its like, and their union."""
    union = {name: value for metrics in results.values() for name, value in metrics.items()}
    for kind, metrics in {**results, "all": union}.items():
        write_json(folder / f"{kind}_results.json", dict(sorted(metrics.items())))


def plot_losses(folder: Path, history: History) -> None:
    from matplotlib.figure import Figure

    for name in {name for entry in history.entries for name in entry if name.endswith(PLOTTED)} - {"train_loss"}:
        steps, values = zip(*((entry["step"], entry[name]) for entry in history.entries if name in entry), strict=True)
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="step")
        axes.set_ylabel(name, parse_math=False)
        axes.plot(steps, values, color="C0", alpha=0.35, marker="." if len(steps) < 50 else "", label="logged")
        axes.plot(steps, _smoothed(values), color="C0", label="smoothed")
        axes.legend(frameon=False)
        axes.grid(alpha=0.2)
        figure.savefig(folder / f"training_{name.replace('/', '_')}.png", dpi=110)


def _smoothed(values: tuple[float, ...]) -> list[float]:
    """A moving average over about a twentieth of the run."""
    share, smoothed = min(1.0, 20 / len(values)), [values[0]]
    for value in values[1:]:
        smoothed.append(smoothed[-1] + share * (value - smoothed[-1]))
    return smoothed
