"""One record as it was read, before its layout is known, and the limits that every reader enforces."""

from typing import Any, NamedTuple

from tunewright.errors import DataError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64


class Row(NamedTuple):
    number: int  # from 1; in a table, as the spreadsheet numbers it
    line: int  # where it starts in a text file; otherwise its number again
    size: int  # about how many characters it holds
    fields: Any  # a dict, unless the file holds something else there; an UnusableRow if the reader found a fault


def row_name(number: int, line: int) -> str:
    return f"row {number}" + (f" at line {line}" if line != number else "")


def place(file: object, number: int, line: int) -> str:
    return f"{file} {row_name(number, line)}"


def too_large(where: str) -> DataError:
    return DataError(
        f"{where} is over the limit of {MAX_ROW_CHARACTERS:,} characters in a row.",
        "Split it into several rows, or look for a quote or bracket that is never closed.",
    )


def too_deep(where: str) -> DataError:
    return DataError(f"{where} is nested more than {MAX_NESTING} levels deep.", "Flatten that row or remove it.")


def nested_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in members for member in group if isinstance(member, dict | list)]
        if not level:
            return False
    return True
