"""The data and run folders as the UI sees them. Nothing is remembered: each answer is read from the disk."""

import filecmp
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import psutil

from tunewright.data.sources.files import NOT_DATA, SUFFIXES, data_files
from tunewright.data.sources.registry import REGISTRY
from tunewright.data.sources.text import open_text
from tunewright.errors import DataError, RecipeError, TunewrightError
from tunewright.recipe import read_recipe
from tunewright.recipe.documents import read_document
from tunewright.training.run_folder import LOCK, LOG_FILE, RECORD, SAVED_RECIPE, RunRecord, read_stored
from tunewright.ui.curves import TRAINER_LOG, entries_in
from tunewright.ui.jobs import Failure, Job, modified, tail
from tunewright.workflows.tuned_recipe import checkpoints_in

State = Literal["starting", "running", "finished", "stopped", "failed"]
DEEPEST_RUN = 5  # folders below the runs folder
_CRASHED, _STOPPED = "The command failed", re.compile(r"Stopped at step \d+, and saved|\bKeyboardInterrupt\b")


@dataclass(frozen=True)
class Run:
    """A snapshot: make another to see what has changed."""

    name: str
    path: Path

    @cached_property
    def job(self) -> Job:
        return Job(self.path, "train")

    @property
    def updated(self) -> float:
        return max(self.job.started, modified(self.path / TRAINER_LOG))

    @cached_property
    def is_ours(self) -> bool:
        """Whether the latest attempt was started by the UI, rather than from a terminal."""
        return bool(self.job.started) and (modified(self.job.status) or self.updated) >= self.updated

    @cached_property
    def state(self) -> State:
        if self.job.shell:
            return "running" if modified(self.path / TRAINER_LOG) > self.job.started else "starting"
        if self.is_ours and self.job.exit_code:
            return "stopped" if self.job.was_stopped or _STOPPED.search(self.failure.message) else "failed"
        with suppress(RecipeError):
            record = read_stored(self.path / RECORD, RunRecord)
            if record.finished if record else (self.path / "train_results.json").exists():  # or LLaMA-Factory's
                return "finished"
        if self._trainer():
            return "running"
        _, *crashes = tail(self.path / LOG_FILE).split(_CRASHED)
        is_latest = modified(self.path / LOG_FILE) >= self.updated
        return "failed" if crashes and is_latest and not _STOPPED.search(crashes[-1]) else "stopped"

    @property
    def is_active(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def log(self) -> str:
        return tail(self.job.log if self.is_ours else self.path / LOG_FILE)

    @property
    def failure(self) -> Failure:
        """The command's own words come last, after the traceback that it left in the run's log."""
        if not self.is_ours:
            return Failure(self.log)
        traceback = tail(self.path / LOG_FILE) if f"{LOG_FILE}." in self.log else ""
        return Failure(traceback + self.log, self.job.exit_code)

    @cached_property
    def latest(self) -> dict[str, Any]:
        """The last value of all that was logged lately."""
        entries = entries_in(tail(self.path / TRAINER_LOG, 2**13).splitlines())
        return self.results("train") | {name: value for entry in entries for name, value in entry.items()}

    def results(self, kind: str) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / f"{kind}_results.json").read_bytes()))
        return {}

    @property
    def recipe_file(self) -> Path:
        return self.job.recipe if self.is_ours else self.path / SAVED_RECIPE

    @cached_property
    def settings(self) -> dict[str, Any]:
        with suppress(TunewrightError):
            return read_recipe(self.recipe_file).resolved()
        return {}

    @property
    def models(self) -> list[str]:
        """The names of the result and the checkpoints, newest first."""
        checkpoints = [f"{self.name}/{path.name}" for path in checkpoints_in(self.path)]
        return [self.name, *checkpoints] if self.state == "finished" else checkpoints

    def stop(self) -> None:
        """The run saves a checkpoint, and then ends."""
        if self.job.shell:
            self.job.stop()
        elif trainer := self._trainer():
            with suppress(psutil.Error):
                trainer.terminate()

    def resume(self) -> None:
        self.job.start(recipe=read_document(self.recipe_file)[0] | {"output_dir": str(self.path)})

    def _trainer(self) -> psutil.Process | None:
        """Whoever has the folder's lock open. Trying the lock itself could turn away a run that is just starting."""
        lock = str((self.path / LOCK).resolve())
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error):
                is_python = (process.info["name"] or "").lower().startswith(("python", "tunewright", "pt_"))
                if is_python and any(file.path == lock for file in process.open_files()):
                    return process
        return None


@dataclass(frozen=True)
class Workspace:
    data_dir: Path
    runs_dir: Path

    def runs(self) -> list[Run]:
        """Newest first."""
        found = []
        for folder, below, files in os.walk(self.runs_dir):
            relative = Path(folder).relative_to(self.runs_dir)
            is_run = TRAINER_LOG in files or bool(Job(Path(folder), "train").started)
            if is_run:
                found.append(Run(relative.as_posix(), Path(folder)))
            skipped = (".", "checkpoint-") if is_run else "."
            below[:] = [name for name in below if not name.startswith(skipped) and len(relative.parts) < DEEPEST_RUN]
        return sorted(found, key=lambda run: -run.updated)

    def run(self, name: str) -> Run:
        if not is_inside(self.runs_dir / name, self.runs_dir):
            raise RecipeError(f"{name} is not in {self.runs_dir}.")
        return Run(name, self.runs_dir / name)

    def datasets(self) -> list[tuple[str, str]]:
        """Each as its label, and its name in a recipe."""
        files, registered, registry = [], [], self.data_dir / REGISTRY
        with suppress(DataError, OSError):
            files = [(file.name, str(file)) for file in data_files(self.data_dir) if file != self.data_dir]
        with suppress(DataError, OSError, ValueError, TypeError), open_text(registry, lambda _: None) as text:
            registered = [(name, name) for name in dict(json.load(text))]
        return registered + files

    def keep_upload(self, upload: Path) -> Path:
        """Moves a file into the data folder, beside any other of its name."""
        stem = re.sub(r"[,，]", "_", upload.stem).lstrip(".~") or "data"  # commas separate data sets
        if upload.suffix.lower() not in SUFFIXES or upload.name.lower() in NOT_DATA:
            raise DataError(f"{upload.name} is not a data file.", f"Upload one of {', '.join(SUFFIXES)}.")
        stems = chain([stem], (f"{stem}-{copy}" for copy in count(2)))
        names = (self.data_dir / f"{each}{upload.suffix}" for each in stems)
        target = next(path for path in names if not path.exists() or filecmp.cmp(path, upload, shallow=False))
        self.data_dir.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".upload-", dir=self.data_dir) as staging:  # half a file would pass for data
            return Path(shutil.move(upload, staging)).replace(target)


def is_inside(path: Path, *folders: Path) -> bool:
    """Links that the owner has put in a folder count as part of it."""
    absolute = os.path.abspath
    return any(Path(absolute(path)).is_relative_to(absolute(folder)) for folder in folders)
