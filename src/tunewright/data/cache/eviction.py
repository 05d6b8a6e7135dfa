"""Bounds the token cache, without touching a store that any run is reading or writing."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tunewright.errors import RecipeError

if sys.platform != "win32":  # where a file that is open cannot be removed in any case
    import fcntl

LIMIT_VARIABLE = "TUNEWRIGHT_CACHE_GIB"
DEFAULT_GIB = 20  # about four billion tokens
_STORE = "[0-9a-f]" * 32  # a folder of any other name is not ours to remove


def protect(tokens: int) -> None:
    """Keeps a store for as long as this descriptor of its tokens.arrow is open.

    A local disk would keep a removed file for its readers, but a network file system does not.
    """
    if sys.platform != "win32":
        with suppress(OSError):  # a file system with no locks, where `_remove` then fails too
            fcntl.flock(tokens, fcntl.LOCK_SH)


def make_room(cache: Path) -> None:
    """Removes what killed runs left, and then the stores used longest ago until the rest are within the limit."""
    for draft in cache.glob(f"{_STORE}.partial"):
        _remove(draft)
    stores = []
    for folder in cache.glob(_STORE):
        with suppress(OSError):  # a store that another run has just removed
            stores.append((folder.stat().st_mtime, sum(file.stat().st_size for file in folder.iterdir()), folder))
    excess = sum(size for _, size, _ in stores) - _limit()
    for _, size, folder in sorted(stores):
        if excess > 0 and _remove(folder):
            excess -= size


def _remove(folder: Path) -> bool:
    with suppress(OSError), FileLock(folder.with_suffix(".lock"), timeout=0):  # its writer holds this lock
        if sys.platform != "win32":
            with suppress(FileNotFoundError), (folder / "tokens.arrow").open("rb+") as tokens:
                fcntl.flock(tokens, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while a reader protects it
        shutil.rmtree(folder)
        return True
    return False


def _limit() -> float:
    written = os.environ.get(LIMIT_VARIABLE) or DEFAULT_GIB
    try:
        return float(written) * 2**30
    except ValueError:
        raise RecipeError(f"{LIMIT_VARIABLE} should be a number of GiB, not {written!r}.") from None
