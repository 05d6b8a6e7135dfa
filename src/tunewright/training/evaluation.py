"""The objective's figures on held-out samples, reduced batch by batch."""

import math
import time
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tunewright.data import Samples
from tunewright.errors import TrainingError
from tunewright.training.step import Share, Stepper

WINDOW = 256  # samples for each rank that are sorted into micro-batches together
LARGEST_EXPONENT = 700


def windows_over(samples: Samples, ranks: int) -> list[NDArray[np.int64]]:
    return np.split(np.arange(len(samples)), range(WINDOW * ranks, len(samples), WINDOW * ranks))


def metric_name(data_set: str, kind: str) -> str:
    """Sets that are evaluated together have no name."""
    return f"eval_{data_set}_{kind}" if data_set else f"eval_{kind}"


def evaluate(stepper: Stepper, sets: Mapping[str, Samples], accuracy: bool) -> dict[str, float]:
    """With `accuracy`, an objective that predicts tokens also reports how many it got exactly."""
    metrics: dict[str, float] = {}
    with stepper.evaluating():
        for name, samples in sets.items():
            found = _evaluate(stepper, samples, accuracy and stepper.objective.predicts_tokens)
            metrics |= {metric_name(name, key): value for key, value in found.items()}
    return metrics


def _evaluate(stepper: Stepper, samples: Samples, accuracy: bool) -> dict[str, float]:
    objective, group, started = stepper.objective, stepper.engine.group, time.monotonic()
    windows, sums = windows_over(samples, group.size), np.zeros(3 + len(objective.figures))
    baseline = stepper.baseline(stepper.share(samples, indices) for indices in windows)
    for indices in windows:
        work = partial(_sums, stepper, stepper.share(samples, indices), baseline, accuracy)
        sums += group.sum(stepper.within_memory(work)).tolist()
    (weight, batches, hits, *figures), seconds = sums.tolist(), time.monotonic() - started
    found = objective.report({name: value / weight for name, value in zip(objective.figures, figures, strict=True)})
    if not math.isfinite(loss := found["loss"]):
        raise TrainingError(f"The evaluation loss is {loss}.", "Lower learning_rate, or set precision=fp32.")
    if objective.predicts_tokens:
        found["perplexity"] = math.exp(min(loss, LARGEST_EXPONENT))
    if accuracy:
        found["accuracy"] = hits / weight
    return found | {
        "runtime": seconds,
        "samples_per_second": len(samples) / seconds,
        "steps_per_second": batches / seconds,
    }


def _sums(stepper: Stepper, share: Share, baseline: Tensor, accuracy: bool) -> Tensor:
    """The figures' divisor, micro-batches, labels predicted exactly, and the figures."""
    scorer, objective = stepper.engine.scorer, stepper.objective
    sums = stepper.zeros(3 + len(objective.figures))
    sums[0] = objective.weight(share.samples)
    for batch, counts, _ in stepper.micro_batches(share, objective.groups):
        scorer.hits = hits = list[Tensor]() if accuracy else None
        figures = objective.sums(stepper.score(batch), baseline)
        if counts:
            sums[1] += 1
            sums[2] += sum(hits or [])
            sums[3:] += figures
    scorer.hits = None
    return sums
