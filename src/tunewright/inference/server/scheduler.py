"""Runs the engine on a thread of its own, and hands each request's tokens to the event loop."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from queue import SimpleQueue

from tunewright.errors import TunewrightError
from tunewright.inference.chat.replies import Reply, ReplyReader
from tunewright.inference.generation.engine import Engine
from tunewright.inference.generation.request import Generation
from tunewright.inference.server.protocol import ApiError

logger = logging.getLogger(__name__)

Event = tuple[int, str, Reply | None]  # a choice's index, its new text, and at its end the whole reply
_Listener = Callable[[ApiError | None], None]  # called for each token, or with the failure that ends the row


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._listeners: dict[Generation, _Listener] = {}
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._orders.put(None)
        self._thread.join()

    async def events(self, readers: Sequence[ReplyReader]) -> AsyncIterator[Event]:
        """Whoever stops listening frees the rows' places."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Event | ApiError]()

        def listen(index: int, failure: ApiError | None) -> None:
            text, reply = ("", None) if failure else (readers[index].read(), readers[index].reply)
            if failure or text or reply:
                loop.call_soon_threadsafe(queue.put_nowait, failure or (index, text, reply))

        try:
            for index, reader in enumerate(readers):
                self._orders.put(partial(self._add, reader.row, partial(listen, index)))
            unfinished = len(readers)
            while unfinished:
                if isinstance(event := await queue.get(), ApiError):
                    raise event
                unfinished -= event[2] is not None
                yield event
        finally:
            for reader in readers:
                self._orders.put(partial(self._cancel, reader.row))

    def _add(self, row: Generation, listener: _Listener) -> None:
        self._listeners[row] = listener
        self._engine.add(row)

    def _cancel(self, row: Generation) -> None:
        if self._listeners.pop(row, None):
            self._engine.cancel(row)

    def _work(self) -> None:
        while True:
            try:
                while not (len(self._engine) and self._orders.empty()):
                    if (order := self._orders.get()) is None:
                        return
                    order()
                for row in self._engine.step():
                    (self._listeners.pop(row) if row.finish_reason else self._listeners[row])(None)
            except Exception as error:  # such as a lack of memory; the cache may be half written
                problem = str(error) if isinstance(error, TunewrightError) else type(error).__name__
                logger.error("Generation failed, and the answers in progress are lost: %s", error, exc_info=error)
                listeners, self._listeners = self._listeners, {}
                self._engine.clear()
                for listener in listeners.values():
                    listener(ApiError(500, f"Generation failed: {problem}"))
