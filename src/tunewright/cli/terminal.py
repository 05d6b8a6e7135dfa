"""Standard output and error: text that cannot drive the terminal, and streams that cannot end a run."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

import typer

SILENCE_SECONDS = 60  # the longest that a piped job says nothing
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all control characters but tab and newline


def say(label: str, colour: str, text: str, err: bool = True) -> None:
    printable = "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
    typer.echo(f"{typer.style(f'{label}:', fg=colour, bold=True)} {printable}", err=err)


@contextmanager
def outliving_the_reader() -> Iterator[None]:
    """A closed pipe or terminal silences the command instead of ending it.

    Ctrl-C ends `tee` at once, and the run behind it still has a step to finish and a checkpoint to save.
    """
    with redirect_stdout(_forgiving(sys.stdout)), redirect_stderr(_forgiving(sys.stderr)):
        yield


def _forgiving(stream: TextIO | None) -> Any:
    return stream and _ForgivingStream(stream)


class _ForgivingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._silenced_on_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._silenced_on_failure():
            self._stream.flush()

    @contextmanager
    def _silenced_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())  # what is still buffered then drains too
            os.close(nowhere)
