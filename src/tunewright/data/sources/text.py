"""Opens a text file in whatever encoding it was saved."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tunewright.data.sources.row import MAX_ROW_CHARACTERS, Row, place, too_large
from tunewright.errors import DataError

Note = Callable[[str], None]  # takes something that the user should know about the file

# What Excel and Notepad write, likeliest first: a few words fit several of them equally well.
WINDOWS_ENCODINGS = ["gb2312", "cp1252", "gb18030", "big5", "cp932", "cp949", "cp1251"]
SAMPLE_BYTES = 1 << 20


@contextmanager
def open_text(path: Path, note: Note) -> Iterator[TextIO]:
    """The file's text, with no byte-order mark and with every kind of line end as a newline."""
    encoding = _encoding(path)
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


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii()), b"")
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # UTF-8 is never put to the vote: one damaged byte would turn the whole file into another alphabet.
    as_utf8 = sample.decode(errors="replace").removesuffix("\ufffd")
    if 2 * as_utf8.count("\ufffd") <= len(as_utf8) - len(as_utf8.encode("ascii", "ignore")):
        return "utf-8-sig"
    from charset_normalizer import from_bytes

    telling = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    ranked = [
        (round(match.chaos, 1), -round(match.coherence, 1), WINDOWS_ENCODINGS.index(name))
        for match in from_bytes(telling, cp_isolation=WINDOWS_ENCODINGS, threshold=1)
        for name in match.could_be_from_charset
    ]
    # The rest of a Chinese file may hold rarer characters than its sample.
    return WINDOWS_ENCODINGS[min(ranked)[-1]].replace("gb2312", "gb18030") if ranked else "utf-8-sig"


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
