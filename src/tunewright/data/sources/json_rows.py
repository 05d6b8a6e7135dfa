"""Reads JSON one row at a time, whether the file is an array, JSON Lines or objects one after another.

Rows are parsed from a window that slides over the file, so memory does not depend on the file's size, and no
schema is inferred, so a field may change type between rows.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tunewright.data.sources.row import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    Row,
    nested_too_deeply,
    place,
    too_deep,
    too_large,
)
from tunewright.data.sources.text import Note, open_text
from tunewright.errors import DataError

WINDOW = 1 << 20  # characters
NEXT_MARK = re.compile(r"[^\s\ufeff\x1a]")  # files joined with cat or copy keep their byte-order and end marks


class TypedNumber(float):
    """A number that remembers its spelling, so that an answer of 1.50 is not taught as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def read_json(path: Path, note: Note) -> Iterator[Row]:
    with open_text(path, note) as file:
        scanner = _Scanner(file, path)
        while mark := scanner.peek():
            if mark == "[":
                yield from scanner.array()
            else:
                yield scanner.row()
            scanner.take(",")


class _Scanner:
    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.decoder = json.JSONDecoder(parse_float=TypedNumber)
        self.text, self.at = "", 0
        self.line, self.column = 1, 0  # the line at `at`; how much of the window's first line has slid out
        self.rows = 0

    def array(self) -> Iterator[Row]:
        self.take("[")
        while not self.take("]"):
            yield self.row()
            if not self.take(",") and self.peek() != "]":
                raise self._malformed("Expecting ',' or ']'", self.at)

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while not (mark := NEXT_MARK.search(self.text, self.at)):
            self._advance(len(self.text))
            if not self._slide():
                return ""
        self._advance(mark.start())
        return mark[0]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def row(self) -> Row:
        self.rows += 1
        value, end = self._decode()
        start, line = self.at, self.line
        if end - start > MAX_ROW_CHARACTERS:
            raise too_large(self._place())
        brackets = self.text.count("{", start, end) + self.text.count("[", start, end)
        if brackets > MAX_NESTING and nested_too_deeply(value):
            raise too_deep(self._place())
        self._advance(end)
        return Row(self.rows, line, end - start, value)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except RecursionError:
                raise too_deep(self._place()) from None
            except json.JSONDecodeError as error:
                # A row that only runs out of the window fails within a word of its end, or in an open string.
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if ran_out and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    raise too_large(self._place()) from None
                if not (ran_out and self._slide()):
                    raise self._malformed(error.msg, error.pos) from None
            except ValueError:
                raise self._malformed("Number too long", self.at) from None
            else:
                if end < len(self.text) - 2 or not self._slide():  # a bare number may go on past the window
                    return value, end

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _slide(self) -> bool:
        more = self.file.read(max(WINDOW, len(self.text) - self.at))
        if more:
            self.column = self._column(self.at)
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _column(self, position: int) -> int:
        newline = self.text.rfind("\n", 0, position)
        return position - newline - 1 if newline >= 0 else self.column + position

    def _place(self) -> str:
        return place(self.path, self.rows, self.line)

    def _malformed(self, reason: str, position: int) -> DataError:
        line = self.line + self.text.count("\n", self.at, position)
        where = f"line {line}, column {self._column(position) + 1} (row {self.rows})"
        if reason.startswith("Unterminated") or position >= len(self.text):
            return DataError(f"{self.path} is cut off at {where}.", "Copy or export the file again.")
        return DataError(
            f"{self.path} is not valid JSON at {where}: {reason.removesuffix(' at')}.",
            f"The text there is {self.text[max(self.at, position - 30) : position + 30]!r}. Correct or remove the row.",
        )
