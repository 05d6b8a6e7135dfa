"""The stored format. Every later release must read it, so a field is only ever added, with a default."""

import json
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, Field

from tunewright.errors import RecipeError

FORMAT_VERSION = 1
RECORD, MANIFEST = "run.json", "checkpoint.json"
SAVED_RECIPE, TRAINER_LOG = "training_args.yaml", "trainer_log.jsonl"
ALL_RESULTS, LOG_FILE = "all_results.json", "tunewright.log"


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


class Stored(BaseModel):
    format_version: int = FORMAT_VERSION
    digests: dict[str, str] = {}  # of the files of tensors that were saved with it

    def to_json(self) -> str:
        """With a checksum, as a damaged digit would still parse."""
        fields = self.model_dump()
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=2) + "\n"


class RunRecord(Stored):
    """run.json"""

    run: str = Field(default_factory=lambda: uuid.uuid4().hex)
    learns: dict[str, Any]  # see identity.py; empty where only `eval` or `predict` has written
    samples_per_rank: int | None = None
    finished: bool = False
    entries: list[str] = []  # the files and folders that are ours


class Manifest(Stored):
    """checkpoint.json"""

    run: str
    learns: dict[str, Any]
    history: History
    engine: str | None  # that wrote the optimizer's state, if any did
    ranks: int
    sizes: dict[str, int]  # of the files in `digests`, which the earliest checkpoints lack


def read_stored[StoredT: Stored](path: Path, kind: type[StoredT]) -> StoredT | None:
    """None for a file that is absent, damaged or someone else's."""
    try:
        fields = json.loads(path.read_bytes())
        checksum = fields.pop("checksum", None)
        if checksum is not None and checksum != _checksum(fields):
            return None
        if fields["format_version"] > FORMAT_VERSION:
            raise RecipeError(f"{path} was written by a later Tunewright.", "Upgrade, or choose another output_dir.")
        return kind.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def _checksum(fields: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def digests_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = sorted(names)
    with ThreadPoolExecutor() as pool:  # one thread hashes more slowly than a fast disk reads
        return dict(zip(names, pool.map(_digest, [folder / name for name in names]), strict=True))


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def first_damage(folder: Path, digests: Mapping[str, str]) -> str | None:
    """Says which file is no longer as it was saved, if one is not."""
    try:
        found = digests_of(folder, digests)
    except OSError as error:
        return f"{Path(error.filename or folder).name} cannot be read ({error.strerror})"
    changed = [name for name in digests if found[name] != digests[name]]
    return f"{changed[0]} has been damaged or changed since it was saved" if changed else None
