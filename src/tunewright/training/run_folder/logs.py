"""The logs that LLaMA-Factory's users and their scripts read."""

import json
import logging
from datetime import timedelta
from pathlib import Path
from typing import Any

from tunewright.recipe.settings import OutputSettings
from tunewright.training.run_folder import History, RunFolder

logger = logging.getLogger(__name__)

TRAINER_LOG, BOARD = "trainer_log.jsonl", "runs"
NOT_METRICS = ("step", "elapsed_seconds")
_RESPELLED = (*NOT_METRICS, "learning_rate", "num_input_tokens_seen")  # trainer_log.jsonl has its own names for these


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
