"""Runs a command that may crash or hang, as anything that touches a driver may."""

import contextlib
import io
import json
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from tunewright.doctor.diagnosis import diagnose
from tunewright.doctor.finding import Finding, Language

_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if it ran out of time; negative for a signal
    stdout: str
    stderr: str

    @property
    def ending(self) -> str:
        """How it ended, in words that the log rules know."""
        if self.status is None:
            return "no answer before the time-out"
        if self.status < 0:
            return f"died with signal {signal.Signals(-self.status).name}"
        return f"exit code {self.status}"

    def records(self) -> Iterator[dict[str, Any]]:
        """The JSON objects on standard output, where vendor libraries print too."""
        for line in self.stdout.splitlines():
            with contextlib.suppress(ValueError):
                yield json.loads(line[line.index('{"') :])


def run(command: Sequence[str], timeout: float) -> Outcome:
    # Files rather than pipes, which a grandchild could hold open after the child has gone.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        except OSError as error:
            return Outcome(127, "", f"{type(error).__name__}: {error}")
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if child.poll() is None:
                _kill(child)
        stdout.seek(0)
        stderr.seek(0)
        return Outcome(status, stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace"))


def _kill(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(child.pid).children(recursive=True):
            descendant.kill()
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck inside a driver cannot be killed
        child.wait(_GRACE_SECONDS)


def known_cause(text: str, lang: Language) -> Finding | None:
    """What the log rules make of a child's error output."""
    findings = _findings(text, lang)
    return findings[0] if findings and findings[0].known else None


def error_line(text: str) -> str:
    """The line to quote from a child's output: its first real error, or failing that its last words."""
    findings = _findings(text, "en")
    return findings[0].evidence[0] if findings else text.strip().rpartition("\n")[2]


def _findings(text: str, lang: Language) -> tuple[Finding, ...]:
    return diagnose(io.BytesIO(text.encode(errors="replace")), lang).findings
