"""The UI in one language. English stands in the code, and `zh.toml` has the Chinese for as much as it has."""

import io
import re
import tomllib
from datetime import datetime
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader

from tunewright.doctor import Language, diagnose, phrase
from tunewright.errors import TunewrightError
from tunewright.planning.summary import gib
from tunewright.recipe import FIELDS
from tunewright.ui.form import as_text, faults_by_key
from tunewright.ui.jobs import Failure


class Words:
    def __init__(self, lang: Language) -> None:
        self.lang = lang
        table = tomllib.loads(files(__package__).joinpath("zh.toml").read_text("utf-8")) if lang == "zh" else {}
        self._words, self._keys, self._metrics = (table.get(part, {}) for part in ("words", "keys", "metrics"))
        self._faults = {_pattern_of(english): ours for english, ours in table.get("faults", {}).items()}
        # All HTML comes from these macros, which escape whatever they are given.
        views = Environment(
            loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        views.filters |= {"gib": gib, "figure": _figure, "text": as_text, "when": _when, "css": _css_string}
        self.show: Any = views.get_template("views.html").make_module({"t": self, "phrase": self._phrase})

    def __call__(self, english: str, **blanks: object) -> str:
        return self._words.get(english, english).format(**blanks)

    def describe(self, key: str) -> str:
        return self._keys.get(key, FIELDS[key].description)

    def metric(self, name: str) -> str:
        return self._metrics.get(name, name)

    def fault(self, message: str) -> str:
        """An error's message, which the commands write in English."""
        return "\n".join(map(self._fault_line, message.splitlines()))

    def _fault_line(self, line: str) -> str:
        for pattern, ours in self._faults.items():
            if found := pattern.fullmatch(line.strip()):
                return ours.format(**found.groupdict()) + self._fault_line(found["next_sentence"] or "")
        return line

    def refusal(self, error: TunewrightError | OSError) -> str:
        return self.show.notice(self.fault(str(error)), "bad")

    def marks(self, message: str, page: str = "key") -> str:
        """Lays each line of an error's message at the field that it names."""
        return self.show.marks({key: self.fault(line) for key, line in faults_by_key(message).items()}, page)

    def failure(self, failure: Failure) -> str:
        """The doctor's findings, unless the command has already named a fault in the recipe or the data."""
        ending = f"\nexit code {failure.exit_code}" if failure.exit_code and not failure.message else ""
        log = io.BytesIO((failure.log + ending).encode())
        findings = () if failure.exit_code == 2 else diagnose(log, self.lang).findings
        explained = [finding for finding in findings if finding.known or not failure.message]
        return self.show.failure(explained, self.fault(failure.message), failure.log)

    def _phrase(self, key: str) -> str:
        return phrase(key, self.lang)


def _pattern_of(english: str) -> re.Pattern[str]:
    with_blanks = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>.{1,300}?)", re.escape(english))
    return re.compile(rf"{with_blanks}(?: (?P<next_sentence>[A-Z].*))?")


def _figure(value: object) -> str:
    if not isinstance(value, int | float):
        return "–"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M")


def _css_string(text: str) -> str:
    return "".join(f"\\{ord(letter):06x}" for letter in text)
