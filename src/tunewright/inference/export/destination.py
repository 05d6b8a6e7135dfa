"""The export's folder. It must be new, empty or an earlier export, and changes only once the new one has passed."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tunewright.errors import RecipeError, TunewrightError, system_refusal
from tunewright.planning.summary import gib
from tunewright.training.run_folder import LOCK, STAGING, give_usual_modes

MANIFEST = ".tunewright-export.json"


class Destination:
    def __init__(self, path: Path, sources: list[Path]) -> None:
        self.path = path
        if path.resolve() in [source.resolve() for source in sources]:
            raise RecipeError(f"export_dir: {path} holds the model or adapter that is exported.", "Choose another.")
        if path.exists() and not path.is_dir():
            raise RecipeError(f"export_dir: {path} is a file.", "Give a folder.")
        self._earlier_export()

    def _earlier_export(self) -> list[str]:
        """Its files. One that was edited since is no longer ours to replace."""
        try:
            written = dict(json.loads((self.path / MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            written = {}
        found = [file for file in self.path.glob("*") if file.name not in (MANIFEST, STAGING, LOCK)]
        if foreign := [file for file in found if _stamp(file) not in written.get(file.name, ())]:
            raise RecipeError(
                f"export_dir: {self.path} holds {min(foreign).name}, which is not as an earlier export left it.",
                "Choose a new or empty folder, or move that file.",
            )
        return [file.name for file in found]

    @contextmanager
    def staged(self, needed_bytes: int) -> Iterator[tuple[Path, Path]]:
        """A folder for the result, and one for scratch files on the same disk."""
        workshop = self.path / STAGING
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK).acquire(blocking=False)
        except Timeout:
            raise RecipeError(f"export_dir: another export is writing to {self.path}.", "Wait for it.") from None
        except OSError as error:
            problem = f"export_dir: {self.path} cannot be written ({error.strerror})."
            raise RecipeError(problem, "Choose another.") from None
        with lock:
            try:
                shutil.rmtree(workshop, ignore_errors=True)
                self._require_room(needed_bytes)
                (workshop / "result").mkdir(parents=True)
                yield workshop / "result", workshop
                self._adopt(workshop / "result")
            except Exception as error:
                if not (reason := system_refusal(error)):
                    raise
                raise TunewrightError(
                    f"export_dir: {self.path} cannot be written: {reason}.",
                    "Free some space, or check the disk and its permissions. Any earlier export there is as it was.",
                ) from None
            finally:
                shutil.rmtree(workshop, ignore_errors=True)
                (self.path / LOCK).unlink(missing_ok=True)

    def _require_room(self, needed_bytes: int) -> None:
        free = shutil.disk_usage(self.path).free
        if needed_bytes > free:
            raise RecipeError(
                f"export_dir: the export needs {gib(needed_bytes)} while it runs, and {gib(free)} is free.",
                "Free some space, or choose another disk.",
            )

    def _adopt(self, result: Path) -> None:
        give_usual_modes(result)
        new, old = list(result.iterdir()), [self.path / name for name in self._earlier_export()]
        stamps: dict[str, list[list[int]]] = {}
        for file in [*old, *new]:  # both, so that a kill between here and the end leaves nothing foreign
            stamps.setdefault(file.name, []).append(_stamp(file))
        (result.parent / MANIFEST).write_text(json.dumps(stamps), encoding="utf-8")
        (result.parent / MANIFEST).replace(self.path / MANIFEST)
        # Nothing loads a folder without config.json, so that leaves first and arrives last.
        for file in sorted(old, key=lambda file: file.name != "config.json"):
            if file.is_dir():
                shutil.rmtree(file)
            else:
                file.unlink()
        for file in sorted(new, key=lambda file: file.name == "config.json"):
            file.replace(self.path / file.name)


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]
