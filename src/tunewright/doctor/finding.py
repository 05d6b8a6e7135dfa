"""What the doctor says, and the languages it says it in."""

import functools
import locale
import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

from tunewright.credentials import without_credentials
from tunewright.errors import RecipeError

Language = Literal["en", "zh"]
UNKNOWN = "unknown"

_CONTROL = r"[\x00-\x1f\x7f-\x9f]+"


@dataclass(frozen=True)
class Finding:
    cause: str
    remedy: str
    evidence: tuple[str, ...] = ()
    kind: str = UNKNOWN  # the name of the rule or check that made it

    @property
    def known(self) -> bool:
        return self.kind != UNKNOWN


def language(explicit: str | None = None) -> Language:
    if explicit:
        if explicit[:2].lower() not in ("en", "zh"):
            raise RecipeError(f"--lang: there are no messages in {explicit!r}.", "Use en or zh.")
        name = explicit
    else:
        variables = (os.environ.get(name) for name in ("LC_ALL", "LC_MESSAGES", "LANG", "LANGUAGE"))
        name = next(filter(None, variables), None) or locale.setlocale(locale.LC_CTYPE)  # Windows sets none of them
    return "zh" if name.lower().startswith(("zh", "chinese")) else "en"


@functools.cache
def read_table(path: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(path).read_text("utf-8"))


def phrase(key: str, lang: Language, **values: object) -> str:
    return read_table("messages.toml")["phrase"][key][lang].format(**values)


def finding(kind: str, lang: Language, evidence: Iterable[str] = (), **values: object) -> Finding:
    """The finding of this kind in messages.toml, with its blanks filled."""
    text = read_table("messages.toml")[kind][lang]
    quoted = tuple(quotable(line) for line in evidence if line)
    return Finding(text["cause"].format(**values), text["remedy"].format(**values), quoted, kind)


def quotable(line: str) -> str:
    """A line fit for a terminal and for a public bug report: no control codes and no credentials."""
    return re.sub(_CONTROL, " ", without_credentials(line)).strip()
