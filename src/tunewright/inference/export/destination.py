"""The export's folder. It must be new, empty or an earlier export, and changes only once the new one has passed."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tunewright.errors import RecipeError, TunewrightError
from tunewright.planning.summary import gib

MANIFEST, WORKSHOP, LOCK = ".tunewright-export.json", ".tunewright.staging", ".tunewright.lock"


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
        found = [file for file in self.path.glob("*") if file.name not in (MANIFEST, WORKSHOP, LOCK)]
        if foreign := [file for file in found if _stamp(file) not in written.get(file.name, ())]:
            raise RecipeError(
                f"export_dir: {self.path} holds {min(foreign).name}, which is not as an earlier export left it.",
                "Choose a new or empty folder, or move that file.",
            )
        return [file.name for file in found]

    @contextmanager
    def staged(self, needed_bytes: int) -> Iterator[tuple[Path, Path]]:
        """A folder for the result, and one for scratch files on the same disk."""
        workshop = self.path / WORKSHOP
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
                if not _is_failed_write(error):
                    raise
                raise TunewrightError(
                    f"export_dir: {self.path} cannot be written: {error}.",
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
        mode = result.stat().st_mode & 0o666  # the umask's; safetensors writes private files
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
            if file.is_file():
                with suppress(PermissionError):  # some network disks have no modes
                    file.chmod(mode)
            file.replace(self.path / file.name)


def _is_failed_write(error: Exception) -> bool:
    """safetensors and tokenizers raise types of their own, with Rust's wording of the system's error."""
    return isinstance(error, OSError) or ("os error" in str(error).lower() and not isinstance(error, TunewrightError))


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]
