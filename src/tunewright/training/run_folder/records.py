"""The stored format."""

import json
import uuid
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tunewright.errors import RecipeError

FORMAT_VERSION = 1
RECORD, MANIFEST = "run.json", "checkpoint.json"


class Stored(BaseModel):
    format_version: int = FORMAT_VERSION


StoredT = TypeVar("StoredT", bound=Stored)


def read_stored(path: Path, kind: type[StoredT]) -> StoredT | None:
    """None for a file that is absent, damaged or someone else's."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise RecipeError(f"{path} was written by a later Tunewright.", "Upgrade, or choose another output_dir.")
        return kind.model_validate(fields)
    except (OSError, ValueError, ValidationError, KeyError, TypeError):
        return None


class RunRecord(Stored):
    run: str = Field(default_factory=lambda: uuid.uuid4().hex)
    learns: dict[str, Any]  # all that decides the weights; runs that agree on it are the same run
    samples_per_rank: int | None = None
    finished: bool = False
    entries: list[str] = []


class History(BaseModel):
    """What has happened in a run so far. The logs are views of it."""

    step: int = 0
    samples: int = 0
    tokens: int = 0  # real tokens: no padding, and a shared prefix counts for each sample that has it
    seconds: float = 0.0
    reference_seconds: float = 0.0  # apart from the steps', which say how long the rest will take
    lost_steps: int = 0  # whose loss overflowed fp16
    loss_sum: float = 0.0
    unlogged: list[list[float]] = []  # the objective's figures, for each step
    entries: list[dict[str, Any]] = []  # transformers' `log_history`

    def evaluations(self, metric: str) -> dict[int, float]:
        """By step. One taken before training has no checkpoint, and is left out."""
        return {entry["step"]: entry[metric] for entry in self.entries if metric in entry and entry["step"]}

    def evaluation_at(self, step: int) -> dict[str, float]:
        entries = [entry for entry in self.entries if entry["step"] == step]
        return {name: value for entry in entries for name, value in entry.items() if name.startswith("eval_")}


class Manifest(Stored):
    run: str
    learns: dict[str, Any]
    history: History
    engine: str | None  # that wrote the optimizer's state, if any did
    ranks: int
    sizes: dict[str, int]  # of the large files, so that a copy that was cut short is noticed
