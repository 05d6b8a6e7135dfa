"""Everything that a run writes to its folder, and when the folder becomes its own.

Every rank calls these methods. Rank 0 writes all but the other ranks' optimizer state.
"""

import logging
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
from tunewright.training.run_folder.checkpoint import (
    Checkpoint,
    checkpoint_paths,
    checkpoints,
    read_checkpoint,
    seal,
    step_in,
    tensor_digests,
)
from tunewright.training.run_folder.folder import RunFolder
from tunewright.training.run_folder.logs import BOARD, LiveLogs
from tunewright.training.run_folder.records import MANIFEST, SAVED_RECIPE, TRAINER_LOG, History, first_damage
from tunewright.training.run_folder.results import plot_losses, write_results, write_state

logger = logging.getLogger(__name__)


def check_disk(folder: RunFolder, recipe: Recipe, order: Order, memory: MemoryModel, origin: Checkpoint | None) -> None:
    settings, step = recipe.output, origin.step if origin else 0
    weights = memory.trainable_bytes + (0 if recipe.tuning.finetuning_type == "lora" else memory.frozen_bytes)
    checkpoint = weights + (0 if settings.save_only_model else memory.optimizer_bytes)
    due = order.every(settings.save_strategy, settings.save_steps)
    to_come = 0 if settings.save_strategy == "no" else 1 + sum(step < at < order.steps for at in due)
    if settings.save_total_limit:
        # The oldest checkpoint goes only after the newest is whole, and the best one stays.
        most = settings.save_total_limit + 1 + settings.load_best_model_at_end
        to_come = max(0, min(to_come, most - len(checkpoints(folder))))
    replaced = set(folder.found.entries if folder.found else ()) - _entries_to_keep(folder, origin)
    needed, free = weights + to_come * checkpoint, shutil.disk_usage(folder.path).free + folder.bytes_in(replaced)
    if needed > free:
        raise RecipeError(
            f"output_dir: the result and {to_come} checkpoints need {gib(needed, 2)}, and {gib(free, 2)} is free.",
            "Free some space, choose another disk, or set save_total_limit or a larger save_steps.",
        )


def _entries_to_keep(folder: RunFolder, origin: Checkpoint | None) -> set[str]:
    keep = {checkpoint.path.name for checkpoint in checkpoints(folder)}
    # One whose manifest is damaged may still hold good weights. It stays until the run saves that step again.
    keep |= {path.name for path in checkpoint_paths(folder) if not read_checkpoint(path)}
    if origin and origin.lies_in(folder.path):
        # Continuing from one of the folder's checkpoints replaces what came after it, not what came before.
        steps = {path.name: step_in(path.name) for path in folder.path.glob("checkpoint-*")}
        keep |= {name for name, step in steps.items() if step is not None and step < origin.step}
        keep |= {origin.path.name, BOARD, TRAINER_LOG}
    return keep


@dataclass
class RunWriter:
    folder: RunFolder
    recipe: Recipe
    order: Order
    origin: Checkpoint | None
    engine: Engine
    write_model: Callable[[Path, dict[str, Tensor] | None], None]
    references: References
    _logs: LiveLogs | None = None
    _just_saved: int | None = None  # the step of the last checkpoint that this process wrote

    def begin(self, history: History) -> None:
        """Takes over the folder. Called once a step has succeeded, and harmless after that."""
        if self._logs or not self.engine.group.leads:
            return
        self.folder.claim(_entries_to_keep(self.folder, self.origin))
        with self.folder.staged() as staging:
            (staging / SAVED_RECIPE).write_text(self.recipe.to_yaml(), encoding="utf-8")
        self._logs = LiveLogs(self.folder, self.recipe.output, history, self.order.steps)

    def steps_kept(self) -> list[int]:
        """Of this run's checkpoints, and of the one that it continues if that lies in this folder."""

        def steps() -> list[int]:
            kept = [checkpoint.step for checkpoint in checkpoints(self.folder)]
            if self.origin and self.origin.lies_in(self.folder.path) and self.origin.path.exists():
                kept.append(self.origin.step)
            return kept

        return self.engine.group.from_lead(steps)

    def has_whole_weights(self, step: int) -> bool:
        """Whether the checkpoint of that step can be the result. Says so if it cannot."""

        def check() -> bool:
            saved = read_checkpoint(path := self._path_of(step))
            fault = first_damage(path, saved.model_digests) if saved else f"its {MANIFEST} is missing or damaged"
            if fault:
                logger.warning("%s evaluated best, and cannot be the result: %s.", path, fault)
            return not fault

        return self.engine.group.from_lead(check)

    def log(self, history: History, entry: dict[str, Any]) -> None:
        history.entries.append(entry)
        if self._logs:
            self._logs.update(history)

    def checkpoint(self, history: History, resumable: bool, best: int | None) -> Path:
        path, group, weights = self._path_of(history.step), self.engine.group, self._whole_weights()
        with self.folder.writing(), ExitStack() as publishing:

            def start() -> Path:
                draft = publishing.enter_context(self.folder.staged()) / path.name
                draft.mkdir()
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
        self._just_saved = history.step
        return path

    def finish(self, history: History, results: Mapping[str, Mapping[str, float]], best: int | None) -> None:
        """With `best`, the result is the checkpoint of that step."""
        step = best or history.step
        # A copy spares gathering the weights, writing them and reading them back a second time.
        copies = best is not None or step == self._just_saved
        weights = None if copies else self._whole_weights()
        if not self.engine.group.leads:
            return
        with self.folder.staged() as staging:
            if copies:
                source = read_checkpoint(self._path_of(step))
                assert source
                source.copy_model(staging)
                digests = source.model_digests
            else:
                self.write_model(staging, weights)
                digests = tensor_digests(staging)
            write_state(staging, history, self.order, self._path_of(best) if best else None)
            write_results(staging, results)
            if self.recipe.output.plot_loss:
                plot_losses(staging, history)
        self._prune(history.step, best)
        self.folder.finish(digests)

    def close(self) -> None:
        if self._logs:
            self._logs.close()

    def _path_of(self, step: int) -> Path:
        return self.folder.path / f"checkpoint-{step}"

    def _whole_weights(self) -> dict[str, Tensor] | None:
        return self.engine.whole_weights(frozen_too=self.recipe.tuning.finetuning_type != "lora")

    def _prune(self, step: int, best: int | None) -> None:
        """The newest stays so that the run can resume, and the best so that it can end."""
        if limit := self.recipe.output.save_total_limit:
            steps = [old.step for old in checkpoints(self.folder) if old.step <= step]
            steps = sorted(steps, key=lambda at: (at == max(steps), at == best, at))
            self.folder.remove(self._path_of(at).name for at in steps[:-limit] if at != best)
