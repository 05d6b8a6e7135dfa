"""Ends this rank when another has failed or frozen, or the launcher is gone. A collective would wait for long."""

import logging
import os
import threading
import time

import psutil
from torch.distributed import Store

from tunewright.training.ranks.environment import LAUNCHER_PID, Report, number

logger = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
FAILURE = "failure"


class Watchdog:
    """Each rank beats into the store from a thread, and listens to the next rank's beat."""

    def __init__(self, store: Store, rank: int, size: int, patience: float) -> None:
        self._store, self._rank, self._neighbour, self._patience = store, rank, (rank + 1) % size, patience
        self._parent, self._launcher = os.getppid(), psutil.Process(number(LAUNCHER_PID, os.getppid()))
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join()

    def announce(self, message: str) -> str | None:
        """Tells the other ranks of a failure. Returns an earlier one instead, if there is one."""
        first = self._store.compare_set(FAILURE, "", message).decode()
        return None if first == message else first

    def _run(self) -> None:
        beats, heard = 0, time.monotonic()
        while not self._done.wait(BEAT_SECONDS):
            if os.getppid() != self._parent or not self._launcher.is_running() or self._launcher.status() == "zombie":
                os._exit(1)
            try:
                self._store.add(f"beat/{self._rank}", 1)
                if (now := self._store.add(f"beat/{self._neighbour}", 0)) != beats:
                    beats, heard = now, time.monotonic()
                if self._store.check([FAILURE]):
                    self._end(self._store.get(FAILURE).decode(), secondary=True)
                elif time.monotonic() - heard > self._patience:
                    message = (
                        f"Rank {self._neighbour} has not answered for {self._patience:.0f} s: it is frozen or gone."
                    )
                    self._end(self.announce(message) or message, secondary=False)
            except RuntimeError:
                self._end("The host of rank 0 is gone, or cannot be reached.", secondary=True)

    def _end(self, message: str, secondary: bool) -> None:
        # The main thread may be about to end by itself, and can then say more.
        if not self._done.wait(2 * BEAT_SECONDS):
            if not Report(secondary, message=message).send():
                logger.error("%s", message)
            os._exit(1)
