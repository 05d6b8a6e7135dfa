"""The logs that LLaMA-Factory's users and their scripts follow while a run goes."""

import json
import logging
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from tunewright.recipe import OutputSettings
from tunewright.training.run_folder.folder import RunFolder
from tunewright.training.run_folder.records import TRAINER_LOG, History

logger = logging.getLogger(__name__)

BOARD = "runs"
_NOT_ON_THE_BOARD = ("step", "elapsed_seconds", "peak_memory_bytes")
_RESPELLED = ("step", "elapsed_seconds", "learning_rate", "num_input_tokens_seen")  # in trainer_log.jsonl


def clock(seconds: float) -> str:
    return str(timedelta(seconds=int(seconds)))


class LiveLogs:
    """`trainer_log.jsonl` and TensorBoard. Both restart from the history, so a resumed run repeats no step.

    A log that cannot be written never costs the run: the disk may have room again by the next checkpoint.
    """

    def __init__(self, folder: RunFolder, settings: OutputSettings, history: History, steps: int) -> None:
        self._path, self._steps, self._board = folder.path / TRAINER_LOG, steps, None
        self._is_behind = False
        folder.own(TRAINER_LOG)
        self._write(history.entries, "w")
        if "tensorboard" in settings.report_to:
            self._board = _open_board(folder, settings.logging_dir, history.step)

    def update(self, history: History) -> None:
        """After one entry has been added."""
        if self._is_behind:  # the file may end in half a line
            self._write(history.entries, "w")
        else:
            self._write(history.entries[-1:], "a")
        if self._board:
            self._draw(self._board, history.entries[-1])

    def close(self) -> None:
        if self._board:
            with suppress(OSError):
                self._board.close()

    def _write(self, entries: list[dict[str, Any]], mode: str) -> None:
        try:
            with self._path.open(mode, encoding="utf-8") as file:
                file.writelines(map(self._line, entries))
            self._is_behind = False
        except OSError as error:
            if not self._is_behind:
                logger.warning("%s cannot be written: %s. It will catch up when it can.", self._path, error.strerror)
            self._is_behind = True

    def _draw(self, board: Any, entry: dict[str, Any]) -> None:
        try:
            for name in entry.keys() - _NOT_ON_THE_BOARD:
                tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
                board.add_scalar(tag, entry[name], entry["step"])
            board.flush()
        except OSError as error:
            _give_up_the_board(error)
            self._board = None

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
    try:
        return SummaryWriter(logging_dir or folder.path / BOARD, purge_step=step + 1 if step else None)
    except OSError as error:
        _give_up_the_board(error)
        return None


def _give_up_the_board(error: OSError) -> None:
    logger.warning("report_to: TensorBoard's file cannot be written (%s), so nothing more goes to it.", error.strerror)
