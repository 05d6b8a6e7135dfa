from collections.abc import Sequence

from torch import Tensor

from tunewright.data.sample import Sample


class NextToken:
    """The mean negative log-likelihood of a step's labelled tokens: supervised tuning and pre-training alike."""

    def groups(self, samples: Sequence[Sample]) -> list[Sample]:
        return [(sequence,) for sample in samples for sequence in sample if sequence.labelled.any()]

    def weight(self, samples: Sequence[Sample]) -> int:
        return sum(int(sequence.labelled.sum()) for sample in samples for sequence in sample)

    def loss(self, log_probs: Tensor, groups: Sequence[Sample]) -> Tensor:
        return -log_probs.sum()
