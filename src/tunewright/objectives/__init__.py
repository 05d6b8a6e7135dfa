"""What is minimised. An objective is a data shape and a plain function of per-token log-probabilities."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from tunewright.data.sample import Sample


class Objective(Protocol):
    def groups(self, samples: Sequence[Sample]) -> list[Sample]:
        """The sequences of a step, grouped by what must stay in one micro-batch."""

    def weight(self, samples: Sequence[Sample]) -> int:
        """What a step's summed loss is divided by, so that no split of the step changes the gradient."""

    def loss(self, log_probs: Tensor, groups: Sequence[Sample]) -> Tensor:
        """A micro-batch's summed loss. `log_probs` has one entry for each label, sequence after sequence."""
