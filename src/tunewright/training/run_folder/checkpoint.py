"""Checkpoints: stock weights, the optimizer's tensors in safetensors, and JSON. Loading one runs no code."""

import logging
import shutil
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from tunewright.errors import RecipeError
from tunewright.training.run_folder.folder import RunFolder
from tunewright.training.run_folder.records import (
    MANIFEST,
    RECORD,
    History,
    Manifest,
    RunRecord,
    digests_of,
    first_damage,
    read_stored,
)

if TYPE_CHECKING:
    from tunewright.training.engines import Engine

logger = logging.getLogger(__name__)

REFERENCES = "reference_log_probs.safetensors"
NOT_THE_MODEL = (MANIFEST, REFERENCES, "trainer_state.json", "optimizer*", "deepspeed*", "zero_to_fp32.py")
# Configs and the tokenizer are left out: people edit them to serve a checkpoint, and resuming does not need them.
TENSOR_FILES = ("*.safetensors", "*.safetensors.index.json", "*/*.pt")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    def lies_in(self, folder: Path) -> bool:
        return self.path.resolve().parent == folder.resolve()

    def why_not_resumable(self) -> str | None:
        """Reads every file of tensors."""
        if not self.manifest.engine:
            return "it was written under save_only_model"
        for name, size in self.manifest.sizes.items():
            if not (self.path / name).is_file() or (self.path / name).stat().st_size != size:
                return f"{name} is missing or cut short"
        return first_damage(self.path, self.manifest.digests)

    def restore(self, engine: "Engine") -> None:
        saved = self.manifest
        if saved.engine != engine.name or (saved.engine == "deepspeed" and saved.ranks != engine.group.size):
            raise RecipeError(
                f"{self.path} was written by engine: {saved.engine} on {saved.ranks} rank(s).",
                "Resume with that engine and, for DeepSpeed, that many ranks.",
            )
        engine.load_state(self.path)

    @property
    def step(self) -> int:
        return self.manifest.history.step

    @property
    def model_digests(self) -> dict[str, str]:
        """Of the weights alone, without what only resuming needs."""
        digests = self.manifest.digests.items()
        return {name: digest for name, digest in digests if not any(fnmatchcase(name, p) for p in NOT_THE_MODEL)}

    def copy_model(self, folder: Path) -> None:
        ignored = shutil.ignore_patterns(*NOT_THE_MODEL)
        shutil.copytree(self.path, folder, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True)


def tensor_digests(folder: Path) -> dict[str, str]:
    paths = [path for pattern in TENSOR_FILES for path in folder.glob(pattern)]
    return digests_of(folder, [path.relative_to(folder).as_posix() for path in paths])


def seal(folder: Path, record: RunRecord, history: History, engine: str | None, ranks: int) -> None:
    """Turns a folder of saved weights and state into a checkpoint."""
    digests = tensor_digests(folder)
    sizes = {name: (folder / name).stat().st_size for name in digests}
    manifest = Manifest(
        run=record.run, learns=record.learns, history=history, engine=engine, ranks=ranks, sizes=sizes, digests=digests
    )
    (folder / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")


def read_checkpoint(path: Path) -> Checkpoint | None:
    manifest = read_stored(path / MANIFEST, Manifest)
    return Checkpoint(path, manifest) if manifest else None


def step_in(name: str) -> int | None:
    """The step that a checkpoint's folder is named for."""
    number = name.removeprefix("checkpoint-")
    return int(number) if number != name and number.isdecimal() else None


def checkpoint_paths(folder: RunFolder) -> list[Path]:
    """Those that we wrote, oldest first."""
    steps = {name: step for name in folder.record.entries if (step := step_in(name)) is not None}
    return [folder.path / name for name in sorted(steps, key=steps.__getitem__) if (folder.path / name).is_dir()]


def checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Those of the folder's own run, oldest first."""
    found = map(read_checkpoint, checkpoint_paths(folder))
    return [checkpoint for checkpoint in found if checkpoint and checkpoint.manifest.run == folder.record.run]


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest of the folder's own run that is whole."""
    for path in reversed(checkpoint_paths(folder)):
        checkpoint = read_checkpoint(path)
        if checkpoint and checkpoint.manifest.run != folder.record.run:
            continue
        if not (fault := _fault(checkpoint)):
            return checkpoint
        logger.warning("%s cannot be resumed: %s.", path, fault)
    return None


def named_checkpoint(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    fault = _fault(checkpoint) if path.is_dir() else "there is no such folder"
    if checkpoint and not fault:
        return checkpoint
    raise RecipeError(
        f"resume_from_checkpoint: {path} cannot be resumed: {fault}.",
        "To start from its weights alone, give it as adapter_name_or_path (a whole model: model_name_or_path).",
    )


def _fault(checkpoint: Checkpoint | None) -> str | None:
    return checkpoint.why_not_resumable() if checkpoint else f"its {MANIFEST} is missing or damaged"


def require_undamaged(folder: Path) -> None:
    """Holds the weights of a result or a checkpoint against their digests. Any other folder passes."""
    saved = read_checkpoint(folder)
    record = read_stored(folder / RECORD, RunRecord)
    digests = saved.model_digests if saved else {}
    if record and record.finished:
        digests = record.digests
    if fault := first_damage(folder, digests):
        raise RecipeError(
            f"The weights in {folder} are not those that were trained: {fault}.",
            "Restore the file, or take it from a checkpoint. Weights changed on purpose belong in a folder of their "
            f"own, without {MANIFEST if saved else RECORD}.",
        )
