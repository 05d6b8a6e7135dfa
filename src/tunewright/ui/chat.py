"""The models that the chat page talks to. Each is `tunewright api` on loopback, behind a random key."""

import json
import re
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import httpx

from tunewright.errors import RecipeError, TunewrightError
from tunewright.ui.jobs import Child, Failure
from tunewright.workflows.tuned_recipe import before_tuning, read_tuned_recipe

POLL_SECONDS = 0.2


class Served:
    def __init__(self, *words: str, recipe: Mapping[str, Any] | None = None) -> None:
        self._key, self._url = secrets.token_urlsafe(), ""
        self.child = Child("api", *words, recipe=recipe, API_HOST="127.0.0.1", API_PORT="0", API_KEY=self._key)

    def wait(self) -> Failure | None:
        while self.child.process.poll() is None:
            if found := re.search(r"(?m)^note: Serving .* at (http://127\.0\.0\.1:\d+/v1)$", self.child.log):
                self._url = found[1]
                return None
            time.sleep(POLL_SECONDS)
        return Failure(self.child.log, self.child.process.returncode)

    def answer(self, messages: Sequence[Mapping[str, Any]], sampling: Mapping[str, Any]) -> Iterator[str]:
        """Pieces of text, as they are made."""
        body, headers = {"messages": messages, "stream": True, **sampling}, {"Authorization": f"Bearer {self._key}"}
        try:
            with httpx.stream(
                "POST", f"{self._url}/chat/completions", json=body, headers=headers, timeout=None, trust_env=False
            ) as response:
                for line in response.iter_lines():
                    if (data := line.removeprefix("data: ")) not in ("", "[DONE]"):
                        if "error" in (event := json.loads(data)):
                            raise TunewrightError(event["error"]["message"])
                        yield event["choices"][0]["delta"].get("content") or ""
        except httpx.HTTPError as error:
            raise TunewrightError("The model has stopped answering.", "Load it again.") from error


class Models:
    """One set for all visitors, since a card has room for no more."""

    def __init__(self) -> None:
        self.name = ""  # empty until all are ready
        self.sides: dict[str, Served] = {}
        self._lock = threading.Lock()

    def load(self, name: str, source: str, with_base: bool) -> Failure | None:
        """`source` is a folder, or `model_name_or_path=ID`."""
        opened, base = read_tuned_recipe([source]), None
        with suppress(RecipeError):  # a model that was not tuned here has nothing to be compared with
            base = before_tuning(opened).resolved() | {"output_dir": None} if with_base else None
        self.unload()
        with self._lock:
            self.sides = sides = ({"base": Served(recipe=base)} if base else {}) | {"tuned": Served(source)}
        failure = next(filter(None, (served.wait() for served in sides.values())), None)
        if self.sides is not sides:  # unloaded in the meantime
            return None
        if failure:
            self.unload()
        else:
            self.name = name
        return failure

    def unload(self) -> None:
        with self._lock:
            sides, self.sides, self.name = self.sides, {}, ""
            for served in sides.values():
                served.child.close()
