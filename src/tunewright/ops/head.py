"""The output head and the log-probability of each label, without ever holding all the logits.

The gradient of one token's log-probability for its own hidden state depends on nothing else. So the forward pass
forms it while a chunk's logits are at hand, and the backward pass only scales it, whatever the loss. Only a head that
is itself being trained has to form its logits again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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


def _chunks(
    hidden: Tensor, weight: Tensor, targets: Tensor, head: Head, chunk: int, softmax: Softmax
) -> Iterator[tuple[Tensor, Tensor]]:
    """Log-probabilities and scaled slopes of each chunk. The slopes are valid until the next chunk."""
    parts = -(-len(hidden) // chunk)
    buffer = hidden.new_empty(-(-len(hidden) // parts), len(weight))
    for states, labels in zip(hidden.tensor_split(parts), targets.tensor_split(parts), strict=True):
        logits = torch.mm(states, weight.T, out=buffer[: len(states)])
        if head.rows is not None:
            logits[:, head.row_ids] = states @ head.rows.to(states.dtype).T
        if head.bias is not None:
            logits.add_(head.bias)
        yield softmax(logits, labels, head.rule), logits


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
        weight = weight.to(hidden.dtype)
        log_probs, hidden_slopes, row_slopes = [], [], []
        for chosen, slope in _chunks(hidden, weight, targets, head, chunk, softmax):
            log_probs.append(chosen)
            if not needs_slopes:
                continue
            hidden_slopes.append(slope @ weight)
            if rows is not None:
                row_slopes.append(slope[:, head.row_ids])
                hidden_slopes[-1].addmm_(row_slopes[-1], rows.to(weight.dtype) - weight[head.row_ids])
        ctx.save_for_backward(
            hidden, *(torch.cat(slopes) if slopes else None for slopes in (hidden_slopes, row_slopes))
        )
        ctx.arguments = targets, head, chunk, softmax
        return torch.cat(log_probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, hidden_slope, row_slope = ctx.saved_tensors
        grad = grad.unsqueeze(1) / SLOPE_SCALE
        hidden_grad = (hidden_slope * grad).to(hidden.dtype)
        rows_grad = None if row_slope is None else (row_slope * grad).T @ hidden.float()
        weight_grad, bias_grad = (
            _head_grads(grad, hidden, *ctx.arguments) if any(ctx.needs_input_grad[1:3]) else (None, None)
        )
        return hidden_grad, weight_grad, bias_grad, rows_grad, *[None] * 5


def _head_grads(
    grad: Tensor, hidden: Tensor, targets: Tensor, head: Head, chunk: int, softmax: Softmax
) -> tuple[Tensor, Tensor | None]:
    weight_grad = torch.zeros_like(head.weight, dtype=torch.float32)
    bias_grad = None if head.bias is None else torch.zeros_like(head.bias, dtype=torch.float32)
    start = 0
    for _, slope in _chunks(hidden, head.weight.to(hidden.dtype), targets, head, chunk, softmax):
        rows = slice(start, start := start + len(slope))
        slope.mul_(grad[rows])  # now the logits' gradient, in range under the loss scaler as a plain loop's is
        weight_grad.add_(slope.T @ hidden[rows])
        if bias_grad is not None:
            bias_grad.add_(slope.sum(0, dtype=torch.float32))
    return weight_grad, bias_grad
