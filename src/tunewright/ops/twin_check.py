"""Admits a fast operator only after it has matched its plain twin on the device, forward and backward."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewright.data.sample import TokenSequence
from tunewright.ops.attention import AttentionRule
from tunewright.ops.float8 import quantised_rows
from tunewright.ops.forest import build_forest
from tunewright.ops.head import LogitRule
from tunewright.ops.kernels import Kernels
from tunewright.planning.shape import Widths

logger = logging.getLogger(__name__)

# Relative error of a tensor that is more than rounding. A wrong mask, scale or layout is off by far more.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
ROWS = 256


def relative_error(actual: Tensor, expected: Tensor, floor: float = 1e-30) -> float:
    actual, expected = actual.detach().cpu().float(), expected.detach().cpu().float()
    error = float((actual - expected).norm() / expected.norm().clamp_min(floor))
    return error if error == error else float("inf")


@dataclass(frozen=True)
class TwinCheck:
    """Inputs have the model's own widths: kernels are chosen, and compiled, by width."""

    widths: Widths
    dtype: torch.dtype
    device: torch.device
    probing: Callable[[], AbstractContextManager[None]] = nullcontext  # for work that may fail
    longest: int = 150  # tokens of the sequences that attention is tried on

    def admit(self, plain: Kernels, candidates: Mapping[str, Any]) -> Kernels:
        admitted = {}
        for name, fast in candidates.items():
            if fault := self.fault(name, fast):
                logger.warning("The fast %s is unusable here (%s), so its plain twin runs instead.", name, fault)
            else:
                admitted[name] = fast
        return replace(plain, **admitted)

    def fault(self, name: str, fast: Callable[..., Any], twin_on: "TwinCheck | None" = None) -> str | None:
        """How `fast` fails. `twin_on` runs the twin on another device."""
        try:
            with self.probing():
                expected = (twin_on or self).results(name, getattr(Kernels(), name))
                actual = self.results(name, fast)
            error = max(relative_error(*pair) for pair in zip(actual, expected, strict=True))
        except Exception as failure:
            logger.debug("The fast %s raised", name, exc_info=True)
            return f"{type(failure).__name__}: {failure}".splitlines()[0][:120]
        return None if error <= TOLERANCE[self.dtype] else f"it is off by {error:.0%}"

    def results(self, name: str, operator: Callable[..., Any]) -> list[Tensor]:
        """Outputs and gradients on inputs that are the same at every call."""
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(self.dtype).to(self.device)

        if name == "softmax":
            logits, targets = random(ROWS // 8, self.widths.vocabulary), torch.arange(ROWS // 8, device=self.device)
            with torch.no_grad():
                return [operator(logits, targets, LogitRule()), logits]
        if name == "lay_out":
            x, weight = (random(rows, self.widths.hidden) for rows in (ROWS - 1, ROWS))
            return [operator(weight)(x), operator(weight.T)(random(ROWS - 1, ROWS) / ROWS**0.5, x)]
        if name == "float8_product":  # rows of unlike sizes, so that a scale in the wrong place shows
            x, weight = (random(rows, self.widths.hidden) * random(rows, 1) for rows in (ROWS - 1, ROWS))
            return [operator(x, quantised_rows(weight), x.new_empty(len(x), ROWS), rough) for rough in (True, False)]
        results = []
        for inputs, arguments in self._cases(name, random):
            output = operator(*(tensor.requires_grad_() for tensor in inputs), *arguments)
            results += [output, *torch.autograd.grad(output, inputs, random(*output.shape))]
        return results

    def _cases(self, name: str, random: Callable[..., Tensor]) -> Iterator[tuple[list[Tensor], list[Any]]]:
        widths = self.widths
        heads = [widths.heads, widths.kv_heads, widths.kv_heads]
        if name == "rms_norm":
            yield [random(ROWS, widths.hidden)], [random(widths.hidden), 1e-5]
        elif name == "swiglu":
            yield [random(ROWS, 2 * widths.intermediate)], []
        elif name == "rope":
            angles = random(ROWS, 1, widths.head // 2).repeat(1, 1, 2)
            for states in random(ROWS, sum(heads), widths.head).split(heads, 1)[:2]:
                yield [states], [angles.cos(), angles.sin()]
        else:
            # A long sequence, a short one, and a branch that sees more keys than it has queries.
            trunk = np.arange(self.longest, dtype=np.int32)
            sequences = [trunk, trunk[:4] + 1, np.concatenate([trunk[:41], trunk[:-120]])]
            forest = build_forest(
                [TokenSequence(ids, np.arange(len(ids)) > 0) for ids in sequences],
                partial(torch.as_tensor, device=self.device),
            )
            scale = 1.5 * widths.head**-0.5  # no kernel's default
            for rule in AttentionRule(scale), AttentionRule(scale, window=5), AttentionRule(scale, softcap=2.0):
                yield [random(len(forest.ids), count, widths.head) for count in heads], [forest.segments, rule]
