"""One optimizer step. Nothing here waits for the device: results stay on it until someone reads them."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tunewright.data.sample import Sample
from tunewright.errors import DeviceError
from tunewright.models.scorer import Scorer
from tunewright.objectives import Objective
from tunewright.planning.plan import Plan
from tunewright.training.micro_batches import MicroBatch, cut
from tunewright.training.optimizer import Optimizer

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


@dataclass
class Stepper:
    scorer: Scorer
    objective: Objective
    optimizer: Optimizer
    plan: Plan
    seed: int

    def train(self, samples: Sequence[Sample], step: int) -> tuple[Tensor, Tensor]:
        """The step's loss, and its gradient's norm before clipping."""
        loss = self.within_memory(lambda: self.accumulate(samples, step))
        return loss, self.optimizer.step(step)

    def accumulate(self, samples: Sequence[Sample], step: int) -> Tensor:
        # Dropout depends on the seed and the step alone, so a step that is redone or resumed draws the same masks.
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step]).generate_state(1)[0]))
        weight, losses = self.objective.weight(samples), []
        for batch in self.micro_batches(samples):
            loss = self.summed_loss(batch) / weight
            self.optimizer.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def rehearse(self, heaviest: Sequence[Sample]) -> None:
        """Meets the run's peak of memory before its first step, and leaves the weights as they are."""

        def largest_micro_batch() -> None:
            self.optimizer.reserve_memory()
            batch = max(self.micro_batches(heaviest), key=lambda batch: self.plan.footprint(batch.tokens).total)
            self.optimizer.backward(self.summed_loss(batch) / self.objective.weight(heaviest))

        self.within_memory(largest_micro_batch)
        self.optimizer.clear()

    def micro_batches(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        return cut(self.objective.groups(samples), self.plan.budget, self.scorer.route)

    def summed_loss(self, batch: MicroBatch) -> Tensor:
        shape, recomputed = self.plan.memory.shape, self.plan.recomputed(batch.tokens)
        below = recomputed and recomputed + shape.layers - shape.layers_with_gradients
        return self.objective.loss(self.scorer(batch.sequences, below), batch.groups)

    def within_memory(self, work: Callable[[], Result]) -> Result:
        """When memory runs out, say because another process took some, redoes `work` in smaller pieces."""
        device = self.scorer.device
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not device.is_out_of_memory(error):
                    raise
                if not (smaller := self.plan.shrunk()):
                    raise DeviceError(
                        f"{device.card.name} ran out of memory, even with the smallest micro-batches.",
                        "Stop other programs that use it, or lower cutoff_len. The same command resumes the run.",
                    ) from error
            # Outside the handler, as the traceback holds the activations.
            self.plan = smaller
            self.optimizer.clear()
            gc.collect()
            device.release_memory()
            logger.warning("Out of memory: redoing the step in micro-batches of %d tokens.", smaller.budget)
