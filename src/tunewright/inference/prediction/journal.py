"""Answers as they are finished, a line for each, so that an interrupted job continues."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Answer(NamedTuple):
    text: str
    finish_reason: str
    tokens: int


class Journal:
    """Each line names its job, by a hash of all that decides the answers. Other jobs' lines are passed over."""

    def __init__(self, path: Path, job: str) -> None:
        self._path, self._job = path, job
        self.answers: dict[int, Answer] = {}
        content = path.read_bytes() if path.exists() else b""
        for line in content.split(b"\n"):
            with suppress(ValueError, TypeError, KeyError):  # a line that was being written
                if (entry := json.loads(line))["job"] == job:
                    self.answers[entry["row"]] = Answer(*(entry[name] for name in Answer._fields))
        self._opening = "\n" if content and not content.endswith(b"\n") else ""

    def add(self, row: int, answer: Answer) -> None:
        self.answers[row] = answer
        line = json.dumps({"job": self._job, "row": row, **answer._asdict()}, ensure_ascii=False)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{self._opening}{line}\n")
        self._opening = ""
