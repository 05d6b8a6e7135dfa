"""Optimizer state as safetensors, a file for each rank, that any number of ranks can read.

A tensor is split by rows, in rank order. Numbers and the loss scaler go in each file's metadata.
"""

import json
import math
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

State = dict[str, dict[str, Any]]  # by parameter name, then by kind


def write_state(folder: Path, state: State, scaler: dict[str, Any], rank: int, ranks: int) -> None:
    flat = {f"{name}/{kind}": value for name, kinds in state.items() for kind, value in kinds.items()}
    # 8-bit states share their code book, which safetensors would refuse.
    tensors = {key: v if v.numel() > 256 else v.clone() for key, v in flat.items() if isinstance(v, Tensor)}
    numbers = {key: value for key, value in flat.items() if key not in tensors}
    name = "optimizer.safetensors" if ranks == 1 else f"optimizer-{rank:05}-of-{ranks:05}.safetensors"
    save_file(tensors, folder / name, {"numbers": json.dumps(numbers), "loss_scaler": json.dumps(scaler)})


def read_state(folder: Path, rank: int, ranks: int) -> tuple[State, dict[str, Any]]:
    """This rank's rows, as `torch.chunk` and FSDP2 split them, and the loss scaler's state."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("optimizer*.safetensors"))]
        metadata = files[0].metadata()
        flat = json.loads(metadata["numbers"]) | {key: _rows(files, key, rank, ranks) for key in files[0].keys()}  # noqa: SIM118
    state: State = defaultdict(dict)
    for key, value in flat.items():
        name, _, kind = key.rpartition("/")
        state[name][kind] = value
    return dict(state), json.loads(metadata["loss_scaler"])


def _rows(files: list[Any], key: str, rank: int, ranks: int) -> Tensor:
    parts: list[Tensor] = [file.get_tensor(key) for file in files]  # mapped, so only the rows that are kept are read
    if parts[0].ndim == 0:
        return parts[0].clone()
    share = math.ceil(sum(map(len, parts)) / ranks)
    start, kept = rank * share, []
    for part in parts:
        kept.append(part[max(start, 0) : max(start + share, 0)])
        start -= len(part)
    return torch.cat(kept)
