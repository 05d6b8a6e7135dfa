"""Writes the key reference from the settings and the catalogue: `python -m tunewright.recipe.reference FILE`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from tunewright.recipe.catalogue import NO_EFFECT, REFUSED, REFUSED_VALUES, RENAMED, TRANSLATED, Group
from tunewright.recipe.section import choices
from tunewright.recipe.settings import SECTIONS

_INTRODUCTION = """\
# Recipe keys

<!-- Generated: python -m tunewright.recipe.reference docs/recipe-keys.md -->

A known key is [honoured](#honoured), [read as another](#read-as-other-keys), [refused](#refused) by name, or noted
once as having [no effect](#no-effect). An unknown key is an error, unless `ALLOW_EXTRA_ARGS=1`. Null stands for a
key's default, except in `enable_thinking`. A list is written `a,b` or as a YAML list.
[Moving from LLaMA-Factory and FastChat](migrating.md) has the forms that a recipe can take.
"""
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def key_reference() -> str:
    parts = [_INTRODUCTION, "## Honoured\n"]
    for name, section in SECTIONS.items():
        rows = [(f"`{key}`", _default(field), _meaning(field)) for key, field in section.model_fields.items()]
        parts += [f"### {name.capitalize()}\n", _table(("Key", "Default", "Meaning"), rows)]
    readings = {old: f"`{new}`" for old, new in RENAMED.items()} | TRANSLATED
    values = [
        (f"`{key}: {value}`", _sentence(reason))
        for key, reasons in REFUSED_VALUES.items()
        for value, reason in reasons.items()
    ]
    parts += [
        "## Read as other keys\n",
        _table(("Key", "Read as"), [(f"`{key}`", readings[key]) for key in sorted(readings)]),
        "## Refused\n",
        "These would change what is learned. The recipe is still read, and training stops before anything is loaded.\n"
        "A value in brackets is accepted.\n",
        _table(("Keys", "Why"), [*values, *map(_group_row, REFUSED)]),
        "## No effect\n",
        "These are listed in one note, unless they have a value in brackets. So is an honoured key that the recipe\n"
        "leaves with nothing to do, such as `lora_rank` in full tuning, or `eval_steps` without `eval_strategy`.\n",
        _table(("Keys", "Why"), map(_group_row, NO_EFFECT)),
    ]
    return "\n".join(parts)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ("---",) * len(header), *rows))


def _sentence(reason: str) -> str:
    return f"{reason[0].upper() if reason.split()[0].isalpha() else reason[0]}{reason[1:].rstrip('.')}."


def _words(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_words, value))
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, (), {}) else f"`{_words(field.default)}`"


def _meaning(field: FieldInfo) -> str:
    bounds = [
        f"{sign} {getattr(rule, name)}"
        for rule in field.metadata
        for name, sign in _BOUNDS.items()
        if hasattr(rule, name)
    ]
    allowed = ", ".join([f"`{choice}`" for choice in choices(field)] + bounds)
    return f"{field.description} ({allowed})" if allowed else str(field.description)


def _group_row(group: Group) -> tuple[str, str]:
    keys = (f"`{key}`" if value is None else f"`{key}` ({_words(value)})" for key, value in group.keys.items())
    return ", ".join(keys), _sentence(group.reason)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(key_reference(), encoding="utf-8")
