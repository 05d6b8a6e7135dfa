"""`tunewright doctor` and `tunewright env`. Neither imports torch, which may be what is broken."""

import io
import platform
import select
import sys
from importlib.metadata import distributions
from pathlib import Path

from tunewright.doctor import Diagnosis, Language, MachineReport, check_machine, diagnose
from tunewright.errors import DataError

PIPE_PATIENCE_SECONDS = 1
PACKAGES = ("tunewright", "torch", "torch-npu", "triton", "transformers", "tokenizers", "peft", "datasets")


def explain_log(name: str | None, lang: Language) -> Diagnosis | None:
    """None when no log is named and none is piped in."""
    if name == "-" or (name is None and _has_piped_input()):
        return diagnose(sys.stdin.buffer, lang)
    if name is None:
        return None
    try:
        with Path(name).open("rb") as log:
            return diagnose(log, lang)
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror}.", "Give the path of a log file.") from error


def _has_piped_input() -> bool:
    """Scripts often leave an idle pipe open, which must not make `doctor` wait for ever."""
    source = sys.stdin and sys.stdin.buffer
    if not isinstance(source, io.BufferedReader) or source.isatty():
        return False
    return bool(select.select([source], [], [], PIPE_PATIENCE_SECONDS)[0] and source.peek(1))


def check_this_machine(lang: Language) -> MachineReport:
    return check_machine(lang, [sys.executable, "-m", "tunewright.workflows.probe"])


def installed_versions() -> dict[str, str]:
    installed = {package.name.lower().replace("_", "-"): package.version for package in distributions()}
    found = {name: installed[name] for name in PACKAGES if name in installed}
    return {"platform": platform.platform(), "python": platform.python_version(), **found}
