"""What every command shares: our notes on the terminal, libraries' noise in a log, and failures in a few lines."""

import gc
import importlib
import io
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Self

import typer

from tunewright.cli.log import LogFile, Notes, Secrets
from tunewright.cli.terminal import say
from tunewright.errors import PeerFailure, RankOutOfMemory, TunewrightError
from tunewright.hardware.variables import set_torch_variables
from tunewright.recipe import Recipe, read_arguments
from tunewright.training.ranks.environment import Report, handed_secrets, is_follower, secrets_of

if TYPE_CHECKING:
    from rich.console import Console

logger = logging.getLogger(__name__)


class Session:
    def __init__(self) -> None:
        self._secrets = Secrets()
        self.log = LogFile(self._secrets)
        self._has_libraries = False

    def __enter__(self) -> Self:
        ours = logging.getLogger("tunewright")
        ours.setLevel(logging.DEBUG)
        ours.addHandler(Notes(logging.ERROR if is_follower() else logging.INFO, self._secrets))
        logging.getLogger().addHandler(self.log)
        logging.captureWarnings(True)
        threading.excepthook = _log_a_threads_crash
        logging.getLogger("DeepSpeed").addFilter(self._keep_for_the_log)  # it writes to the terminal as it loads
        for library in "TRANSFORMERS", "HF_HUB", "DATASETS":  # their own handlers would print whole URLs
            os.environ.setdefault(f"{library}_VERBOSITY", "error")
        set_torch_variables()
        gc.set_threshold(50_000, 10, 100)  # imports and tokenizing make many objects, and little garbage
        return self

    def _keep_for_the_log(self, record: logging.LogRecord) -> bool:
        self.log.handle(record)
        return False

    @cached_property
    def output(self) -> "Console":
        from rich.console import Console

        return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=is_follower())

    def recipe_to_train(self, words: Sequence[str]) -> Recipe:
        recipe = self.keeping_secret(read_arguments([*words, *handed_secrets()]))
        from tunewright.training.run_folder import require_utf8
        from tunewright.workflows.admission import admit

        require_utf8("model_name_or_path", recipe.model.model_name_or_path)
        require_utf8("output_dir", recipe.output.output_dir or "")
        return admit(recipe)

    def keeping_secret(self, recipe: Recipe) -> Recipe:
        self._secrets.add(secrets_of(recipe).values())
        return recipe

    def set_up_libraries(self, recipe: Recipe) -> None:
        """Imports torch, transformers and PEFT, whose messages then go to the log."""
        if self._has_libraries:  # freezing again would keep a trained model from ever being collected
            return
        self._has_libraries = True
        for name in _needless_packages(recipe):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Python's way to say that it is absent
        gc.disable()  # the million objects that they make as they load live to the end
        from transformers.utils import logging as their_logging

        their_logging.disable_default_handler()
        their_logging.enable_propagation()
        their_logging.set_verbosity_warning()
        their_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
        importlib.import_module("peft")
        gc.freeze()
        gc.enable()

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or isinstance(error, BrokenPipeError | typer.Exit | SystemExit):
            return
        logger.debug("The command failed", exc_info=error)
        failed, code = time.time(), error.exit_code if isinstance(error, TunewrightError) else 1
        message = self._secrets.hidden_in(self._message(error))
        if not Report(isinstance(error, PeerFailure), failed, message, code, isinstance(error, RankOutOfMemory)).send():
            say("error", "red", message)
        raise typer.Exit(code)

    def _message(self, error: BaseException) -> str:
        if isinstance(error, KeyboardInterrupt):
            return "Interrupted."
        if isinstance(error, TunewrightError) and (error.exit_code != 1 or not error.__cause__):
            return str(error)
        explanation = error if isinstance(error, TunewrightError) else self._explain(error)
        return f"{explanation}\nThe traceback is in {self.log.open()}."

    def _explain(self, error: BaseException) -> str:
        """A crash goes through the rules that `doctor` applies to any log."""
        from tunewright.doctor import diagnose, language

        log = io.BytesIO("".join(traceback.format_exception(error)).encode(errors="replace"))
        words = self._secrets.hidden_in(str(error)).split()  # first, or the cut could leave half of one
        summary = f"{type(error).__name__}: {' '.join(words)[:300]}"
        known = [finding for finding in diagnose(log, language(None)).findings if finding.known]
        return f"{known[0].cause}\n{summary}\n{known[0].remedy}" if known else summary


def _log_a_threads_crash(crash: threading.ExceptHookArgs) -> None:
    """Whoever waits for the thread meets the same error, and explains it."""
    logger.debug("A thread failed", exc_info=crash.exc_value)


def _needless_packages(recipe: Recipe) -> list[str]:
    """PEFT and accelerate import these wherever they are installed, which takes a second and asks the network."""
    if recipe.model.trust_remote_code:
        return []
    quantises = recipe.model.quantization_bit or recipe.preference.ref_model_quantization_bit
    needed = {
        "bitsandbytes": quantises or recipe.optimizer.optim == "adamw_8bit",
        "deepspeed": recipe.compute.engine == "deepspeed",
    }
    return [name for name, is_needed in needed.items() if not is_needed]
