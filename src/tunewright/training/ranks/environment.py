"""What launchers tell a process through its environment. No torch."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tunewright.errors import RecipeError
from tunewright.recipe import SECRET_KEYS, Recipe

# Set by our own launcher: a private folder that holds the recipe, the ranks' store and their reports.
MEETING_FOLDER = "TUNEWRIGHT_MEETING_FOLDER"
LAUNCHER_PID = "TUNEWRIGHT_LAUNCHER_PID"
SHRINKS = "TUNEWRIGHT_SHRINKS"  # how often the job has been restarted for lack of memory
SECRETS = "TUNEWRIGHT_SECRETS"  # the recipe's tokens, which must be in no file and on no command line


def number(name: str, default: int) -> int:
    value = os.environ.get(name) or str(default)
    if not value.isdecimal():
        raise RecipeError(f"The variable {name} should be a whole number, not {value!r}.")
    return int(value)


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_follower() -> bool:
    """Rank 0 speaks and writes for the job."""
    return is_launched() and number("RANK", 0) > 0


def hosts() -> int:
    return max(number("NNODES", 1), number("MAX_NNODES", 1))


def is_on_first_host() -> bool:
    return not number("NODE_RANK", 0)


def local_rank() -> int:
    return number("LOCAL_RANK", 0) if is_launched() else 0


def local_ranks() -> int:
    # torchrun's name, then DeepSpeed's.
    return number("LOCAL_WORLD_SIZE", number("LOCAL_SIZE", 1)) if is_launched() else 1


def secrets_of(recipe: Recipe) -> dict[str, str]:
    return {key: secret.get_secret_value() for key in SECRET_KEYS if (secret := getattr(recipe.model, key))}


def handed_secrets() -> list[str]:
    """As `key=value`."""
    return [f"{key}={secret}" for key, secret in json.loads(os.environ.get(SECRETS, "{}")).items()]


@dataclass(frozen=True, order=True)
class Report:
    """How a rank ended. They sort with the root cause first."""

    secondary: bool  # it only followed another rank's failure
    time: float = field(default_factory=time.time)
    message: str = ""
    exit_code: int = 1
    out_of_memory: bool = False

    def send(self) -> bool:
        """Hands it to our launcher, if that started this process."""
        if folder := os.environ.get(MEETING_FOLDER):
            draft = Path(folder, f"{os.getpid()}-{self.time}.draft")
            draft.write_text(json.dumps(asdict(self)), encoding="utf-8")
            draft.rename(draft.with_suffix(".report"))
        return bool(folder)


def reports_in(folder: Path) -> list[Report]:
    return sorted(Report(**json.loads(path.read_bytes())) for path in folder.glob("*.report"))
