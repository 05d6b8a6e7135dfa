"""The ranks of a job. A process by itself is a group of one, so nothing else needs to ask."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tunewright.devices import Device
from tunewright.errors import DeviceError, PeerFailure
from tunewright.training.ranks.environment import MEETING_FOLDER, is_launched, local_ranks, number
from tunewright.training.ranks.watchdog import Watchdog

# Recipes set ddp_timeout to years, to outlast data preparation. Here only the inside of a step is timed.
LONGEST_STEP_WAIT = 1800
LONGEST_SILENCE = 120
LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Timed out waiting|Read error")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    # On the host, so that they never wait for a card. The patient one has no time limit, and relies on the watchdog.
    _timed: Any = None
    _patient: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, *numbers: int) -> list[list[int]]:
        """For each of `numbers`, its value on every rank. For use within a step."""
        if self.size == 1:
            return [[value] for value in numbers]
        table = torch.zeros(len(numbers), self.size, dtype=torch.int64)
        table[:, self.rank] = torch.tensor(numbers)
        dist.all_reduce(table, group=self._timed)
        return table.tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, on the device."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def from_lead[Value](self, make: Callable[[], Value]) -> Value:
        """Runs `make` on rank 0 while the others wait, however long it takes, and gives all of them its result."""
        box = [make() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self._patient)
        return box[0]  # type: ignore[return-value]

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier(group=self._patient)


ALONE = Group()


@contextmanager
def joined(device: Device, timeout: int) -> Iterator[Group]:
    if not is_launched():
        yield ALONE
        return
    limit = timedelta(seconds=min(timeout, LONGEST_STEP_WAIT))
    if not dist.is_initialized():
        _initialise(device, _store(limit), number("RANK", 0), number("WORLD_SIZE", 1), limit)
    timed, patient = (dist.new_group(backend="gloo", timeout=wait) for wait in (limit, timedelta(days=30)))
    group = Group(dist.get_rank(), dist.get_world_size(), timed, patient)
    store = dist.PrefixStore(f"watchdog/{group._timed.group_name}", dist.distributed_c10d._get_default_store())
    watchdog = Watchdog(store, group.rank, group.size, min(timeout / 2, LONGEST_SILENCE))
    try:
        if float(group.sum(torch.ones(1, device=device.torch_device))) != group.size:
            raise DeviceError(
                "A sum over the ranks came out wrong.", "Run `tunewright doctor`, and check the interconnect."
            )
        yield group
        group.wait()
    except Exception as error:
        lost = isinstance(error, RuntimeError) and LOST_PEER.search(str(error))
        earlier = None
        with suppress(RuntimeError):  # the store may be gone too
            what = "lost contact with another rank, which died or stalled" if lost else f"failed: {error}"
            earlier = watchdog.announce(f"Rank {group.rank} {what}")
        if lost:
            raise PeerFailure(
                earlier or "Another rank died or stalled.", "The same command resumes the run."
            ) from error
        raise
    finally:
        watchdog.stop()


def ensure_process_group(device: Device) -> None:
    """The sharding engines need one even for a single process."""
    if not dist.is_initialized():
        _initialise(device, dist.HashStore(), 0, 1, timedelta(seconds=LONGEST_STEP_WAIT))


def _store(limit: timedelta) -> dist.Store:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if (folder := os.environ.get(MEETING_FOLDER)) and local_ranks() == number("WORLD_SIZE", 1):
        return dist.FileStore(str(Path(folder, f"store-{attempt}")), -1)
    store, _, _ = next(dist.rendezvous("env://", timeout=max(limit, timedelta(minutes=10))))
    return dist.PrefixStore(f"attempt-{attempt}", store)


def _initialise(device: Device, store: dist.Store, rank: int, size: int, limit: timedelta) -> None:
    kind = device.torch_device.type
    # Offloaded tensors are reduced on the host.
    backend = "gloo" if kind == "cpu" else f"cpu:gloo,{kind}:{device.collective_backend}"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
