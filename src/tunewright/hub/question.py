"""A request to a hub that cannot hang the program."""

import time
from collections.abc import Callable
from threading import Thread

WAIT_WITH_CACHE, WAIT_WITHOUT_CACHE = 2.0, 20.0  # seconds


class Question[Answer]:
    """Asked at once, on a thread. A client's timeout covers neither its retries nor a name that will not resolve."""

    def __init__(self, request: Callable[[], Answer]) -> None:
        self._outcome: Answer | Exception = TimeoutError()
        self._asked = time.monotonic()
        self._thread = Thread(target=self._run, args=(request,), daemon=True)
        self._thread.start()

    def answer(self, seconds: float) -> Answer | Exception:
        """The answer or the failure, waited for until `seconds` after the question was asked."""
        self._thread.join(max(0, self._asked + seconds - time.monotonic()))
        return self._outcome

    def _run(self, request: Callable[[], Answer]) -> None:
        try:
            self._outcome = request()
        except Exception as error:
            self._outcome = error
