"""Which samples each step takes: a function of the seed and the step, so that resuming needs no state."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from tunewright.errors import DataError
from tunewright.recipe import ScheduleSettings


class Order:
    def __init__(self, samples: int, settings: ScheduleSettings, ranks: int = 1) -> None:
        self._samples, self._settings = samples, settings
        self.samples_per_step = settings.samples_per_rank * ranks
        batch = settings.per_device_train_batch_size * ranks
        self._used = samples - samples % batch if settings.dataloader_drop_last else samples
        if not self._used:
            raise DataError(f"dataloader_drop_last leaves nothing of {samples} samples.", "Turn it off.")
        self.steps_per_epoch = math.ceil(self._used / self.samples_per_step)
        by_epochs = math.ceil(settings.num_train_epochs * self.steps_per_epoch)
        self.steps = settings.max_steps if settings.max_steps > 0 else by_epochs
        self._epoch, self._permutation = -1, np.empty(0, np.int64)

    def indices(self, step: int) -> NDArray[np.int64]:
        """The samples of `step`, counted from 0. An epoch's last step may be short."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._permutation = epoch, self._shuffle(epoch)[: self._used]
        return self._permutation[position * self.samples_per_step :][: self.samples_per_step]

    def epoch(self, steps: int) -> float:
        """How many passes over the data `steps` make."""
        whole, position = divmod(steps, self.steps_per_epoch)
        return whole + position * self.samples_per_step / self._used

    def every(self, strategy: str, interval: float) -> range:
        """The steps, counted from 1, after which something is due. An interval under 1 is a share of the run."""
        if strategy == "no":
            return range(0)
        steps = math.ceil(interval * self.steps if interval < 1 else interval)
        if strategy == "epoch":
            steps = self.steps_per_epoch
        return range(steps, self.steps + 1, steps)

    def _shuffle(self, epoch: int) -> NDArray[np.int64]:
        if self._settings.disable_shuffling:
            return np.arange(self._samples)
        # The order of transformers' Trainer, so that a recipe's loss curve is the one that its user knows.
        return torch.randperm(
            self._samples, generator=torch.Generator().manual_seed(self._settings.seed + epoch)
        ).numpy()
