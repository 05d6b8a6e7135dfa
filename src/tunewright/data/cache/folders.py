"""Keeps each store under its key. A store is whole or absent, and two runs at once build it only once."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tunewright.data.cache.eviction import make_room
from tunewright.data.cache.store import TokenStore
from tunewright.errors import TunewrightError

logger = logging.getLogger(__name__)


def cache_root() -> Path:
    if chosen := os.environ.get("TUNEWRIGHT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunewright"


def cached_store(key: str, fill: Callable[[Path], None], is_current: Callable[[TokenStore], bool]) -> TokenStore:
    folder = cache_root() / "tokens" / key
    if (store := _reusable(folder, is_current)) is not None:  # with no lock, so that a cache that is read-only serves
        return store
    try:
        with _locked(folder.with_suffix(".lock")):
            if (store := _reusable(folder, is_current)) is not None:  # the run that held the lock has built it
                return store
            shutil.rmtree(folder, ignore_errors=True)
            make_room(folder.parent)
            # The lock makes this name ours, so whatever a killed run left there is cleared.
            with written_whole(folder, draft=folder.with_suffix(".partial")) as draft:
                fill(draft)
            return TokenStore(folder)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise TunewrightError(
            f"The token cache in {cache_root()} cannot be written: {reason}.",
            "Make room there, or set TUNEWRIGHT_CACHE to another folder.",
        ) from None


def _reusable(folder: Path, is_current: Callable[[TokenStore], bool]) -> TokenStore | None:
    try:
        store = TokenStore(folder)
        if not is_current(store):
            return None
    except (OSError, ValueError):  # absent, or damaged since it was written
        return None
    with suppress(OSError):
        os.utime(folder)  # the stores used longest ago are evicted first
    return store


@contextmanager
def written_whole(folder: Path, *, draft: Path) -> Iterator[Path]:
    """Yields `draft` to be filled, then gives it the name `folder`, which must be absent or empty."""
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens are the user's data in another spelling
    lock = FileLock(path)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        logger.info("Waiting for another run that is tokenizing the same data.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
