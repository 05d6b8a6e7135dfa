"""The logs, results and plots that LLaMA-Factory's users and their scripts read."""

import json
import logging
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from tunewright.recipe.settings import OutputSettings
from tunewright.training.history import History
from tunewright.training.order import Order
from tunewright.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

TRAINER_LOG, BOARD = "trainer_log.jsonl", "runs"
NOT_METRICS = ("step", "elapsed_seconds")
PLOTTED = ("loss", "accuracy", "rewards/accuracies", "rewards/chosen", "rewards/margins")
_RESPELLED = (*NOT_METRICS, "learning_rate", "num_input_tokens_seen")  # trainer_log.jsonl has its own names for these


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def clock(seconds: float) -> str:
    return str(timedelta(seconds=int(seconds)))


class LiveLogs:
    """`trainer_log.jsonl` and TensorBoard. Both restart from the history, so a resumed run repeats no step."""

    def __init__(self, folder: RunFolder, settings: OutputSettings, history: History, steps: int) -> None:
        self._path, self._steps, self._board = folder.path / TRAINER_LOG, steps, None
        folder.own(TRAINER_LOG)
        self._path.write_text("".join(map(self._line, history.entries)), encoding="utf-8")
        if "tensorboard" in settings.report_to:
            self._board = _open_board(folder, settings.logging_dir, history.step)

    def add(self, entry: dict[str, Any], peak_bytes: int) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(self._line(entry | {"peak_memory_bytes": peak_bytes}))
        if self._board:
            for name in entry.keys() - NOT_METRICS:
                tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
                self._board.add_scalar(tag, entry[name], entry["step"])
            self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _line(self, entry: dict[str, Any]) -> str:
        step, elapsed, tokens = entry["step"], entry["elapsed_seconds"], entry["num_input_tokens_seen"]
        line = {
            "current_steps": step,
            "total_steps": self._steps,
            **{name: value for name, value in entry.items() if not name.startswith(("train_", "total_", *_RESPELLED))},
            "accuracy": entry.get("accuracy", entry.get("rewards/accuracies")),
            "lr": entry.get("learning_rate"),
            "epoch": entry["epoch"],
            "percentage": round(100 * step / self._steps, 2),
            "elapsed_time": clock(elapsed),
            "remaining_time": clock(elapsed / max(step, 1) * max(0, self._steps - step)),
            "throughput": round(tokens / elapsed, 2) if step else None,
            "total_tokens": tokens,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None}) + "\n"


def _open_board(folder: RunFolder, logging_dir: Path | None, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        logger.warning("report_to: TensorBoard is not installed (pip install tensorboard), so nothing goes to it.")
        return None
    if logging_dir is None:
        folder.own(BOARD)
    return SummaryWriter(logging_dir or folder.path / BOARD, purge_step=step + 1 if step else None)


def write_state(folder: Path, history: History, order: Order, best: Path | None) -> None:
    state = {
        "global_step": history.step,
        "max_steps": order.steps,
        "epoch": order.epoch(history.step),
        "num_input_tokens_seen": history.tokens,
        "best_model_checkpoint": best and str(best),
        "log_history": history.entries,
    }
    write_json(folder / "trainer_state.json", state)


def add_results(folder: Path, kind: str, metrics: Mapping[str, float]) -> None:
    """Writes the results of a later command beside those that the folder already has."""
    run = RunFolder.existing(folder)
    with run.locked(), run.staged() as staging:
        earlier = folder / "all_results.json"
        known = json.loads(earlier.read_bytes()) if earlier.name in run.record.entries and earlier.exists() else {}
        others = {name: value for name, value in known.items() if not name.startswith(f"{kind}_")}
        write_json(staging / f"{kind}_results.json", metrics)
        write_json(staging / earlier.name, dict(sorted((others | dict(metrics)).items())))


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
