"""Data-parallel engines. The step and the loop know only this interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from tunewright.models.scoring.scorer import Scorer
from tunewright.training.ranks.group import Group


class Engine(ABC):
    name: str  # a checkpoint's optimizer state is read only by the engine that wrote it
    scorer: Scorer
    group: Group
    rate: Callable[[int], float]
    scales_loss: bool
    # Whether a micro-batch involves collectives, so that every rank must run as many as any other.
    lockstep: bool

    def forward(self, *arguments: object) -> Tensor:
        """The scorer's."""
        log_probs: Tensor = self.scorer(*arguments)
        return log_probs

    @abstractmethod
    def begin(self) -> None:
        """Before a step's first forward pass."""

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds to the step's gradient, which is the sum over all micro-batches of all ranks."""

    @abstractmethod
    def step(self, step: int) -> Tensor:
        """Updates the weights, and returns the gradient's norm before clipping: not finite if the step was skipped."""

    @abstractmethod
    def discard(self) -> None:
        """Forgets gradients that are zero or, in a single process, any."""

    @abstractmethod
    def whole_weights(self, frozen_too: bool) -> dict[str, Tensor] | None:
        """Called by all ranks. For rank 0, what to save in place of the model's own state, if that is shards."""

    def _gathered(self, wanted: Callable[[Tensor], bool], to_lead: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """The wanted part of the model's state, one tensor at a time. Tied names get one tensor."""
        state = self.scorer.model.state_dict(keep_vars=True)
        whole = {tensor: to_lead(tensor) for tensor in dict.fromkeys(state.values()) if wanted(tensor)}
        return {name: whole[tensor] for name, tensor in state.items() if tensor in whole}

    @abstractmethod
    def save_state(self, folder: Path) -> None:
        """Called by all ranks: whatever resuming needs beside the weights."""

    @abstractmethod
    def load_state(self, folder: Path) -> None: ...
