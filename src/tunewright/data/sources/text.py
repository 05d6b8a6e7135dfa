"""Opens a text file in whatever encoding it was saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tunewright.data.sources.row import MAX_ROW_CHARACTERS, Row, place, too_large
from tunewright.errors import DataError

Note = Callable[[str], None]  # takes something that the user should know about the file

# What Excel and Notepad write. Offered every code page, the detector takes short Western files for exotic ones.
WINDOWS_ENCODINGS = ["utf_16", "gb18030", "cp1252", "big5", "cp932", "cp949", "cp1251"]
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
        sample = file.read(SAMPLE_BYTES)
    # UTF-8 is never put to the vote: one damaged byte would turn the whole file into another alphabet.
    as_utf8 = sample.decode(errors="replace")
    beyond_ascii = len(as_utf8) - len(as_utf8.encode("ascii", "ignore"))
    if 2 * as_utf8.count("\ufffd") <= beyond_ascii + 1 and b"\0" not in sample[:8]:
        return "utf-8-sig"
    from charset_normalizer import from_bytes

    whole_lines = sample if len(sample) < SAMPLE_BYTES or b"\0" in sample else sample.rpartition(b"\n")[0]
    match = from_bytes(whole_lines, cp_isolation=WINDOWS_ENCODINGS).best()
    return match.encoding if match else "utf-8-sig"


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
