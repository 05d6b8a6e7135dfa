"""What every command shares: our notes on the terminal, libraries' noise in a log, and failures in a few lines."""

import gc
import io
import logging
import os
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from logging.handlers import MemoryHandler
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

import typer

from tunewright.errors import PeerFailure, RankOutOfMemory, TunewrightError
from tunewright.hardware.variables import set_torch_variables
from tunewright.recipe import Recipe, read_arguments
from tunewright.training.ranks.environment import MEETING_FOLDER, Report, is_follower

if TYPE_CHECKING:
    from rich.console import Console

logger = logging.getLogger(__name__)

LOG_FILE = "tunewright.log"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label, colour = ("warning", "yellow") if record.levelno >= logging.WARNING else ("note", "cyan")
        _say(label, colour, record.getMessage())


def _say(label: str, colour: str, text: str) -> None:
    printable = "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
    # Our launcher keeps the ranks' standard error for the log.
    typer.echo(f"{typer.style(f'{label}:', fg=colour, bold=True)} {printable}", err=MEETING_FOLDER not in os.environ)


class Session:
    def __init__(self) -> None:
        # Records wait here until the run has a folder of its own, or has crashed.
        self._records = MemoryHandler(capacity=1, flushOnClose=False)
        self._folder: Path | None = None

    def __enter__(self) -> "Session":
        ours = logging.getLogger("tunewright")
        ours.setLevel(logging.DEBUG)
        ours.addHandler(_Notes(logging.ERROR if is_follower() else logging.INFO))
        logging.getLogger().addHandler(self._records)
        logging.captureWarnings(True)
        # It writes to the terminal as it loads, and accelerate loads it wherever it is installed.
        logging.getLogger("DeepSpeed").addFilter(self._keep_for_the_log)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        set_torch_variables()
        return self

    def _keep_for_the_log(self, record: logging.LogRecord) -> bool:
        self._records.handle(record)
        return False

    @cached_property
    def output(self) -> "Console":
        from rich.console import Console

        return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=is_follower())

    def admit(self, words: Sequence[str]) -> Recipe:
        recipe = read_arguments(words)
        from tunewright.workflows.admission import admit

        return admit(recipe)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """For torch and transformers, whose messages then go to the log."""
        # They make a million objects as they load, which the garbage collector would scan again and again.
        gc.set_threshold(50_000, 10, 100)
        yield
        from transformers.utils import logging as their_logging

        their_logging.disable_default_handler()
        their_logging.enable_propagation()
        their_logging.set_verbosity_warning()
        their_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))

    def log_to(self, folder: Path | None) -> None:
        self._folder = folder

    def open_log(self) -> Path:
        if self._records.target is None:
            try:
                assert self._folder
                self._folder.mkdir(parents=True, exist_ok=True)
                file = logging.FileHandler(self._folder / LOG_FILE, encoding="utf-8")
            except (AssertionError, OSError):
                file = logging.FileHandler(tempfile.mkstemp(".log", "tunewright-")[1], encoding="utf-8")
            file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
            self._records.setTarget(file)
            self._records.flush()
            self._log_path = Path(file.baseFilename)
        return self._log_path

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or isinstance(error, BrokenPipeError | typer.Exit | SystemExit):
            return
        logger.debug("The command failed", exc_info=error)
        failed, code = time.time(), error.exit_code if isinstance(error, TunewrightError) else 1
        if isinstance(error, KeyboardInterrupt):
            message = "Interrupted."
        elif isinstance(error, TunewrightError) and (code != 1 or not error.__cause__):
            message = str(error)
        else:
            explanation = error if isinstance(error, TunewrightError) else _explain(error)
            message = f"{explanation}\nThe traceback is in {self.open_log()}."
        if not Report(isinstance(error, PeerFailure), failed, message, code, isinstance(error, RankOutOfMemory)).send():
            _say("error", "red", message)
        raise typer.Exit(code)


def _explain(error: BaseException) -> str:
    """A crash goes through the rules that `doctor` applies to any log."""
    from tunewright.doctor import diagnose, language

    log = io.BytesIO("".join(traceback.format_exception(error)).encode(errors="replace"))
    summary = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    known = [finding for finding in diagnose(log, language(None)).findings if finding.known]
    return f"{known[0].cause}\n{summary}\n{known[0].remedy}" if known else summary
