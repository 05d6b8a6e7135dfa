"""The loss on held-out samples, reduced batch by batch."""

import math
import time
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from tunewright.data import Samples
from tunewright.data.sample import Sample
from tunewright.errors import TrainingError
from tunewright.training.step import Stepper

WINDOW = 256  # samples that are sorted into micro-batches together


@torch.no_grad()
def evaluate(stepper: Stepper, sets: Mapping[str, Samples]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    stepper.scorer.model.eval()
    for name, samples in sets.items():
        started, losses, weight = time.monotonic(), [], 0
        for start in range(0, len(samples), WINDOW):
            window = [samples[index] for index in range(start, min(start + WINDOW, len(samples)))]
            window_losses = stepper.within_memory(partial(_losses, stepper, window))
            losses += torch.stack(window_losses).tolist()
            weight += stepper.objective.weight(window)
        loss, seconds = math.fsum(losses) / weight, time.monotonic() - started
        if not math.isfinite(loss):
            raise TrainingError(f"The evaluation loss is {loss}.", "Lower learning_rate, or set precision=fp32.")
        prefix = f"eval_{name}_" if name else "eval_"
        metrics |= {
            f"{prefix}loss": loss,
            f"{prefix}runtime": seconds,
            f"{prefix}samples_per_second": len(samples) / seconds,
            f"{prefix}steps_per_second": len(losses) / seconds,
        }
    stepper.scorer.model.train()
    return metrics


def _losses(stepper: Stepper, samples: list[Sample]) -> list[Tensor]:
    return [stepper.summed_loss(batch) for batch in stepper.micro_batches(samples)]
