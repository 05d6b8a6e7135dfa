"""Opens a text file in whatever encoding it was saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import TextIO

from tunewright import charsets
from tunewright.data.sources.row import MAX_ROW_CHARACTERS, Row, place, too_large
from tunewright.errors import DataError

Note = Callable[[str], None]  # takes something that the user should know about the file

SAMPLE_BYTES = 1 << 20


@contextmanager
def open_text(path: Path, note: Note) -> Iterator[TextIO]:
    """The file's text, with no byte-order mark and with every kind of line end as a newline."""
    encoding = charsets.encoding_of(_sample(path), charsets.ALL) or "utf-8-sig"
    if not encoding.startswith("utf"):
        note(f"is not UTF-8, and was read as {encoding}")
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise DataError(
            f"{path} line {line} is not valid {encoding.removesuffix('-sig')} text.",
            "The file is cut off, damaged or mixes encodings. Save it again as UTF-8.",
        ) from None


def _sample(path: Path) -> bytes:
    """From the first line that goes beyond ASCII, which may be far into the file."""
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(SAMPLE_BYTES), b"")
        return next(filterfalse(bytes.isascii, lines), b"") + file.read(SAMPLE_BYTES)


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(place(path, number, number))
        yield line


def read_lines(path: Path, note: Note) -> Iterator[Row]:
    """Each line that is not blank, as the field `text`."""
    with open_text(path, note) as file:
        for number, line in enumerate(bounded_lines(file, path), 1):
            if not line.isspace():
                yield Row(number, number, len(line), {"text": line.removesuffix("\n")})
