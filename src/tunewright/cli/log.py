"""Where log records go: ours to the terminal, everyone's to a file, and secrets to neither."""

import logging
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from tunewright.cli.terminal import say
from tunewright.credentials import HIDDEN, without_credentials
from tunewright.training.ranks.environment import MEETING_FOLDER
from tunewright.training.run_folder import LOG_FILE


class Secrets:
    """Libraries quote URLs and headers in their errors, so all text is searched on its way out."""

    def __init__(self) -> None:
        self._of_the_recipe: list[str] = []

    def add(self, values: Iterable[str]) -> None:
        self._of_the_recipe += filter(None, map(str.strip, values))

    def hidden_in(self, text: str) -> str:
        for secret in self._of_the_recipe:
            text = text.replace(secret, HIDDEN)
        return without_credentials(text)


class Notes(logging.Handler):
    def __init__(self, level: int, secrets: Secrets) -> None:
        super().__init__(level)
        self._secrets = secrets

    def emit(self, record: logging.LogRecord) -> None:
        label, colour = ("warning", "yellow") if record.levelno >= logging.WARNING else ("note", "cyan")
        # Our launcher keeps the ranks' standard error for the log.
        say(label, colour, self._secrets.hidden_in(record.getMessage()), err=MEETING_FOLDER not in os.environ)


class LogFile(MemoryHandler):
    """Records wait in memory until the run has a folder of its own, or has crashed."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__(capacity=1, flushOnClose=False)
        self.folder: Path | None = None
        self._secrets = secrets
        self._path: Path | None = None

    def open(self) -> Path:
        """In `folder` if that can be written, and otherwise among the temporary files."""
        if self._path is None:
            file = self._in_the_folder() or _File(Path(tempfile.mkstemp(".log", "tunewright-")[1]), self._secrets)
            self._path = Path(file.baseFilename)
            self.setTarget(file)
            self.flush()
        return self._path

    def _in_the_folder(self) -> "_File | None":
        if self.folder:
            with suppress(OSError, ValueError):
                self.folder.mkdir(parents=True, exist_ok=True)
                return _File(self.folder / LOG_FILE, self._secrets)
        return None


class _File(logging.FileHandler):
    def __init__(self, path: Path, secrets: Secrets) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        return self._secrets.hidden_in(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, logging would print a traceback for each record, with its secrets."""
