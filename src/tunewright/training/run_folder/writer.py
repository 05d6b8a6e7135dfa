"""Everything that a run writes to its folder, and when the folder becomes its own.

Every rank calls these methods. Rank 0 writes all but the other ranks' optimizer state.
"""

import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tunewright.errors import RecipeError
from tunewright.planning.memory import MemoryModel
from tunewright.planning.summary import gib
from tunewright.recipe import Recipe
from tunewright.training.engines import Engine
from tunewright.training.order import Order
from tunewright.training.references import References
from tunewright.training.run_folder import SAVED_RECIPE, History, RunFolder
from tunewright.training.run_folder.checkpoint import Checkpoint, checkpoints, copy_model, seal
from tunewright.training.run_folder.logs import BOARD, TRAINER_LOG, LiveLogs
from tunewright.training.run_folder.results import plot_losses, write_results, write_state


def check_disk(folder: RunFolder, recipe: Recipe, order: Order, memory: MemoryModel, step: int) -> None:
    settings = recipe.output
    due = order.every(settings.save_strategy, settings.save_steps)
    to_come = 0 if settings.save_strategy == "no" else 1 + sum(step < at < order.steps for at in due)
    weights = memory.trainable_bytes + (0 if recipe.tuning.finetuning_type == "lora" else memory.frozen_bytes)
    checkpoint = weights + (0 if settings.save_only_model else memory.optimizer_bytes)
    # The oldest checkpoint goes only after the newest is whole.
    most = (settings.save_total_limit or math.inf) + 1 + settings.load_best_model_at_end - len(checkpoints(folder))
    kept = int(max(0, min(to_come, most)))
    if (needed := weights + kept * checkpoint) > (free := shutil.disk_usage(folder.path).free):
        raise RecipeError(
            f"output_dir: the result and {kept} checkpoints need {gib(needed)}, and {gib(free)} is free.",
            "Free some space, choose another disk, or set save_total_limit or a larger save_steps.",
        )


@dataclass
class SavedRun:
    folder: RunFolder
    recipe: Recipe
    order: Order
    origin: Checkpoint | None
    engine: Engine
    write_model: Callable[[Path, dict[str, Tensor] | None], None]
    references: References
    _logs: LiveLogs | None = None

    def begin(self, history: History) -> None:
        """Takes over the folder. Called once a step has succeeded, and harmless after that."""
        if self._logs or not self.engine.group.leads:
            return
        keep = {checkpoint.path.name for checkpoint in checkpoints(self.folder)}
        if self.origin and self._continues_here:
            # Continuing from one of the folder's checkpoints replaces what came after it, not what came before.
            step = self.origin.manifest.history.step
            keep |= {self.origin.path.name, BOARD, TRAINER_LOG}
            keep |= {path.name for path in self.folder.path.glob("checkpoint-*") if _step_of(path) < step}
        self.folder.claim(keep)
        with self.folder.staged() as staging:
            (staging / SAVED_RECIPE).write_text(self.recipe.to_yaml(), encoding="utf-8")
        self._logs = LiveLogs(self.folder, self.recipe.output, history, self.order.steps)

    def steps_kept(self) -> list[int]:
        """Of this run's checkpoints, and of the one that it continues if that lies in this folder."""

        def steps() -> list[int]:
            kept = checkpoints(self.folder) + [self.origin] * self._continues_here
            return [checkpoint.manifest.history.step for checkpoint in kept if checkpoint]

        return self.engine.group.from_lead(steps)

    @property
    def _continues_here(self) -> bool:
        return self.origin is not None and self.origin.path.resolve().parent == self.folder.path.resolve()

    def log(self, history: History, entry: dict[str, Any]) -> None:
        history.entries.append(entry)
        if self._logs:
            self._logs.add(entry, self.engine.scorer.device.peak_bytes())

    def checkpoint(self, history: History, resumable: bool, best: int | None) -> Path:
        name, group, weights = f"checkpoint-{history.step}", self.engine.group, self._whole_weights()
        with ExitStack() as publishing:

            def start() -> Path:
                (draft := publishing.enter_context(self.folder.staged()) / name).mkdir()
                self.write_model(draft, weights)
                write_state(draft, history, self.order, None)
                self.references.save(draft)
                return draft

            draft = group.from_lead(start)
            if resumable:
                self.engine.save_state(draft)
            group.wait()
            if group.leads:
                seal(draft, self.folder.record, history, self.engine.name if resumable else None, group.size)
        group.from_lead(lambda: self._prune(history.step, best))
        return self.folder.path / name

    def finish(self, history: History, results: Mapping[str, Mapping[str, float]], best: int | None) -> None:
        """With `best`, the result is the checkpoint of that step."""
        chosen = None if best is None else self.folder.path / f"checkpoint-{best}"
        weights = None if chosen else self._whole_weights()
        if not self.engine.group.leads:
            return
        with self.folder.staged() as staging:
            copy_model(chosen, staging) if chosen else self.write_model(staging, weights)
            write_state(staging, history, self.order, chosen)
            write_results(staging, results)
            if self.recipe.output.plot_loss:
                plot_losses(staging, history)
        self._prune(history.step, best)
        self.folder.finish()

    def close(self) -> None:
        if self._logs:
            self._logs.close()

    def _whole_weights(self) -> dict[str, Tensor] | None:
        return self.engine.whole_weights(frozen_too=self.recipe.tuning.finetuning_type != "lora")

    def _prune(self, step: int, best: int | None) -> None:
        """The newest stays so that the run can resume, and the best so that it can end."""
        if limit := self.recipe.output.save_total_limit:
            steps = [at for old in checkpoints(self.folder) if (at := old.manifest.history.step) <= step]
            steps = sorted(steps, key=lambda at: (at == max(steps), at == best, at))
            self.folder.remove(f"checkpoint-{at}" for at in steps[:-limit] if at != best)


def _step_of(checkpoint: Path) -> float:
    number = checkpoint.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else math.inf
