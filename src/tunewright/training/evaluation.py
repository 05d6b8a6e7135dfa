"""Loss, perplexity and token accuracy on held-out samples, reduced batch by batch."""

import math
import time
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tunewright.data import Samples
from tunewright.errors import TrainingError
from tunewright.training.step import Share, Stepper

WINDOW = 256  # samples for each rank that are sorted into micro-batches together
LARGEST_EXPONENT = 700


@torch.no_grad()
def evaluate(stepper: Stepper, sets: Mapping[str, Samples], accuracy: bool) -> dict[str, float]:
    scorer, metrics = stepper.engine.scorer, {}
    scorer.eval()
    for name, samples in sets.items():
        started, sums = time.monotonic(), np.zeros(4)
        size = WINDOW * stepper.engine.group.size
        for indices in np.split(np.arange(len(samples)), range(size, len(samples), size)):
            share = stepper.share(samples, indices)
            sums += stepper.engine.group.sum(stepper.within_memory(partial(_sums, stepper, share, accuracy))).tolist()
        (loss, hits, weight, batches), seconds = sums.tolist(), time.monotonic() - started
        if not math.isfinite(loss):
            raise TrainingError(f"The evaluation loss is {loss}.", "Lower learning_rate, or set precision=fp32.")
        found = {
            "loss": loss / weight,
            "perplexity": math.exp(min(loss / weight, LARGEST_EXPONENT)),
            **({"accuracy": hits / weight} if accuracy else {}),
            "runtime": seconds,
            "samples_per_second": len(samples) / seconds,
            "steps_per_second": batches / seconds,
        }
        metrics |= {"_".join(filter(None, ["eval", name, key])): value for key, value in found.items()}
    scorer.train()
    return metrics


def _sums(stepper: Stepper, share: Share, accuracy: bool) -> Tensor:
    """Loss, labels predicted exactly, the loss's divisor, and micro-batches."""
    scorer = stepper.engine.scorer
    sums = torch.zeros(4, device=scorer.device.torch_device)
    sums[2] = stepper.objective.weight(share.samples)
    for batch, counts, _ in stepper.micro_batches(share):
        scorer.hits = hits = [] if accuracy else None
        loss = stepper.summed_loss(batch)
        if counts:
            sums += torch.stack([loss, sum(hits or [], loss * 0), loss * 0, loss * 0 + 1])
    scorer.hits = None
    return sums
