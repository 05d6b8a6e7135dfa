"""The rules in rules/*.toml, compiled. rules/README.md describes their fields.

Patterns run on RE2, which matches hundreds of them in one pass and takes linear time whatever a log holds.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import re2

from tunewright.doctor.finding import Language, read_table

# A line belongs to the first rule that matches it, so the particular come before the general.
RULE_FILES = ("memory", "ascend", "nvidia", "distributed", "hub", "data", "model", "training", "libraries", "system")

_DETAIL = "(?P<name>"
_FULL_WIDTH = "[：（“]"  # a translated line matches a rule only once its punctuation is made plain

Tier = Literal["cause", "symptom", "timeout", "vague", "consequence"]
Wording = Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Rule:
    kind: str
    match: list[str]
    en: Wording
    zh: Wording
    tier: Tier = "cause"
    variant: Iterable[Mapping[str, Any]] = ()
    silent: bool = False
    heals: bool = False
    explains: Iterable[str] = ()

    def wording(self, lang: Language, contexts: set[str]) -> Wording:
        fitting = (variant[lang] for variant in self.variant if variant["when"] in contexts)
        return {**getattr(self, lang), **next(fitting, {})}

    def detail(self, line: str) -> str:
        """What the line calls the operator, package or path at fault, if a pattern captures it."""
        matches = (_compile(pattern, captures=True).search(line) for pattern in self.match if _DETAIL in pattern)
        return next((found["name"] for found in matches if found and found["name"]), "")


class Rulebook:
    def __init__(self) -> None:
        self.rules = [Rule(kind, **rule) for file in RULE_FILES for kind, rule in _table(file).items()]
        signs = _table("signs")
        self._errors = errors = {rule: _any(rule.match) for rule in self.rules} | _patterns(signs["error"])
        milestones = _patterns(signs["milestone"])

        self.suspect = _compile(_any([*errors.values(), _FULL_WIDTH]))
        self.in_line = _Labels(errors | _patterns(signs["tone"]))
        self.in_block = _Labels(milestones | _patterns(signs["context"]))
        # Matched from the start of a block, the greedy prefix makes each of these end at the last occurrence.
        self.last_milestone = {name: _compile(rf"\C*(?:{pattern})") for name, pattern in milestones.items()}

    def locate(self, error: Rule | str, line: str) -> tuple[int, int]:
        found = _compile(self._errors[error]).search(line)
        return found.span() if found else (0, 0)


@functools.cache
def rulebook() -> Rulebook:
    return Rulebook()


class _Labels:
    """Tells in one pass which of many patterns occur in a text."""

    def __init__(self, patterns: Mapping[Any, str]) -> None:
        self._labels = list(patterns)
        self._set = re2.Set.SearchSet(_options(captures=False))
        for pattern in patterns.values():
            self._set.Add(f"(?m){pattern}")
        self._set.Compile()

    def __call__(self, text: bytes) -> list[Any]:
        return [self._labels[index] for index in sorted(self._set.Match(text) or ())]


def _table(name: str) -> dict[str, Any]:
    return read_table(f"rules/{name}.toml")


def _patterns(table: Mapping[str, list[str]]) -> dict[Any, str]:
    return {name: _any(patterns) for name, patterns in table.items()}


def _any(patterns: Iterable[str]) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns).replace(_DETAIL, "(?:")


def _compile(pattern: str, captures: bool = False) -> Any:
    return re2.compile(f"(?m){pattern}", _options(captures))


def _options(captures: bool) -> Any:
    options = re2.Options()
    options.case_sensitive = False
    options.never_capture = not captures
    options.max_mem = 256 << 20  # the automaton grows as the text needs it; varied text thrashes a smaller one
    options.log_errors = False
    return options
