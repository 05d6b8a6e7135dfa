"""Sorts the keys of a draft into those honoured, noted, refused and unknown."""

import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tunewright.errors import RecipeError
from tunewright.recipe.catalogue import (
    LOOKALIKES,
    NO_EFFECT,
    REFUSED,
    REFUSED_VALUES,
    RENAMED,
    TRANSLATED,
    TRANSLATED_SWITCHES,
)
from tunewright.recipe.draft import TRANSLATED_PAGE, Draft, same, shown
from tunewright.recipe.section import accepts
from tunewright.recipe.settings import FIELDS

_HARMLESS = {
    key: values if isinstance(values, tuple) else (values,)
    for group in (*REFUSED, *NO_EFFECT)
    for key, values in group.keys.items()
}
_REFUSAL_REASONS = {key: group.reason for group in REFUSED for key in group.keys}
KNOWN_KEYS = frozenset((*FIELDS, *RENAMED, *TRANSLATED, *_HARMLESS))
_MOST_UNKNOWN_SHOWN = 8


def is_switch(key: str) -> bool:
    """Whether the flag `--key` can stand without a value."""
    key = RENAMED.get(key, key)
    if key in FIELDS:
        return accepts(FIELDS[key], bool)
    return key in TRANSLATED_SWITCHES or any(isinstance(value, bool) for value in _HARMLESS.get(key, ()))


def suggestion(word: str, candidates: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:80], sorted(candidates), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "y", "yes")


def reject_unknown(draft: Draft) -> None:
    unknown = [key for key in draft.written if key not in KNOWN_KEYS]
    if is_switched_on("ALLOW_EXTRA_ARGS"):
        for key in unknown:
            draft.values.pop(key, None)
        if unknown:
            draft.notes.append(f"Unknown keys, let through by ALLOW_EXTRA_ARGS: {', '.join(map(shown, unknown))}.")
    elif unknown:
        lines = [_unknown_key(draft, key) for key in unknown[:_MOST_UNKNOWN_SHOWN]]
        if len(unknown) > len(lines):
            lines.append(f"{len(unknown) - len(lines)} more keys are unknown.")
        raise RecipeError(
            "\n".join(lines), "docs/recipe-keys.md lists every key; ALLOW_EXTRA_ARGS=1 skips unknown ones."
        )


def set_aside(draft: Draft) -> None:
    """Leaves in the draft only what the sections take."""
    for key, value in list(draft.values.items()):
        if key in FIELDS:
            if reason := REFUSED_VALUES.get(key, {}).get(str(value).lower()):
                draft.refuse(key, str(draft.values.pop(key)).lower(), reason)
        elif not _is_harmless(key, draft.values.pop(key)):
            if key in _REFUSAL_REASONS:
                draft.refuse(key, value, _REFUSAL_REASONS[key])
            else:
                draft.ignored.append(draft.name(key))


def _is_harmless(key: str, value: Any) -> bool:
    return value in ([], {}, ()) or any(same(value, harmless) for harmless in _HARMLESS[key] if harmless is not None)


def _unknown_key(draft: Draft, key: str) -> str:
    value = draft.values.get(key)
    if isinstance(value, Mapping) and KNOWN_KEYS & value.keys():
        hint = " A recipe is flat: move the keys under it to the first column."
    elif not key.isascii():
        hint = TRANSLATED_PAGE
    else:
        hint = _likely_key(key)
    return f"{draft.places[key]}unknown key {shown(key)}.{hint}"


def _likely_key(key: str) -> str:
    # A key cut short, such as `epochs`, is not a near spelling of its full name.
    meant = [LOOKALIKES[key]] if key in LOOKALIKES else [known for known in FIELDS if f"_{key}" in f"_{known}"]
    return f" Did you mean {' or '.join(meant)}?" if 1 <= len(meant) <= 3 else suggestion(key, KNOWN_KEYS)
