"""The output head and the log-probability of each label, without ever holding all the logits.

The gradient of one token's log-probability for its own hidden state depends on nothing else. So the forward pass
forms it while a chunk's logits are at hand, and the backward pass only scales it, whatever the loss. Only a head that
is itself being trained has to form its logits again, and not those of the last chunk, which are still there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tunewright.ops.laid_out import LaidOutWeight

# Slopes are scaled up before they are cast down: among 150,000 classes most probabilities underflow in fp16.
SLOPE_SCALE = 1024.0


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its logits before the softmax."""

    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    rule: LogitRule = LogitRule()
    # A few trainable rows that stand in for those of a frozen weight.
    row_ids: Tensor | None = None
    rows: Tensor | None = None
    laid_out: LaidOutWeight | None = None  # the same weight, if it is frozen


# (logits [n, vocabulary], targets [n], rule) -> log-probabilities [n] in fp32. It overwrites the logits with
# SLOPE_SCALE times the slope of each log-probability.
Softmax = Callable[[Tensor, Tensor, LogitRule], Tensor]


def softmax_in_place(logits: Tensor, targets: Tensor, rule: LogitRule) -> Tensor:
    scores, targets = logits.float(), targets.unsqueeze(1)
    if rule.scale != 1:
        scores = scores * rule.scale
    if rule.softcap:
        tanh = (scores / rule.softcap).tanh_()
        scores = tanh * rule.softcap
    everything = scores.log_softmax(-1)
    chosen = everything.gather(1, targets)
    if torch.compiler.is_compiling():  # it fuses this, but would write out all that is scattered into
        is_target = torch.arange(scores.shape[1], device=scores.device) == targets
        slope = torch.where(is_target, chosen.expm1(), everything.exp())
    else:
        slope = everything.exp_().scatter_(1, targets, chosen.expm1())
    if rule.softcap:
        slope.addcmul_(slope, tanh.square_(), value=-1)
    logits.copy_(slope.mul_(-SLOPE_SCALE * rule.scale))
    return chosen.squeeze(1)


def plain_softmax(logits: Tensor, targets: Tensor, rule: LogitRule, tile: int = 2**25) -> Tensor:
    """Works through `tile` elements at a time, which bounds the fp32 copies."""
    rows = max(1, tile // logits.shape[1])
    return torch.cat(
        [softmax_in_place(*pair, rule) for pair in zip(logits.split(rows), targets.split(rows), strict=True)]
    )


def label_log_probs(
    hidden: Tensor, targets: Tensor, head: Head, chunk: int, softmax: Softmax = plain_softmax
) -> Tensor:
    """hidden [label, hidden] -> [label] in fp32. Products run in hidden's dtype, `chunk` rows at a time."""
    differentiable = hidden, head.weight, head.bias, head.rows
    log_probs: Tensor = _LogProbs.apply(*differentiable, targets, head, chunk, softmax, torch.is_grad_enabled())
    return log_probs


def _chunks(count: int, most: int) -> list[slice]:
    """Of one size, give or take a row. The largest comes first."""
    parts = -(-count // most)
    return [slice(*ends) for ends in pairwise(-(-count * part // parts) for part in range(parts + 1))]


def _slopes(
    hidden: Tensor, weight: Tensor, targets: Tensor, head: Head, softmax: Softmax, buffer: Tensor
) -> tuple[Tensor, Tensor]:
    """Log-probabilities, and the scaled slopes, which lie in `buffer`."""
    if head.laid_out:
        logits = head.laid_out.forward(hidden, buffer)
    else:
        logits = torch.mm(hidden, weight.T, out=buffer[: len(hidden)])
    if head.rows is not None:
        logits[:, head.row_ids] = hidden @ head.rows.to(hidden.dtype).T
    if head.bias is not None:
        logits.add_(head.bias)
    return softmax(logits, targets, head.rule), logits


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        targets: Tensor,
        head: Head,
        chunk: int,
        softmax: Softmax,
        needs_slopes: bool,
    ) -> Tensor:
        weight, chunks = weight.to(hidden.dtype), _chunks(len(hidden), chunk)
        buffer = hidden.new_empty(chunks[0].stop, len(weight))
        log_probs, hidden_slopes, row_slopes = [], [], []
        for labels in chunks:
            chosen, slope = _slopes(hidden[labels], weight, targets[labels], head, softmax, buffer)
            log_probs.append(chosen)
            if not needs_slopes:
                continue
            hidden_slopes.append(head.laid_out.to_inputs(slope) if head.laid_out else slope @ weight)
            if rows is not None:
                row_slopes.append(slope[:, head.row_ids])
                hidden_slopes[-1].addmm_(row_slopes[-1], rows.to(weight.dtype) - weight[head.row_ids])
        ctx.save_for_backward(
            hidden, *(torch.cat(slopes) if slopes else None for slopes in (hidden_slopes, row_slopes))
        )
        trains_head = needs_slopes and any(ctx.needs_input_grad[1:3])
        ctx.unfinished = (targets, head, chunks, softmax, buffer) if trains_head else None
        return torch.cat(log_probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, hidden_slope, row_slope = ctx.saved_tensors
        grad = grad.unsqueeze(1) / SLOPE_SCALE
        hidden_grad = (hidden_slope * grad).to(hidden.dtype)
        rows_grad = None if row_slope is None else (row_slope * grad).T @ hidden.float()
        weight_grad, bias_grad = _head_grads(grad, hidden, *ctx.unfinished) if ctx.unfinished else (None, None)
        ctx.unfinished = None  # frees the buffer before the layers need the memory
        return hidden_grad, weight_grad, bias_grad, rows_grad, *[None] * 5


def _head_grads(
    grad: Tensor, hidden: Tensor, targets: Tensor, head: Head, chunks: list[slice], softmax: Softmax, buffer: Tensor
) -> tuple[Tensor, Tensor | None]:
    """`buffer` still holds the slopes of the last chunk."""
    bias_grads = []

    def weight_grad_of(labels: slice, slope: Tensor) -> Tensor:
        slope.mul_(grad[labels])  # now the logits' gradient, in range under the loss scaler as a plain loop's is
        if head.bias is not None:
            bias_grads.append(slope.sum(0, dtype=torch.float32))
        return slope.T @ hidden[labels]

    *earlier, last = chunks
    weight_grad = weight_grad_of(last, buffer[: last.stop - last.start])
    if earlier:
        weight, weight_grad = head.weight.to(hidden.dtype), weight_grad.float()
    for labels in earlier:
        _, slope = _slopes(hidden[labels], weight, targets[labels], head, softmax, buffer)
        weight_grad.add_(weight_grad_of(labels, slope))
    return weight_grad, torch.stack(bias_grads).sum(0) if bias_grads else None
