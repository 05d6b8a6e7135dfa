"""A model or an adapter on a hub.

The hub is asked for its list of files once in a process. Only what is needed and not yet cached is fetched, and a
cache that has all of it serves when the hub does not answer.
"""

import io
import sys
from abc import ABC, abstractmethod
from contextlib import redirect_stderr
from json import JSONDecodeError
from pathlib import Path

from tunewright.errors import RecipeError
from tunewright.hub.files import Need, fault_in, needed
from tunewright.hub.question import WAIT_WITH_CACHE, WAIT_WITHOUT_CACHE, Question
from tunewright.recipe import ModelSettings


class Repository(ABC):
    hub: str
    token_key: str
    elsewhere: str  # how to reach another server

    def __init__(self, key: str, name: str, revision: str, settings: ModelSettings) -> None:
        self.key, self.name, self.revision, self.settings = key, name, revision, settings
        self.token = settings.token(self.token_key)
        self.cache_dir = settings.cache_dir
        self._question: Question[list[str]] | None = None
        self._listing: list[str] | Exception = []

    @abstractmethod
    def list_files(self) -> list[str]: ...

    @abstractmethod
    def cached(self) -> Path | None: ...

    @abstractmethod
    def is_current(self, file: Path) -> bool:
        """Whether a cached file is the one that `list_files` saw."""

    @abstractmethod
    def download(self, files: list[str]) -> Path: ...

    def home(self, cached: Path) -> Path:
        """The folder that holds all of the cached copy."""
        return cached

    def ask(self) -> Question[list[str]]:
        self._question = self._question or Question(self.list_files)
        return self._question

    def folder(self, need: Need) -> Path:
        cached = self.cached()
        usable = None if cached is None or fault_in(cached, need) else cached
        if not (usable and isinstance(self._listing, Exception)):  # a late answer must not change files under a run
            self._listing = self.ask().answer(WAIT_WITH_CACHE if usable else WAIT_WITHOUT_CACHE)
        if isinstance(self._listing, Exception):
            if usable:
                return usable
            self._question = None  # a process that lives on, such as the web UI, will ask again
            raise self._explain(self._listing) from self._listing
        files = needed(self._listing, need, self.settings.trust_remote_code)
        if files and not (cached and all(self.is_current(cached / file) for file in files)):
            try:
                with redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
                    cached = self.download(files)
            except Exception as error:  # each client has errors of its own, and of its HTTP library
                raise self._explain(error) from error
        subject = f"{self.key}: {self.name} on {self.hub}"
        if cached is None:
            raise RecipeError(f"{subject} has none of the files that transformers reads.", "Is it the one you mean?")
        if fault := fault_in(cached, need):
            raise RecipeError(
                f"{subject} {fault}.",
                f"Is it the one you mean? If its copy here is damaged, delete {self.home(cached)}.",
            )
        return cached

    def _explain(self, error: Exception) -> RecipeError:
        # The clients' own messages are long, and may quote a request's headers.
        error = next(iter(getattr(error, "failed_files", {}).values()), error)
        kind = type(error).__name__
        status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
        subject = f"{self.key}: {self.name}"
        if kind == "RevisionNotFoundError":
            return RecipeError(
                f"model_revision: {self.name} has no revision {self.revision!r}.", "Give a branch, a tag or a commit."
            )
        if kind == "GatedRepoError" or status == 403:
            return RecipeError(
                f"{subject} is gated, or {self.hub} refuses access to it.",
                f"Accept its terms on its page there, and set {self.token_key} to a token of that account.",
            )
        if isinstance(error, UnicodeEncodeError) or kind == "LocalProtocolError":
            return RecipeError(f"{self.token_key} holds a character that no token has.", "Copy it again.")
        # A login page in the hub's place, as on a hotel's network, is not JSON.
        if status in (401, 404) or (isinstance(error, ValueError) and not isinstance(error, JSONDecodeError)):
            at = "" if self.revision in ("main", "master") else f" at model_revision {self.revision}"
            return RecipeError(
                f"{subject} is not a folder here, and {self.hub} has nothing of that name{at}.",
                f"Check the spelling. If it is private, set {self.token_key}.",
            )
        if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
            return RecipeError(
                f"cache_dir: cannot store {self.name}: {error.strerror}.", "Set it to a writable folder with room."
            )
        if kind == "OfflineModeIsEnabled":
            return RecipeError(
                f"{subject} is neither a folder nor all in the cache.", "Check the path, or unset HF_HUB_OFFLINE."
            )
        return RecipeError(
            f"{subject} is neither a folder nor all in the cache, and {self.hub} cannot be reached ({status or kind}).",
            f"Check the network, {self.elsewhere}, or give a local folder.",
        )
