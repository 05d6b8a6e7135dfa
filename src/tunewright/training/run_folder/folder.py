"""The output folder: whose files are in it, and changes to it that survive a kill at any moment.

`run.json` names the run that lives here and every entry that we wrote, and nothing else is ever removed. Entries are
built in a staging folder and renamed into place, after the record has claimed their names.
"""

import errno
import logging
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from tunewright.errors import RecipeError, TrainingError, system_refusal
from tunewright.training.run_folder.records import (
    ALL_RESULTS,
    MANIFEST,
    RECORD,
    SAVED_RECIPE,
    TRAINER_LOG,
    Manifest,
    RunRecord,
    read_stored,
)

logger = logging.getLogger(__name__)

LOCK, STAGING, SET_ASIDE = ".tunewright.lock", ".tunewright.staging", "earlier-files"


class RunFolder:
    """`found` is what the folder held when it was opened, and `record` what it is to hold.

    Nothing is changed until `claim`, so a run that fails before its first step leaves the folder as it was.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._on_disk = read_stored(path / RECORD, RunRecord)
        self.record_is_damaged = self._on_disk is None and os.path.lexists(path / RECORD)
        self.found = self._record_from_checkpoints() if self.record_is_damaged else self._on_disk
        self.record = self.found.model_copy(deep=True) if self.found else RunRecord(learns={})

    def _record_from_checkpoints(self) -> RunRecord | None:
        found = ((path.name, read_stored(path / MANIFEST, Manifest)) for path in self.path.glob("checkpoint-*"))
        # Under any other name it is the user's copy.
        manifests = {name: saved for name, saved in found if saved and name == f"checkpoint-{saved.history.step}"}
        if not manifests:
            return None
        logger.warning("%s is damaged. The checkpoints say which run this is.", self.path / RECORD)
        newest = max(manifests.values(), key=lambda saved: saved.history.step)
        finished = (self.path / "train_results.json").exists()  # it arrives with the result
        entries = [*manifests, SAVED_RECIPE, TRAINER_LOG, ALL_RESULTS]
        return RunRecord(run=newest.run, learns=newest.learns, finished=finished, entries=entries)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with _lock(self.path):
            if read_stored(self.path / RECORD, RunRecord) != self._on_disk:
                raise _in_use(self.path)
            shutil.rmtree(self.path / STAGING, ignore_errors=True)  # a save that was killed may fill the disk
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Explains a write that the system refuses, whichever library made it."""
        try:
            yield
        except Exception as error:
            if not (reason := system_refusal(error)):
                raise
            raise TrainingError(
                f"output_dir: a file cannot be written in {self.path}: {reason}. What was saved before is whole.",
                "Free some space, or check the disk and its permissions. The same command then resumes the run.",
            ) from None

    def claim(self, keep: Collection[str]) -> None:
        """Makes the folder this run's, and removes all that we wrote in it but `keep`."""
        self.record.entries = list(self.found.entries) if self.found else []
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
        with self._staging() as staging:
            yield staging
            give_usual_modes(staging)
            for path in staging.rglob("*"):
                _sync(path)
            names = sorted(path.name for path in staging.iterdir())
            self.own(*names)
            for name in names:
                if (self.path / name).is_dir():
                    (self.path / name).rename(staging / f"{name}.replaced")
                (staging / name).replace(self.path / name)
            _sync(self.path)

    def remove(self, names: Iterable[str]) -> None:
        names = list(names)
        if not names:
            return
        with self._staging() as staging:
            for name in filter(self._holds, names):
                (self.path / name).rename(staging / name)  # so that no half-deleted checkpoint keeps its name
        self.record.entries = [name for name in self.record.entries if name not in names]
        self._write_record()

    def bytes_in(self, names: Iterable[str]) -> int:
        entries = [self.path / name for name in filter(self._holds, names)]
        files = [path for entry in entries for path in [entry, *entry.rglob("*")] if path.is_file()]
        return sum(path.stat().st_size for path in files)

    def finish(self, digests: dict[str, str]) -> None:
        self.record.finished, self.record.digests = True, digests
        self._write_record()

    def _holds(self, name: str) -> bool:
        """A record that came from elsewhere must not reach outside the folder."""
        is_plain = name not in ("", "..") and Path(name).name == name
        return is_plain and os.path.lexists(self.path / name)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        with self.writing():
            (self.path / STAGING).mkdir(parents=True, exist_ok=True)
            try:
                yield self.path / STAGING
            finally:
                shutil.rmtree(self.path / STAGING, ignore_errors=True)

    def _set_aside(self, name: str) -> None:
        folder = self.path / SET_ASIDE
        if not folder.exists():
            logger.warning("Files that are in the way, and not known to be this run's, are moved to %s.", folder)
            folder.mkdir()
        targets = (folder / (f"{name}.{copy}" if copy else name) for copy in count())
        (self.path / name).rename(next(target for target in targets if not os.path.lexists(target)))

    def _write_record(self) -> None:
        with self.writing():
            draft = self.path / f".{RECORD}.draft"
            draft.write_text(self.record.to_json(), encoding="utf-8")
            _sync(draft)
            if self.record_is_damaged:
                self._set_aside(RECORD)
                self.record_is_damaged = False
            draft.replace(self.path / RECORD)


def give_usual_modes(folder: Path) -> None:
    """The umask's, to the files in a new folder: safetensors writes private ones."""
    mode = folder.stat().st_mode & 0o666
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(PermissionError):  # some network disks have no modes
            path.chmod(mode)


def require_usable(path: Path) -> None:
    """Finds a folder that cannot be written or is in use, before anything slow has begun. It creates nothing."""
    _require_writable(path)
    if os.path.lexists(path / LOCK):
        with _lock(path):
            pass


def require_utf8(key: str, path: Path | str) -> None:
    """Tokenizers are read and saved by Rust code, which spells every path in UTF-8 whatever the locale says."""
    with suppress(UnicodeEncodeError):
        if os.fsencode(path) == str(path).encode():
            return
    raise RecipeError(
        f"{key}: {path} is not spelled in UTF-8 here (file names are read as {sys.getfilesystemencoding()}).",
        "Set LC_ALL=C.UTF-8 and name it in UTF-8, or keep to ASCII in its path.",
    )


def _require_writable(path: Path) -> None:
    require_utf8("output_dir", path)
    nearest = next(place for place in [path, *path.absolute().parents] if os.path.lexists(place))
    if not nearest.is_dir():
        raise RecipeError(f"output_dir: {nearest} is not a folder.", "Choose another output_dir.")
    if os.statvfs(nearest).f_flag & os.ST_RDONLY:
        raise _unwritable(path, os.strerror(errno.EROFS))
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise _unwritable(path, f"this user may not write in {nearest}")


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    _require_writable(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK).acquire(blocking=False)
    except Timeout:
        raise _in_use(path) from None
    except OSError as error:
        raise _unwritable(path, str(error.strerror)) from error
    with lock:
        yield


def _in_use(path: Path) -> RecipeError:
    return RecipeError(f"output_dir: another run is using {path}.", "Wait for it, or choose another folder.")


def _unwritable(path: Path, reason: str) -> RecipeError:
    return RecipeError(f"output_dir: {path} cannot be written ({reason}).", "Choose another output_dir.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network disks cannot sync a folder
            raise
    finally:
        os.close(descriptor)
