"""All that the step, the loop and the plan know of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.data import Samples
from tunewright.data.sample import Sample
from tunewright.ops.forest import Upload
from tunewright.planning.shape import Route


@dataclass(frozen=True)
class Scored:
    """A micro-batch, and what the model made of it."""

    groups: Sequence[Sample]
    # Sequence after sequence: the log-probability of each label or, from a reward model, one reward.
    scores: Tensor
    upload: Upload

    def log_probs(self) -> Tensor:
        """[group, sequence], summed over the labels."""
        counts = [int(sequence.labelled.sum()) for group in self.groups for sequence in group]
        return torch.stack([part.sum() for part in self.scores.split(counts)]).view(len(self.groups), -1)

    def facts(self) -> Tensor:
        """[3, group, sequence]: the count of labels, the reference's log-probability, and 1 if it is desirable."""
        rows = [[(each.labelled.sum(), each.reference, each.desirable) for each in group] for group in self.groups]
        return self.upload(np.array(rows, np.float32)).movedim(-1, 0)


class Objective(ABC):
    """Unless it says otherwise, it is a mean over samples, each of which stays in one micro-batch."""

    figures: tuple[str, ...]  # "loss", and then what else `sums` adds up
    predicts_tokens = False  # the loss is a mean over labels, so that there is a perplexity and a token accuracy
    dropout = False
    needs_reference = False
    surveys = False

    def groups(self, samples: Sequence[Sample]) -> list[Sample]:
        """The sequences of a step that get a gradient, grouped by what must stay in one micro-batch."""
        return list(samples)

    def largest_groups(self, samples: Samples, route: Route) -> NDArray[np.integer]:
        """The most tokens that one group of each sample takes in a micro-batch."""
        return samples.longest

    def weight(self, samples: Sequence[Sample]) -> int:
        """What a step's sums are divided by, so that no split of the step changes the gradient."""
        return len(samples)

    @abstractmethod
    def sums(self, batch: Scored, baseline: Tensor) -> Tensor:
        """[figure] of a micro-batch. `baseline` is the mean of `survey` over the samples of the whole step."""

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """What is logged."""
        return means

    def surveyed(self, samples: Sequence[Sample]) -> list[Sample]:
        """With `surveys`, the groups that all ranks run with no gradient before a step."""
        raise NotImplementedError

    def survey(self, batch: Scored) -> Tensor:
        """The sum over a micro-batch of those."""
        raise NotImplementedError
