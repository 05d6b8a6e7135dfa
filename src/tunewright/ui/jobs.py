"""Child processes. All that needs torch runs in one, so the UI starts quickly and never touches a card."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from tunewright.recipe.documents import write_yaml

PASSWORD_VARIABLE = "WEBUI_PASSWORD"
TAIL_BYTES = 2**16
# The shell outlives the UI, and records how the command ended.
_RECORDED = 'status=$1; shift; "$@"; echo $? > "$status"'
# The command's group ends when the pipe from the UI closes, as it does even if the UI is killed.
_TETHERED = 'exec 3<&0; (read -r _ <&3; kill 0) >/dev/null 2>&1 & exec "$@" </dev/null'


def tail(path: Path, size: int = TAIL_BYTES) -> str:
    """The last whole lines of a file that may be absent."""
    try:
        with path.open("rb") as file:
            if file.seek(max(0, path.stat().st_size - size)):
                file.readline()
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


@dataclass(frozen=True)
class Failure:
    log: str
    exit_code: int | None = None

    @property
    def message(self) -> str:
        """What the command itself said last, if it had the chance."""
        _, *errors = re.split(r"(?m)^error: ", self.log)
        return errors[-1].strip() if errors else ""


def _spawn(script: str, words: Sequence[str], variables: Mapping[str, str], **streams: Any) -> psutil.Popen:
    inherited = {name: value for name, value in os.environ.items() if name != PASSWORD_VARIABLE}
    environment = inherited | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "NO_COLOR": "1", **variables}
    return psutil.Popen(["sh", "-c", script, "sh", *words], env=environment, start_new_session=True, **streams)


class Child:
    """A command that ends with the UI. `recipe` becomes a file, which is the command's last word."""

    def __init__(
        self, *words: str, recipe: Mapping[str, Any] | None = None, module: str = "tunewright", **variables: str
    ) -> None:
        self._scratch = TemporaryDirectory(prefix="tunewright-")
        self._output, self._log, file = (Path(self._scratch.name, name) for name in ("output", "log", "recipe.json"))
        file.write_text(json.dumps(recipe), encoding="utf-8")
        command = [sys.executable, "-m", module, *words, *([str(file)] if recipe else [])]
        with self._output.open("wb") as output, self._log.open("wb") as log:
            self.process = _spawn(_TETHERED, command, variables, stdin=subprocess.PIPE, stdout=output, stderr=log)

    @property
    def log(self) -> str:
        return tail(self._log).replace(f"{Path(self._scratch.name, 'recipe.json')}: ", "")

    def result(self) -> tuple[Any, Failure]:
        """Waits for the JSON that the command prints, or None, and for what else it said."""
        code, printed = self.process.wait(), None
        with suppress(ValueError):
            printed = json.loads(self._output.read_bytes())
        said = Failure(self.log, code)
        self.close()
        return printed, said

    def close(self) -> None:
        self.process.stdin.close()
        self.process.wait()
        self._scratch.cleanup()


class Job:
    """`train`, `predict` or `export` for one run. All that is known of it is in files, so any later UI can follow it.

    They are in a folder that the run's record does not name, so training neither removes them nor sets them aside.
    """

    def __init__(self, run: Path, command: str) -> None:
        self._command = command
        files = (run / ".webui" / f"{command}.{kind}" for kind in ("yaml", "log", "pid", "status"))
        self.recipe, self.log, self._identity, self.status = files

    def start(self, *words: str, recipe: Mapping[str, Any] | None = None) -> None:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        if recipe:
            draft = self.recipe.with_suffix(".draft")  # a full disk must not cost a stopped run its recipe
            draft.write_text(write_yaml(recipe), encoding="utf-8")
            draft.replace(self.recipe)
            words = str(self.recipe), *words
        self.status.unlink(missing_ok=True)
        command = [sys.executable, "-m", "tunewright", self._command, *words]
        with self.log.open("wb") as log:
            shell = _spawn(
                _RECORDED, [str(self.status), *command], {}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._identity.write_text(str(shell.pid))
        threading.Thread(target=shell.wait, daemon=True).start()

    @property
    def started(self) -> float:
        return modified(self._identity)

    @property
    def shell(self) -> psutil.Process | None:
        """While the job runs. After a reboot its number may be another program's, which has other arguments."""
        with suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int(self._identity.read_text()))
            words = process.cmdline()
            if words[2:3] == [_RECORDED] and Path(process.cwd(), words[4]).resolve() == self.status.resolve():
                return process
        return None

    @property
    def exit_code(self) -> int | None:
        with suppress(OSError, ValueError):
            return int(self.status.read_text())
        return None

    @property
    def was_stopped(self) -> bool:
        return self.exit_code == 128 + signal.SIGTERM

    def stop(self) -> None:
        if shell := self.shell:
            with suppress(psutil.Error):
                for command in shell.children():
                    command.terminate()
