"""Continuous batching: a row leaves the batch with its last token, and a waiting one takes its place."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch

from tunewright.errors import DataError
from tunewright.inference.generation.request import Decode, Generation, Request
from tunewright.inference.generation.runners import Runner
from tunewright.inference.generation.sampling import choose_tokens
from tunewright.inference.generation.shelves import capacity_for


@dataclass(frozen=True)
class Limits:
    context: int  # tokens in a prompt and its answer
    rows: int
    prompt_tokens: int  # read in one step, unless one prompt has more
    cache_tokens: int  # that the running rows may come to hold, unless one row needs more


class Engine:
    """For one thread at a time, but for `prepare`."""

    def __init__(self, new_runner: Callable[[], Runner], decode: Decode, stop_ids: Collection[int], limits: Limits):
        self._new_runner, self._decode, self._stop_ids, self.limits = new_runner, decode, frozenset(stop_ids), limits
        self.clear()

    def clear(self) -> None:
        """Forgets every row."""
        self._runner = self._new_runner()
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, int] = {}  # with the cache that is reserved for each

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def prepare(self, request: Request) -> Generation:
        if not request.prompt:
            raise DataError("The prompt is empty.")
        if len(request.prompt) >= self.limits.context:
            raise PromptTooLong(
                f"The prompt has {len(request.prompt):,} tokens; the model's context holds {self.limits.context:,}.",
                "Shorten it.",
            )
        return Generation(request, self._decode, self._stop_ids, self.limits.context)

    def add(self, row: Generation) -> None:
        self._waiting.append(row)

    @torch.inference_mode()
    def cancel(self, row: Generation) -> None:
        if self._running.pop(row, None):
            self._runner.drop(row)
        elif row in self._waiting:
            self._waiting.remove(row)

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Gives a token to the rows that can join, or else to all that are running, and returns them."""
        if rows := self._admit():
            logits = self._runner.start(rows)
        else:
            rows, logits = self._runner.advance()
        for row, token in zip(rows, choose_tokens(logits, rows), strict=True):
            row.add(token)
            if row.finish_reason:
                self.cancel(row)
        return rows

    def run(self, requests: Iterable[Request]) -> Iterator[tuple[int, Generation]]:
        """Each answer, with the number of its request, whenever it gains a token. Requests are taken as needed."""
        numbered, numbers = enumerate(requests), {}
        try:
            while True:
                for number, request in islice(numbered, max(0, self.limits.rows - len(self._waiting))):
                    numbers[row := self.prepare(request)] = number
                    self.add(row)
                if not self:
                    return
                for row in self.step():
                    yield numbers.pop(row) if row.finish_reason else numbers[row], row
        finally:
            self.clear()

    def _admit(self) -> list[Generation]:
        limits, admitted, tokens = self.limits, list[Generation](), 0
        # Reading prompts one by one as places come free would cost a pass over the weights for each.
        if limits.rows - len(self._running) < min(len(self._waiting), limits.rows // 8):
            return []
        while self._waiting and len(self._running) < limits.rows:
            row = self._waiting[0]
            tokens += len(row.request.prompt)
            reserved = capacity_for(len(row.request.prompt) + row.most_tokens)
            if admitted and tokens > limits.prompt_tokens:
                break
            if self._running and sum(self._running.values()) + reserved > limits.cache_tokens:
                break
            self._running[row] = reserved
            admitted.append(self._waiting.popleft())
        return admitted


class PromptTooLong(DataError):
    """Prompts are never cut."""
