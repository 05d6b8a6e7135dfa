"""Supervised tuning and pre-training."""

from collections.abc import Sequence

from torch import Tensor

from tunewright.data.sample import Sample
from tunewright.objectives.base import Objective, Scored


class NextToken(Objective):
    """The mean negative log-likelihood of a step's labelled tokens."""

    figures, predicts_tokens, dropout = ("loss",), True, True

    def groups(self, samples: Sequence[Sample]) -> list[Sample]:
        return [(sequence,) for sample in samples for sequence in sample if sequence.labelled.any()]

    def weight(self, samples: Sequence[Sample]) -> int:
        return sum(int(sequence.labelled.sum()) for sample in samples for sequence in sample)

    def sums(self, batch: Scored, baseline: Tensor) -> Tensor:
        return -batch.scores.sum(0, keepdim=True)
