"""Checkpoints: stock weights, the optimizer's tensors in safetensors, and JSON. Loading one runs no code."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from tunewright.errors import RecipeError
from tunewright.training.history import History
from tunewright.training.optimizer import Optimizer
from tunewright.training.run_folder import RunFolder, RunRecord, Stored, read_stored

logger = logging.getLogger(__name__)

MANIFEST, MOMENTS = "checkpoint.json", "optimizer.safetensors"


class Manifest(Stored):
    run: str
    learns: dict[str, Any]
    history: History
    loss_scaler: dict[str, float | int]
    sizes: dict[str, int]  # of the other files, so that a copy that was cut short is noticed


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def fault(self) -> str | None:
        """Why training cannot go on from here."""
        for name, size in self.manifest.sizes.items():
            if not (self.path / name).is_file() or (self.path / name).stat().st_size != size:
                return f"{name} is missing or cut short"
        return None if MOMENTS in self.manifest.sizes else "it was written under save_only_model"

    def restore(self, optimizer: Optimizer) -> None:
        moments = load_file(self.path / MOMENTS)
        for name, parameter in optimizer.parameters.items():
            if getattr(moments.get(f"{name}/exp_avg"), "shape", None) != parameter.shape:
                raise RecipeError(
                    f"{self.path} did not train {name}.", "Resume with the model and tuning that made it."
                )
        optimizer.load_moments(moments)
        if self.manifest.loss_scaler:
            # Another vendor's scaler may have keys that the saved one lacks.
            optimizer.scaler.load_state_dict(optimizer.scaler.state_dict() | self.manifest.loss_scaler)


def seal(folder: Path, record: RunRecord, history: History, optimizer: Optimizer, resumable: bool) -> None:
    """Turns a folder of saved weights into a checkpoint."""
    if resumable:
        save_file(optimizer.moments(), folder / MOMENTS)
    sizes = {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
    manifest = Manifest(
        run=record.run, learns=record.learns, history=history, loss_scaler=optimizer.scaler.state_dict(), sizes=sizes
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")


def checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Those of the folder's own run, oldest first."""
    paths = [folder.path / name for name in folder.record.entries if name.startswith("checkpoint-")]
    manifests = {path: read_stored(path / MANIFEST, Manifest) for path in paths}
    found = [Checkpoint(path, saved) for path, saved in manifests.items() if saved and saved.run == folder.record.run]
    return sorted(found, key=lambda checkpoint: checkpoint.manifest.history.step)


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    for checkpoint in reversed(checkpoints(folder)):
        if not checkpoint.fault:
            return checkpoint
        logger.warning("%s cannot be resumed: %s.", checkpoint.path, checkpoint.fault)
    return None


def named_checkpoint(path: Path) -> Checkpoint:
    manifest = read_stored(path / MANIFEST, Manifest)
    if manifest and not Checkpoint(path, manifest).fault:
        return Checkpoint(path, manifest)
    fault = Checkpoint(path, manifest).fault if manifest else f"it has no readable {MANIFEST}"
    raise RecipeError(
        f"resume_from_checkpoint: {path} cannot be resumed: {fault}.",
        "To start from its weights alone, give it as adapter_name_or_path (a whole model: model_name_or_path).",
    )
