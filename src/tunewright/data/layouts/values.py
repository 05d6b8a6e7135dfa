"""Reads a field's value as text or as structure, whichever type the file gave it."""

import json
from typing import Any

from tunewright.data.conversation import UnusableRow
from tunewright.data.sources.row import MAX_NESTING, nested_too_deeply


class UnsupportedRow(Exception):
    """A row that shows the whole data set to be of a kind that this run cannot train on. Holds problem and remedy."""


def is_missing(value: Any) -> bool:
    return value is None or value != value  # pandas writes NaN for an empty cell


def as_text(value: Any) -> str:
    """Numbers keep their spelling, and lists and objects become JSON."""
    if isinstance(value, str):
        text = value
    elif is_missing(value):
        return ""
    elif isinstance(value, dict | list | bool):
        text = json.dumps(value, ensure_ascii=False, default=str)
    elif isinstance(value, bytes):
        raise UnusableRow("bytes where text should be")
    else:
        text = getattr(value, "spelling", None) or str(value)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UnusableRow("half of a character (a lone surrogate, as from a cut emoji)") from None
    return text


def as_structure(value: Any, what: str) -> Any:
    """Tables, and LLaMA-Factory's tool fields, hold lists and objects as JSON text. Blank text is None."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    try:
        parsed = json.loads(value)
    except RecursionError:
        too_deep = True
    except ValueError:
        raise UnusableRow(f"invalid JSON in {what}") from None
    else:
        too_deep = value.count("{") + value.count("[") > MAX_NESTING and nested_too_deeply(parsed)
    if too_deep:
        raise UnusableRow(f"over {MAX_NESTING} levels of nesting in {what}")
    return parsed


def as_list(value: Any, what: str) -> list[Any]:
    parsed = as_structure(value, what)
    if parsed is None:
        return []
    return parsed if isinstance(parsed, list) else [parsed]


def folded(name: Any) -> str:
    """A field or role name as it is compared: Instruction, INSTRUCTION and ' instruction' are one name."""
    return str(name).strip().casefold()
