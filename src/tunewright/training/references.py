"""The reference model's log-probability of each answer: computed once, ahead, and kept in every checkpoint.

So no second model sits in memory, later epochs pay nothing, and a resumed run has the values that it began with.
"""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from torch import Tensor

from tunewright.data import PreparedData, Samples
from tunewright.data.report import counted
from tunewright.errors import TrainingError
from tunewright.training.run_folder.checkpoint import REFERENCES
from tunewright.training.step import Share, Stepper

logger = logging.getLogger(__name__)

Indices = NDArray[np.int64]
Due = list[tuple[Samples, list[Indices]]]  # for each data set that lacks values, the samples to run together


@dataclass
class References:
    # By a data set's fingerprint, a value for each of its sequences: NaN where none was needed.
    values: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    seconds: float = 0.0

    @classmethod
    def load(cls, checkpoint: Path) -> Self:
        return cls(load_file(checkpoint / REFERENCES) if (checkpoint / REFERENCES).is_file() else {})

    def save(self, checkpoint: Path) -> None:
        if self.values:
            save_file(self.values, checkpoint / REFERENCES)

    def due(self, uses: Iterable[tuple[Samples, Iterable[Indices]]]) -> Due:
        """`uses` are the steps that will be taken over each data set.

        Samples are run in the company that they first train in. The micro-batches are then the same, and so is the
        rounding: before its first update, the model agrees with its reference even in 16 bits.
        """
        due = []
        for samples, steps in uses:
            lacking, batches = np.isnan(self._of(samples)[samples.bounds[:-1]]), []
            left = int(lacking.sum())
            for indices in steps:
                if not left:
                    break
                if len(new := indices[lacking[indices]]):
                    batches.append(new)
                    lacking[new], left = False, left - len(new)
            if batches:
                due.append((samples, batches))
        return due

    def compute(self, stepper: Stepper, due: Due) -> None:
        """By the stepper's model, as it is now. All ranks call this, and each gets every value."""
        count, group = sum(len(indices) for _, batches in due for indices in batches), stepper.engine.group
        logger.info("Scoring %s with the reference model, once for all epochs.", counted(count, "sample"))
        started = time.monotonic()
        with stepper.evaluating():
            for samples, batches in due:
                found = stepper.zeros(len(samples.sequences))
                upcoming = stepper.ahead(samples, batches[0])
                for following in [*batches[1:], batches[-1][:1]]:
                    share, upcoming = upcoming, stepper.ahead(samples, following)
                    _score(stepper, samples, share, found)
                group.wait()  # with no time limit, as the ranks have not met since the pass began
                values = group.sum(found).cpu().numpy()
                if not np.isfinite(values).all():
                    raise TrainingError(
                        "The reference model's log-probabilities are not finite.",
                        "Check its weights, or set precision=bf16 or fp32.",
                    )
                done = np.isin(np.arange(len(samples)), np.concatenate(batches))
                np.copyto(self._of(samples), values, where=np.repeat(done, np.diff(samples.bounds)))
        self.seconds += time.monotonic() - started

    def attached(self, data: PreparedData) -> PreparedData:
        """The data, with the values on its sequences."""
        if not self.values:
            return data
        evaluation = {name: samples.with_references(self._of(samples)) for name, samples in data.evaluation.items()}
        return replace(data, train=data.train.with_references(self._of(data.train)), evaluation=evaluation)

    def _of(self, samples: Samples) -> NDArray[np.float32]:
        return self.values.setdefault(samples.fingerprint, np.full(len(samples.sequences), np.nan, np.float32))


def _score(stepper: Stepper, samples: Samples, share: Share, found: Tensor) -> None:
    """Writes this rank's values into `found`, on the device."""
    # Micro-batches hold the samples in another order.
    starts = {id(sample): samples.bounds[index] for sample, index in zip(share.samples, share.own, strict=True)}

    def run() -> None:
        for batch, counts, _ in stepper.micro_batches(share, list):
            scored = stepper.score(batch)
            if counts:
                places = [starts[id(sample)] + at for sample in batch.groups for at in range(len(sample))]
                found.index_copy_(0, scored.upload(np.array(places, np.int64)), scored.log_probs().flatten())

    stepper.within_memory(run)
