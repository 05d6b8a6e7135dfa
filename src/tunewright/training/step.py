"""One optimizer step. Nothing here waits for the device: results stay on it until someone reads them."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.data import Samples
from tunewright.data.sample import Sample
from tunewright.errors import DeviceError, RankOutOfMemory
from tunewright.objectives import Objective
from tunewright.objectives.base import Scored
from tunewright.planning.plan import Plan
from tunewright.training.engines import Engine
from tunewright.training.micro_batches import MicroBatch, cut
from tunewright.training.ranks.dealing import costs, deal

logger = logging.getLogger(__name__)
Grouping = Callable[[Sequence[Sample]], list[Sample]]


@dataclass(frozen=True)
class Share:
    """This rank's part of a step."""

    indices: NDArray[np.int64]  # of the whole step
    own: NDArray[np.int64]  # of `samples`
    samples: list[Sample]
    filler: Sample  # run to no effect while other ranks have micro-batches left


@dataclass
class Stepper:
    engine: Engine
    objective: Objective
    plan: Plan
    seed: int

    def __post_init__(self) -> None:
        self.engine.scorer.train(self.objective.dropout)

    def train(self, share: Share, step: int) -> Tensor:
        """The gradient's norm before clipping, and then the mean of each of the objective's figures over all ranks."""
        baseline = self.baseline([share])
        means = self.engine.group.sum(self.within_memory(lambda: self.accumulate(share, step, baseline)))
        return torch.cat([self.engine.step(step)[None], means])

    def accumulate(self, share: Share, step: int, baseline: Tensor) -> Tensor:
        # Dropout depends on the seed and the step alone, so a step that is redone or resumed draws the same masks.
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step, self.engine.group.rank]).generate_state(1)[0]))
        self.engine.begin()
        (weights,) = self.engine.group.gather(self.objective.weight(share.samples))
        total = self.zeros(len(self.objective.figures))
        for batch, counts, last in self.micro_batches(share, self.objective.groups):
            means = self.objective.sums(self.score(batch), baseline) * (counts / sum(weights))
            self.engine.backward(means[0], last)
            total += means.detach()
        return total

    @torch.no_grad()
    def baseline(self, shares: Iterable[Share]) -> Tensor:
        """The mean of the objective's survey over the samples of all ranks."""

        def surveyed(share: Share) -> Tensor:
            batches = self.micro_batches(share, self.objective.surveyed)
            return sum(
                (self.objective.survey(self.score(batch)) * counts for batch, counts, _ in batches), self.zeros()
            )

        total, samples = self.zeros(), 0
        for share in shares if self.objective.surveys else ():
            total += self.engine.group.sum(self.within_memory(partial(surveyed, share)))
            samples += len(share.indices)
        return total / max(samples, 1)

    def share(self, samples: Samples, indices: NDArray[np.int64]) -> Share:
        group, tokens = self.engine.group, samples.tokens[indices]
        own = indices[deal(costs(tokens, samples.longest[indices], self.plan.memory.shape), group.size)[group.rank]]
        return Share(indices, own, [samples[index] for index in own], samples[indices[tokens.argmin()]])

    def ahead(self, samples: Samples, indices: NDArray[np.int64]) -> Share:
        """A share that is run after the one at hand. Its images are decoded while the device works."""
        share = self.share(samples, indices)
        self.engine.scorer.prefetch([sequence for sample in share.samples for sequence in sample])
        return share

    def micro_batches(self, share: Share, grouping: Grouping) -> Iterator[tuple[MicroBatch, bool, bool]]:
        """Each with whether it counts, and whether it is the last."""
        batches = self._cut(grouping(share.samples))
        turns = max(self.engine.group.gather(len(batches))[0]) if self.engine.lockstep else len(batches)
        for turn in range(turns):
            counts = turn < len(batches)
            yield batches[turn] if counts else self._cut(grouping([share.filler]))[-1], counts, turn == turns - 1

    def score(self, batch: MicroBatch) -> Scored:
        shape = self.plan.memory.shape
        recomputed = self.plan.recomputed(batch.tokens).above(shape.layers - shape.layers_with_gradients)
        return Scored(batch.groups, self.engine.forward(batch.sequences, recomputed), self.engine.scorer.device.upload)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.engine.scorer.device.torch_device)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """With no gradient and no dropout."""
        self.engine.scorer.eval()
        with torch.no_grad():
            yield
        self.engine.scorer.train(self.objective.dropout)

    def rehearse(self, heaviest: Sequence[Sample], has_state: bool) -> None:
        """Meets the run's peak of memory before its first step, and leaves the weights as they are."""

        def largest_micro_batch() -> None:
            batches = self._cut(self.objective.groups(heaviest))
            batch = max(batches, key=lambda batch: self.plan.footprint(batch.tokens).total)
            peak = self.plan.footprint(batch.tokens)
            # Stands in for the optimizer's state, which the first update allocates.
            device = self.engine.scorer.device.torch_device
            ballast = torch.empty(0 if has_state else peak.optimizer, dtype=torch.uint8, device=device)
            self.engine.begin()
            # A second micro-batch finds the first one's gradients in memory, which matters if they are large.
            for last in (False, True) if peak.gradients > peak.activations // 8 else (True,):
                self.engine.backward(self.objective.sums(self.score(batch), self.zeros())[0] * 0, last)
            del ballast

        if self.plan.tries_worst_batch:
            self.within_memory(largest_micro_batch)
            self.engine.discard()

    def within_memory[Result](self, work: Callable[[], Result]) -> Result:
        """When memory runs out, say because another process took some, redoes `work` in smaller pieces."""
        device = self.engine.scorer.device
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not device.is_out_of_memory(error):
                    raise
                problem = f"{device.card.name} ran out of memory"
                remedy = "Stop other programs that use it, or lower cutoff_len. The same command resumes the run."
                if not (smaller := self.plan.shrunk()):
                    raise DeviceError(f"{problem}, even with the smallest micro-batches.", remedy) from error
                if self.engine.group.size > 1 or self.engine.lockstep:  # a collective was left half done
                    raise RankOutOfMemory(
                        f"{problem}.", f"Set micro_batch_tokens={smaller.budget}. {remedy}"
                    ) from error
            # Outside the handler, as the traceback holds the activations.
            self.plan = smaller
            self.engine.discard()
            self.engine.scorer.stop_replaying()
            gc.collect()
            device.release_memory()
            logger.warning("Out of memory: redoing the step in micro-batches of %d tokens.", smaller.budget)

    def _cut(self, groups: Sequence[Sample]) -> list[MicroBatch]:
        scorer = self.engine.scorer
        return cut(groups, self.plan.budget, scorer.route, scorer.shares_prefixes) if groups else []
