"""The models and adapters that a run begins with, known by their content where they are on this machine.

A path says too little: an earlier stage that is run again leaves other weights under it, and a project may move.
"""

import json
import os
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from tunewright.hub import Need, fault_in, weight_files

FINGERPRINTS = "starting weights"  # in a record's `learns`: for each key, one for each name
START_KEYS: dict[str, Need] = {
    "model_name_or_path": "weights",
    "adapter_name_or_path": "adapter",
    "ref_model": "weights",
    "ref_model_adapters": "adapter",
}
_BLOCK_BYTES, _BLOCKS_OF_A_PICKLE = 4096, 512  # stored runs depend on these


class Start(NamedTuple):
    name: str  # a whole path, or a name on a hub
    fingerprint: str | None  # None on a hub, and where the weights have gone

    def matches(self, other: "Start") -> bool:
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return self.name == other.name


def whole_path(name: str) -> str:
    return str(Path(name).resolve()) if os.path.isdir(name) else name  # noqa: PTH112 (no error for an overlong name)


def names_in(settings: Mapping[str, Any], key: str) -> list[str]:
    value = settings.get(key) or []
    return [whole_path(name) for name in ([value] if isinstance(value, str) else value)]


def as_setting(key: str, names: list[str]) -> str | list[str]:
    return names[0] if START_KEYS[key] == "weights" else names


def recorded(learns: Mapping[str, Any], key: str) -> list[Start]:
    return [Start(*pair) for pair in zip_longest(names_in(learns, key), learns.get(FINGERPRINTS, {}).get(key, []))]


def found(name: str, key: str) -> Start:
    folder, need = Path(name), START_KEYS[key]
    is_here = folder.is_absolute() and folder.is_dir() and not fault_in(folder, need)
    return Start(name, fingerprint(weight_files(folder, need)) if is_here else None)


def fingerprint(files: Iterable[Path]) -> str:
    """Of each tensor's first block, however they are sharded. Reading 7B weights whole may take minutes."""
    digests = {}
    for path in files:
        with path.open("rb") as file:
            for name, (start, end) in _spans(path, file).items():
                file.seek(start)
                digests[name] = xxhash.xxh3_64_hexdigest(file.read(min(end - start, _BLOCK_BYTES)))
    return xxhash.xxh3_64_hexdigest(json.dumps(digests, sort_keys=True).encode())


def _spans(path: Path, file: BinaryIO) -> dict[str, tuple[int, int]]:
    """Where each tensor lies in the file. Only torch can tell that of a pickle, which is cut evenly."""
    if path.suffix != ".safetensors":
        size = path.stat().st_size
        starts = range(0, size, max(_BLOCK_BYTES, size // _BLOCKS_OF_A_PICKLE))
        return {f"{path.name}:{start}": (start, size) for start in starts}
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    offsets = {name: tensor["data_offsets"] for name, tensor in header.items() if name != "__metadata__"}
    return {name: (file.tell() + start, file.tell() + end) for name, (start, end) in offsets.items()}
