"""Runs a stack of layers from recordings of their kernels, forward and backward.

Python takes longer to launch the kernels of a few thousand tokens than a card takes to run them. A recording is
launched at once, but has fixed sizes and addresses. So inputs are copied into buffers and filled up to one of a few
sizes, each recorded when it first comes. No gradient flows into the added rows, so they change nothing.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tunewright.planning.memory import replayed_rows

logger = logging.getLogger(__name__)

Work = Callable[[], None]
Record = Callable[[Work], Work]  # notes what work launches, without doing it, and returns what launches that again


class Replay:
    """`layers` maps x [row, hidden], and other tensors of as many rows, to x's shape. Only x may need a gradient.

    Recordings share their memory, so each call's backward pass must come before the next call.
    """

    def __init__(
        self, layers: Callable[..., Tensor], parameters: Sequence[nn.Parameter], record: Record, most_rows: int
    ) -> None:
        self._layers, self._parameters, self._record = layers, parameters, record
        self.capacity = replayed_rows(most_rows)
        self._gradients = [torch.zeros_like(parameter) for parameter in parameters]
        self._inputs: list[Tensor] = []
        self._recordings: dict[int, tuple[Work, Work]] = {}
        self._calls = 0

    def __call__(self, x: Tensor, *others: Tensor) -> Tensor:
        rows, is_first = replayed_rows(len(x)), not self._inputs
        if is_first:
            self._inputs = [part.new_zeros(self.capacity, *part.shape[1:]) for part in (x, *others)]
            self._output, self._grad = (torch.zeros_like(self._inputs[0]) for _ in range(2))
        if self._parameters[0].grad is None:  # a recording adds to the gradients at the addresses that it saw
            torch._foreach_zero_(self._gradients)
            for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
                parameter.grad = gradient
        if is_first:
            # Libraries set themselves up at their first call, which cannot be recorded. It is a small one, as what it
            # leaves in the allocator's cache is of no use to a recording.
            for work in self._passes(replayed_rows(1), x.requires_grad):
                work()
        if rows not in self._recordings:
            self._recordings[rows] = self._recorded(*self._passes(rows, x.requires_grad))
        # The parameters' gradients bypass autograd, so something else must ask for the backward pass.
        output: Tensor = _Replayed.apply(self, torch.empty(0, requires_grad=True), x, *others)
        return output

    def _recorded(self, forward: Work, backward: Work) -> tuple[Work, Work]:
        try:
            return self._record(forward), self._record(backward)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            logger.debug("A recording failed", exc_info=True)
            logger.warning("The layers cannot be recorded here, so their kernels are launched one by one.")
            self._record = lambda work: work
            return forward, backward

    def _passes(self, rows: int, x_needs_grad: bool) -> tuple[Work, Work]:
        ends: list[Tensor] = []

        @torch.enable_grad()
        def forward() -> None:
            x, *others = (part[:rows].detach() for part in self._inputs)
            ends[:] = x.requires_grad_(x_needs_grad), self._layers(x, *others)
            self._output[:rows] = ends[1].detach()

        def backward() -> None:
            x, output = ends
            ends.clear()
            output.backward(self._grad[:rows])
            if x.grad is not None:
                self._grad[:rows] = x.grad

        return forward, backward

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, int]:
        """The output, and a ticket for the backward pass."""
        for buffer, part in zip(self._inputs, inputs, strict=True):
            _fill(buffer, part)
        x, rows = inputs[0], replayed_rows(len(inputs[0]))
        self._inputs[0][len(x) : rows] = x[0]  # a state that the model never meets might overflow fp16
        self._recordings[rows][0]()
        self._calls += 1
        return self._output[: len(x)].clone(), self._calls

    def backward(self, grad: Tensor, ticket: int) -> Tensor:
        assert ticket == self._calls, "a later call has overwritten what this one kept"
        _fill(self._grad, grad)
        self._recordings[replayed_rows(len(grad))][1]()
        return self._grad[: len(grad)]


def _fill(buffer: Tensor, rows: Tensor) -> None:
    buffer[: len(rows)] = rows
    buffer[len(rows) : replayed_rows(len(rows))].zero_()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, _: Tensor, *inputs: Tensor) -> Tensor:
        output, ticket = replay.forward(inputs)
        ctx.replay, ctx.ticket = replay, ticket
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = ctx.replay.backward(grad, ctx.ticket)
        return tuple(x_grad.clone() if needed and at == 2 else None for at, needed in enumerate(ctx.needs_input_grad))
