"""Everything that a run writes to its folder, and when the folder becomes its own."""

import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewright.errors import RecipeError
from tunewright.planning.memory import MemoryModel
from tunewright.planning.summary import gib
from tunewright.recipe.settings import OutputSettings
from tunewright.training.checkpoint import Checkpoint, checkpoints, seal
from tunewright.training.history import History
from tunewright.training.logs import BOARD, TRAINER_LOG, LiveLogs, plot_losses, write_results, write_state
from tunewright.training.optimizer import Optimizer
from tunewright.training.order import Order
from tunewright.training.run_folder import RunFolder

RECIPE = "training_args.yaml"
WriteModel = Callable[[Path], None]


@dataclass
class SavedRun:
    folder: RunFolder
    settings: OutputSettings
    order: Order
    recipe_text: str
    origin: Checkpoint | None
    _logs: LiveLogs | None = None

    def check_disk(self, memory: MemoryModel, step: int, whole_model: bool) -> None:
        due = self.order.every(self.settings.save_strategy, self.settings.save_steps)
        to_come = 0 if self.settings.save_strategy == "no" else 1 + sum(step < at < self.order.steps for at in due)
        trainable = memory.shape.trainable * 4
        weights = trainable + (memory.frozen_bytes if whole_model else 0)
        checkpoint = weights + (0 if self.settings.save_only_model else 2 * trainable)
        # The oldest checkpoint goes only after the newest is whole.
        most = (self.settings.save_total_limit or math.inf) + 1 - len(checkpoints(self.folder))
        kept = int(max(0, min(to_come, most)))
        if (needed := weights + kept * checkpoint) > (free := shutil.disk_usage(self.folder.path).free):
            raise RecipeError(
                f"output_dir: the result and {kept} checkpoints need {gib(needed)}, and {gib(free)} is free.",
                "Free some space, choose another disk, or set save_total_limit or a larger save_steps.",
            )

    def begin(self, history: History) -> None:
        """Takes over the folder. Called once a step has succeeded, and harmless after that."""
        if self._logs:
            return
        keep = {checkpoint.path.name for checkpoint in checkpoints(self.folder)}
        if self.origin and self.origin.path.resolve().parent == self.folder.path.resolve():
            # Continuing from one of the folder's checkpoints replaces what came after it, not what came before.
            step = self.origin.manifest.history.step
            keep |= {self.origin.path.name, BOARD, TRAINER_LOG}
            keep |= {path.name for path in self.folder.path.glob("checkpoint-*") if _step_of(path) < step}
        self.folder.claim(keep)
        with self.folder.staged() as staging:
            (staging / RECIPE).write_text(self.recipe_text, encoding="utf-8")
        self._logs = LiveLogs(self.folder, self.settings, history, self.order.steps)

    def log(self, history: History, entry: dict[str, Any]) -> None:
        history.entries.append(entry)
        if self._logs:
            self._logs.add(entry)

    def checkpoint(self, write_model: WriteModel, history: History, optimizer: Optimizer, resumable: bool) -> Path:
        name = f"checkpoint-{history.step}"
        with self.folder.staged() as staging:
            (staging / name).mkdir()
            write_model(staging / name)
            self._write_state(staging / name, history)
            seal(staging / name, self.folder.record, history, optimizer, resumable)
        self._prune(history.step)
        return self.folder.path / name

    def finish(self, write_model: WriteModel, history: History, results: Mapping[str, Mapping[str, float]]) -> None:
        with self.folder.staged() as staging:
            write_model(staging)
            self._write_state(staging, history)
            write_results(staging, results)
            if self.settings.plot_loss:
                plot_losses(staging, history)
        self._prune(history.step)
        self.folder.finish()

    def close(self) -> None:
        if self._logs:
            self._logs.close()

    def _prune(self, step: int) -> None:
        if limit := self.settings.save_total_limit:
            reached = [old for old in checkpoints(self.folder) if old.manifest.history.step <= step]
            self.folder.remove(old.path.name for old in reached[:-limit])

    def _write_state(self, folder: Path, history: History) -> None:
        write_state(folder, history, self.order.steps, self.order.epoch(history.step))


def _step_of(checkpoint: Path) -> float:
    number = checkpoint.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else math.inf
