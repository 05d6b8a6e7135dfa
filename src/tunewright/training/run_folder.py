"""The output folder: whose files are in it, and changes to it that survive a kill at any moment.

`run.json` names the run that lives here and every entry that we wrote, and nothing else is ever removed. Entries are
built in a staging folder and renamed into place, after the record has claimed their names.
"""

import json
import logging
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from tunewright.errors import RecipeError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SAVED_RECIPE = "training_args.yaml"
RECORD, LOCK, STAGING, SET_ASIDE = "run.json", ".tunewright.lock", ".tunewright.staging", "earlier-files"


class Stored(BaseModel):
    format_version: int = FORMAT_VERSION


StoredT = TypeVar("StoredT", bound=Stored)


def read_stored(path: Path, kind: type[StoredT]) -> StoredT | None:
    """None for a file that is absent, damaged or someone else's."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise RecipeError(f"{path} was written by a later Tunewright.", "Upgrade, or choose another output_dir.")
        return kind.model_validate(fields)
    except (OSError, ValueError, ValidationError, KeyError, TypeError):
        return None


class RunRecord(Stored):
    run: str = Field(default_factory=lambda: uuid.uuid4().hex)
    learns: dict[str, Any]  # all that decides the weights; runs that agree on it are the same run
    samples_per_rank: int | None = None
    finished: bool = False
    entries: list[str] = []


class RunFolder:
    """Nothing is changed until `claim`, so a run that fails before its first step leaves the folder as it was."""

    def __init__(self, path: Path, learns: dict[str, Any], overwrite: bool, continues: bool = False) -> None:
        """`continues` says that the recipe resumes one of this folder's checkpoints, with whatever settings."""
        self.path = path
        self._found = read_stored(path / RECORD, RunRecord)
        self.record = RunRecord(learns=learns)
        found = self._found
        if found and not found.learns:  # only results of `eval` or `predict` so far
            found = None
        if found and found.learns == learns and not (found.finished and overwrite):
            self.record = found.model_copy(deep=True)
        elif found and not (overwrite or continues):
            changed = differences(found.learns, learns) or "it began at another checkpoint"
            raise RecipeError(
                f"output_dir: {path} holds a different run ({changed}).",
                "Choose another output_dir, or set overwrite_output_dir: true to replace it.",
            )
        elif not (found or overwrite) and (
            weights := [*path.glob("*.safetensors"), *path.glob("*_model.bin"), *path.glob("checkpoint-*")]
        ):
            raise RecipeError(
                f"output_dir: {path} holds {weights[0].name}, which another program wrote.",
                f"Choose another output_dir, or set overwrite_output_dir: true to move such files to {SET_ASIDE}/.",
            )

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """For adding files to a folder, whatever run it holds, if any."""
        folder = cls(path, {}, overwrite=True)
        folder.record = folder._found.model_copy(deep=True) if folder._found else folder.record
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK).acquire(blocking=False)
        except Timeout:
            raise self._in_use() from None
        except OSError as error:
            raise RecipeError(
                f"output_dir: {self.path} cannot be written ({error.strerror}).", "Choose another."
            ) from error
        with lock:
            if read_stored(self.path / RECORD, RunRecord) != self._found:
                raise self._in_use()
            yield

    def _in_use(self) -> RecipeError:
        return RecipeError(f"output_dir: another run is using {self.path}.", "Wait for it, or choose another folder.")

    def claim(self, keep: Collection[str]) -> None:
        """Makes the folder this run's, and removes all that we wrote in it but `keep`."""
        self.record.entries = list(self._found.entries) if self._found else []
        self._write_record()
        self.remove([name for name in self.record.entries if name not in keep])

    def own(self, *names: str) -> None:
        """Claims names before they are written. Someone else's file of such a name is moved, never replaced."""
        if new := [name for name in names if name not in self.record.entries]:
            for name in new:
                if os.path.lexists(self.path / name):
                    self._set_aside(name)
            self.record.entries += new
            self._write_record()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder whose entries each appear whole in the output folder when the block ends."""
        staging = self._empty_staging()
        try:
            yield staging
            mode = staging.stat().st_mode & 0o666  # the umask's; safetensors writes private files
            for path in staging.rglob("*"):
                if path.is_file():
                    path.chmod(mode)
                _sync(path)
            names = sorted(path.name for path in staging.iterdir())
            self.own(*names)
            for name in names:
                if (self.path / name).is_dir():
                    (self.path / name).rename(staging / f"{name}.replaced")
                (staging / name).replace(self.path / name)
            _sync(self.path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def remove(self, names: Iterable[str]) -> None:
        staging, names = self._empty_staging(), list(names)
        for name in names:
            if Path(name).name == name != ".." and os.path.lexists(self.path / name):
                (self.path / name).rename(staging / name)  # so that no half-deleted checkpoint keeps its name
        self.record.entries = [name for name in self.record.entries if name not in names]
        self._write_record()
        shutil.rmtree(staging)

    def finish(self) -> None:
        self.record.finished = True
        self._write_record()

    def _empty_staging(self) -> Path:
        shutil.rmtree(self.path / STAGING, ignore_errors=True)
        (self.path / STAGING).mkdir()
        return self.path / STAGING

    def _set_aside(self, name: str) -> None:
        folder = self.path / SET_ASIDE
        if not folder.exists():
            logger.warning("Files of another program that are in the way are moved to %s.", folder)
            folder.mkdir()
        targets = (folder / (f"{name}.{copy}" if copy else name) for copy in count())
        (self.path / name).rename(next(target for target in targets if not os.path.lexists(target)))

    def _write_record(self) -> None:
        if (self.path / RECORD).exists() and not read_stored(self.path / RECORD, RunRecord):
            self._set_aside(RECORD)
        draft = self.path / f".{RECORD}.draft"
        draft.write_text(self.record.model_dump_json(indent=2), encoding="utf-8")
        _sync(draft)
        draft.replace(self.path / RECORD)


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    keys = [key for key in before | now if before.get(key) != now.get(key) and key != "continues"]
    return "; ".join("other data" if key == "data" else f"{key} was {before.get(key, 'the default')}" for key in keys)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
