"""Checkpoints: stock weights, the optimizer's tensors in safetensors, and JSON. Loading one runs no code."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from tunewright.errors import RecipeError
from tunewright.training.engines import Engine
from tunewright.training.run_folder.folder import RunFolder
from tunewright.training.run_folder.records import MANIFEST, History, Manifest, RunRecord, read_stored

logger = logging.getLogger(__name__)

REFERENCES = "reference_log_probs.safetensors"
NOT_THE_MODEL = (MANIFEST, REFERENCES, "trainer_state.json", "optimizer*", "deepspeed", "zero_to_fp32.py")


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
        return None if self.manifest.engine else "it was written under save_only_model"

    def restore(self, engine: Engine) -> None:
        saved = self.manifest
        if saved.engine != engine.name or (saved.engine == "deepspeed" and saved.ranks != engine.group.size):
            raise RecipeError(
                f"{self.path} was written by engine: {saved.engine} on {saved.ranks} rank(s).",
                "Resume with that engine and, for DeepSpeed, that many ranks.",
            )
        engine.load_state(self.path)


def seal(folder: Path, record: RunRecord, history: History, engine: str | None, ranks: int) -> None:
    """Turns a folder of saved weights and state into a checkpoint."""
    large = [*folder.glob("*.safetensors"), *folder.glob("*/*.pt")]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in large}
    manifest = Manifest(run=record.run, learns=record.learns, history=history, engine=engine, ranks=ranks, sizes=sizes)
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")


def copy_model(checkpoint: Path, folder: Path) -> None:
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns(*NOT_THE_MODEL), dirs_exist_ok=True)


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
