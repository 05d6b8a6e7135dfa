"""Decodes media in background threads, ahead of the micro-batch that needs them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from threading import Lock, Thread

import torch

from tunewright.data.media.processing import Media, Pixels
from tunewright.data.sample import Medium, Placed
from tunewright.hardware import usable_cores

MOST_THREADS = 8
# What is decoded and not yet used, in the tokens that it stands for: under 1 GiB for Qwen, and 3 GiB for SmolVLM.
AHEAD_TOKENS = 32_768


def _work_alone(turn: AbstractContextManager[object]) -> None:
    """Otherwise torch gives each decoding thread a team as large as the machine, and they crowd out the step's."""
    with turn:
        usual = torch.get_num_threads()
        torch.set_num_threads(1)
        # That also set what later threads start with, which a thread that then ends can put back.
        restorer = Thread(target=torch.set_num_threads, args=(usual,))
        restorer.start()
        restorer.join()


class Feed:
    def __init__(self, media: Media) -> None:
        self._media = media
        self._pool = ThreadPoolExecutor(min(MOST_THREADS, usable_cores()), "media", _work_alone, (Lock(),))
        self._announced: list[Placed] = []
        self._due: dict[Medium, Placed] = {}  # in the order that they will be needed
        self._started: dict[Medium, Future[Pixels]] = {}

    def announce(self, media: Iterable[Placed]) -> None:
        """The next step's. Those of the step before stay due, as it may not have run yet. Older ones are dropped."""
        current = [placed for placed in self._announced if placed.medium in self._due]
        self._announced = list(media)
        self._due = {placed.medium: placed for placed in current + self._announced}
        for medium in self._started.keys() - self._due.keys():
            self._started.pop(medium).cancel()
        self._run_ahead()

    def take(self, media: Sequence[Placed]) -> dict[Medium, Pixels]:
        wanted = {placed.medium: placed for placed in media}
        futures = {medium: self._started.get(medium) or self._start(placed) for medium, placed in wanted.items()}
        for medium in wanted:
            self._started.pop(medium, None)
            self._due.pop(medium, None)
        self._run_ahead()
        return {medium: future.result() for medium, future in futures.items()}

    def _run_ahead(self) -> None:
        room = AHEAD_TOKENS
        for medium, placed in self._due.items():
            if medium not in self._started:
                self._started[medium] = self._start(placed)
            if (room := room - (placed.end - placed.start)) <= 0:
                return

    def _start(self, placed: Placed) -> Future[Pixels]:
        self._media.processor  # noqa: B018  loaded once, here, and not by each thread
        return self._pool.submit(self._media.pixels, placed)
