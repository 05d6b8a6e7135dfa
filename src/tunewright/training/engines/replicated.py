"""Every rank holds the whole model, and gradients are summed once a step. With one rank, plain training."""

from pathlib import Path

import torch
from torch import Tensor

from tunewright.errors import RecipeError
from tunewright.models.scoring.scorer import Scorer
from tunewright.training.engines import Engine
from tunewright.training.engines.state_files import read_state, write_state
from tunewright.training.optimizer import Optimizer
from tunewright.training.ranks.group import Group

BUCKET_ELEMENTS = 2**24


class ReplicatedEngine(Engine):
    name, lockstep = "fsdp", False

    def __init__(self, scorer: Scorer, optimizer: Optimizer, group: Group) -> None:
        self.scorer, self.optimizer, self.group = scorer, optimizer, group
        self.rate, self.scales_loss = optimizer.rate, optimizer.scaler.is_enabled()

    def begin(self) -> None:
        self.optimizer.begin()

    def backward(self, loss: Tensor, last: bool) -> None:
        self.optimizer.backward(loss)

    def step(self, step: int) -> Tensor:
        if self.group.size > 1 and not self.lockstep:
            self._sum_gradients()
        return self.optimizer.step(step)

    def _sum_gradients(self) -> None:
        """Small tensors travel together, as each collective has a fixed cost."""
        buckets: list[list[Tensor]] = [[]]
        filled = 0
        for gradient in self.optimizer.gradients():
            if filled and filled + gradient.numel() > BUCKET_ELEMENTS:
                buckets, filled = [*buckets, []], 0
            buckets[-1].append(gradient)
            filled += gradient.numel()
        for bucket in buckets:
            parts = self.group.sum(torch.cat([part.flatten() for part in bucket])).split([g.numel() for g in bucket])
            torch._foreach_copy_(bucket, [part.view(g.shape) for part, g in zip(parts, bucket, strict=True)])

    def discard(self) -> None:
        self.optimizer.clear()

    def whole_weights(self, frozen_too: bool) -> dict[str, Tensor] | None:
        return None

    def save_state(self, folder: Path) -> None:
        if self.group.leads or self.lockstep:
            write_state(folder, self.optimizer.state(), self.optimizer.scaler.state_dict(), *self._shard)

    def load_state(self, folder: Path) -> None:
        state, scaler = read_state(folder, *self._shard)
        if strays := state and sorted(state.keys() ^ self.optimizer.tensors.keys()):
            raise RecipeError(
                f"{folder} trained other weights: see {strays[0]}.", "Resume with the tuning that made it."
            )
        self.optimizer.load_state(state)
        self.optimizer.set_loss_scale(**scaler)

    @property
    def _shard(self) -> tuple[int, int]:
        return (self.group.rank, self.group.size) if self.lockstep else (0, 1)
