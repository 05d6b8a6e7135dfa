"""The output folder: whose files are in it, and changes to it that survive a kill at any moment.

`run.json` names the run that lives here and every entry that we wrote, and nothing else is ever removed. Entries are
built in a staging folder and renamed into place, after the record has claimed their names.
"""

import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunewright.errors import RecipeError
from tunewright.training.run_folder.identity import differences
from tunewright.training.run_folder.records import RECORD, RunRecord, read_stored

logger = logging.getLogger(__name__)

SAVED_RECIPE = "training_args.yaml"
LOCK, STAGING, SET_ASIDE = ".tunewright.lock", ".tunewright.staging", "earlier-files"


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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
