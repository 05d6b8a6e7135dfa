"""A conversation in the terminal."""

import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from rich.console import Console

from tunewright.cli.terminal import CONTROL
from tunewright.errors import DataError

if TYPE_CHECKING:
    from tunewright.inference.model import TunedModel


def converse(console: Console, model: "TunedModel") -> None:
    """Until `exit` or the end of the input. Ctrl-C cuts an answer short."""
    is_person = sys.stdin.isatty()
    if is_person:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
        pictures = ", `image PATH` attaches a picture" if model.chats.encoder.media else ""
        console.print(f"`clear` forgets the conversation{pictures}, and `exit` ends it.", style="dim")
    history: list[dict[str, Any]] = []
    images: list[dict[str, str]] = []
    while True:
        try:
            line = input("\nUser: " if is_person else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line == "exit":
            return
        if line == "clear":
            history, images = [], []
            console.print("History has been removed.", style="dim")
        elif line.startswith("image ") and model.chats.encoder.media:
            images.append({"type": "image", "image": line.removeprefix("image ").strip("'\" ")})
        elif line:
            question = {"role": "user", "content": [*images, {"type": "text", "text": line}]}
            if is_person:
                console.print("Assistant: ", end="", style="bold")
            try:
                history += [question, {"role": "assistant", "content": _answer(console, model, [*history, question])}]
            except DataError as error:
                console.print(f"{error.problem} `clear` starts again.", style="red")
            images = []


def _answer(console: Console, model: "TunedModel", messages: list[dict[str, Any]]) -> str:
    pieces = []
    with suppress(KeyboardInterrupt), closing(model.stream(messages)) as stream:
        for piece in stream:
            pieces.append(piece)
            # A model can write escape codes, which would act on the terminal.
            console.out(CONTROL.sub("", piece), end="")
    console.print()
    return "".join(pieces)
