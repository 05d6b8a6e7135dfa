"""A recipe on its way to being typed: flat values under today's names, with where each was written."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tunewright.credentials import without_credentials
from tunewright.errors import RecipeError
from tunewright.recipe.catalogue import RENAMED
from tunewright.recipe.documents import as_mapping, check_limits
from tunewright.recipe.section import as_switch, choices
from tunewright.recipe.settings import FIELDS, SECRET_KEYS, Refusal

# Free text is kept exactly as typed. Any other value is a word, a number or a path.
PROSE_KEYS = ("default_system",)
TRANSLATED_PAGE = " Was the page machine-translated? Copy the recipe from the original."
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff\xad]")


def spelling(key: object) -> str:
    return _INVISIBLE.sub("", str(key)).strip().lower().replace("-", "_")


def same(left: Any, right: Any) -> bool:
    """Whether two values agree, though either may still be text."""
    if isinstance(left, bool) or isinstance(right, bool):
        return as_switch(left) == as_switch(right)
    try:
        return float(left) == float(right)
    except (TypeError, ValueError, OverflowError):
        return str(left).lower() == str(right).lower()


def shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = without_credentials(text)  # before it is cut, which would hide a secret's form
    return text if len(text) <= 80 else f"{text[:77]}..."


@dataclass
class Draft:
    values: dict[str, Any] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict)  # today's key -> the user's own name for it
    places: dict[str, str] = field(default_factory=dict)  # today's key -> "file, line n: "
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)

    def overlay(self, layer: Mapping[str, Any], source: str = "", lines: Mapping[str, int] | None = None) -> None:
        """Lays values over those already here. Null returns a key to its default; `key.part` edits a mapping."""
        check_limits(layer, source or "The recipe")
        seen: set[str] = set()
        for raw_key, raw_value in layer.items():
            written, _, part = spelling(raw_key).partition(".")
            key = RENAMED.get(written, written)
            line = f", line {lines[raw_key]}" if lines else ""
            place = f"{source}{line}: " if source else ""
            value = _cleaned(key, raw_value, place + written)
            if part:
                value = _with_part(self.values.get(key), key, part, value)
            elif key in seen and not same(self.values.get(key), value):
                raise RecipeError(f"{place}{self.name(key)} and {raw_key} are one setting.", "Keep the one you mean.")
            seen.add(key)
            self.values[key], self.written[key], self.places[key] = value, written, place
            if value is None and key != "enable_thinking":  # The one key whose null is not its default.
                del self.values[key]

    def name(self, key: str) -> str:
        return self.written.get(key, key)

    def where(self, key: str) -> str:
        return self.places.get(key, "") + self.name(key)

    def peek(self, key: str, kind: type, default: Any = None) -> Any:
        """The value as a bool, int or float, for rules that run before the sections are built."""
        if key not in self.values:
            return default
        value = self.values[key]
        try:
            if kind is not bool and isinstance(value, bool):
                raise RecipeError(f"{self.where(key)} needs a value, and is not a switch.")
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise RecipeError(self.fault(key, error.errors()[0])) from None

    def take(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.peek(key, kind, default)
        self.values.pop(key, None)
        return value

    def derive(self, key: str, value: Any, *, origin: str) -> None:
        """Sets `key` from the key `origin`, unless the user set it too, in which case the two must agree."""
        if key not in self.values:
            self.values[key] = value
            self.written[key], self.places[key] = self.name(origin), self.places.get(origin, "")
        elif not same(self.values[key], value):
            raise RecipeError(
                f"{self.where(key)} is {shown(self.values[key])}, but {self.name(origin)} makes it {shown(value)}.",
                "Keep one of the two, or make them agree.",
            )

    def refuse(self, key: str, value: Any, reason: str) -> None:
        self.refusals.append(Refusal(key, _plain(value), f"{self.name(key)}: {shown(value)} ({reason})"))

    def fault(self, key: str, error: Mapping[str, Any]) -> str:
        """One of pydantic's errors, as a line that names the key."""
        if error["type"] == "value_error":
            return f"{self.where(key)} {error['ctx']['error']}."
        value = error["input"]
        if key in SECRET_KEYS:
            return f"{self.where(key)} should be one piece of text."
        expected = _EXPECTED.get(error["type"].split("_")[0]) or re.sub(r"^\w+ ", "", error["msg"])
        hint = ""
        if isinstance(value, list | dict) and value:
            hint = " Put quotes around a value that holds spaces or brackets."
        elif isinstance(value, str) and re.fullmatch(r"[\u4e00-\u9fff]+", value):
            hint = TRANSLATED_PAGE
        return f"{self.where(key)} {expected}, not {shown(value)!r}.{hint}"


_EXPECTED = {
    "bool": "should be true or false",
    "int": "should be a whole number",
    "float": "should be a number",
    "string": "should be one piece of text",
    "path": "should be a path",
    "too": "should name at least one item",
}


def _plain(value: Any) -> Any:
    """One JSON-able form for a value that has no field to type it, whether it came as text or not."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    text = "null" if value is None else str(value)
    is_literal = re.fullmatch(r"true|false|null|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?", text.lower())
    return json.loads(text.lower()) if is_literal else text


def _cleaned(key: str, value: Any, where: str) -> Any:
    if key in FIELDS and FIELDS[key].default == () and value in ([], ()):
        return None
    if not isinstance(value, str) or key in PROSE_KEYS:
        return value
    text = _INVISIBLE.sub("", value).strip()
    if re.fullmatch(r"[“”‘’].*[“”‘’]", text):
        raise RecipeError(f"{where} is in curly quotes.", "Delete them, or use straight quotes.")
    if re.search(r"[\x00-\x1f]", text) and not text.startswith("{"):
        raise RecipeError(
            f"{where} holds a tab, a line break or another control character.",
            "Between double quotes a backslash starts an escape; put a Windows path in single quotes.",
        )
    is_choice = key in FIELDS and text.lower() in choices(FIELDS[key])
    return None if text in ("", "null", "None") and not is_choice else text


def _with_part(current: Any, key: str, part: str, value: Any) -> dict[str, Any]:
    mapping = {} if current is None else as_mapping(current, key)
    head, _, rest = part.partition(".")
    return mapping | {head: _with_part(mapping.get(head), f"{key}.{head}", rest, value) if rest else value}
