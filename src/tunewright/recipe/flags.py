"""Splits a command line into a recipe file, `--key value` flags and `key=value` overrides."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tunewright.errors import RecipeError
from tunewright.recipe.draft import spelling
from tunewright.recipe.keys import KNOWN_KEYS, is_switch

_OVERRIDE = re.compile(r"([A-Za-z][\w.-]*)=(.*)", re.DOTALL)
_FLAG = re.compile(r"--[A-Za-z]")
_SUFFIXES = (".yaml", ".yml", ".json")
_FORMS = "Give one YAML or JSON file, flags as `--key value`, or both, and then any `key=value`."


class CommandLine(NamedTuple):
    file: Path | None
    values: list[tuple[str, Any]]  # in order: a later one wins, as scripts that append "$@" expect


def split_command_line(argv: Sequence[str]) -> CommandLine:
    # A script with Windows line ends, or with a space after a backslash, leaves blank words and leading spaces.
    words = [word.rstrip("\r") for word in reversed(argv) if word not in ("\\", "\\\r", " ", "\r", "\n", "--")]
    words = [word.lstrip() if _FLAG.match(word.lstrip()) else word for word in words]
    file, values = None, []
    while words:
        word = words.pop()
        if _FLAG.match(word):
            values.append(_read_flag(word, words))
        elif override := _OVERRIDE.fullmatch(word):
            values.append((override[1], _override_value(override[2])))
        elif _is_mangled_flag(word):
            name = re.split(r"[=\s]", word)[0]
            raise RecipeError(f"{name} is not a flag.", "Start it with two plain hyphens; pages often print a dash.")
        elif file is None and (word.lower().endswith(_SUFFIXES) or os.path.exists(word)):  # noqa: PTH110
            file = Path(word)
        elif file is None and not values:
            raise RecipeError(f"{word} is no file or folder here.", _FORMS)
        else:
            after = values[-1][0] if values else file
            raise RecipeError(f"The word after {after} belongs to no key; quote a value that holds spaces.", _FORMS)
    return CommandLine(file, values)


def _read_flag(flag: str, words: list[str]) -> tuple[str, Any]:
    """Takes the flag's values off the end of `words`."""
    name, equals, inline = flag[2:].partition("=")
    if pasted := re.match(r"([\w-]+)[\s：]", name.rstrip()):
        raise RecipeError(
            f"--{pasted[1]} is joined to its value by a no-break space, a full-width character or quotes.",
            "Put a plain space between the two.",
        )
    key = spelling(name)
    if equals:
        return key, inline
    if key not in KNOWN_KEYS and key.startswith("no_") and is_switch(key[3:]):
        return key[3:], False
    taken: list[str] = []
    while words and not _FLAG.match(words[-1]) and not _is_mangled_flag(words[-1]):
        # The first word after a flag that needs a value is that value, whatever it looks like.
        optional = taken or is_switch(key)
        is_file = words[-1].lower().endswith(_SUFFIXES[:2] if taken else _SUFFIXES)
        if optional and (is_file or _OVERRIDE.fullmatch(words[-1])):
            break
        taken.append(words.pop())
    if len(taken) > 1:
        return key, [item for word in taken for item in word.split(",") if item]
    return key, taken[0] if taken else True


def _is_mangled_flag(word: str) -> bool:
    dashed = re.match(r"[-–—−－]+([A-Za-z_]+)(=|$)", word)
    return bool(dashed and spelling(dashed[1]) in KNOWN_KEYS)


def _override_value(text: str) -> str | None:
    """LLaMA-Factory reads these as YAML, so null and quotes have their meaning."""
    if text in ("", "~", "null"):
        return None
    quoted = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", text)
    return text[1:-1] if quoted else text
