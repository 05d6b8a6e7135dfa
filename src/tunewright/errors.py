"""Failures that we can explain. Each says what is wrong and where, then what to do."""

import os
import re

from tunewright.credentials import without_credentials

# safetensors, tokenizers and shutil pass on the system's error number only as text.
_SYSTEM_ERROR = re.compile(r"(?:\[Errno|\(os error|Os \{ code:) (\d+)")
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")  # numpy gives no number at all


class TunewrightError(Exception):
    exit_code = 1

    def __init__(self, problem: str, remedy: str = "") -> None:
        # Messages quote what the user wrote and what libraries said, and get pasted into bug reports.
        self.problem, self.remedy = without_credentials(problem), without_credentials(remedy)
        super().__init__(self.problem, self.remedy)

    def __str__(self) -> str:
        return f"{self.problem}\n{self.remedy}".rstrip()


class RecipeError(TunewrightError):
    """A setting is wrong, or cannot be honoured. The message names the key."""

    exit_code = 2


class DataError(TunewrightError):
    """A data file is unusable. The message names the file and the row."""

    exit_code = 2


class DeviceError(TunewrightError):
    """This machine cannot run the job."""


class TrainingError(TunewrightError):
    """The run began and cannot go on."""


class RankOutOfMemory(DeviceError):
    """One of several ranks ran out of memory. They cannot redo a step, but the launcher can restart them."""


class PeerFailure(TrainingError):
    """This rank stops only because another has failed."""


def system_refusal(error: Exception) -> str | None:
    """The system's words for why it refused a file, such as "No space left on device". None for our own errors."""
    if isinstance(error, TunewrightError):
        return None
    if found := _SYSTEM_ERROR.search(str(error)):
        return os.strerror(int(found[1]))
    return "the disk took only part of a file" if _SHORT_WRITE.search(str(error)) else None
