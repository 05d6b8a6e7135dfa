"""From the name that a recipe gives a model or an adapter to a folder on this machine."""

import os
import re
from functools import cache
from pathlib import Path

from tunewright.errors import RecipeError
from tunewright.hub.clients import OnHuggingFace, OnModelScope
from tunewright.hub.files import Need, fault_in
from tunewright.hub.repository import Repository
from tunewright.recipe import ModelSettings, is_switched_on


def model_folder(settings: ModelSettings, *, weights: bool) -> Path:
    """The model's folder. Without `weights`, only its config, tokenizer and trusted code are fetched."""
    need: Need = "weights" if weights else "tokenizer"
    return _folder("model_name_or_path", settings.model_name_or_path, settings.model_revision, settings, need)


def adapter_folder(name: str, settings: ModelSettings) -> Path:
    """The folder of a PEFT adapter. `model_revision` is the model's, so an adapter comes from its main branch."""
    return _folder("adapter_name_or_path", name, "main", settings, "adapter")


def look_ahead(settings: ModelSettings) -> None:
    """Asks the hub about the model now, so that the answer is there when `model_folder` needs it."""
    if _is_hub_name(settings.model_name_or_path):
        _repository("model_name_or_path", settings.model_name_or_path, settings.model_revision, settings).ask()


def _folder(key: str, name: str, revision: str, settings: ModelSettings, need: Need) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if name and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        if need != "tokenizer" and (fault := fault_in(path, need)):
            raise RecipeError(f"{key}: the folder {name} {fault}.", "Give another folder, or fetch its files again.")
        return path
    if not _is_hub_name(name):
        raise RecipeError(
            f"{key}: there is no folder {name!r}" + ("." if path.is_absolute() else f" in {Path.cwd()}."),
            "Give the folder that holds the files, or a name on the hub, such as Qwen/Qwen2.5-7B-Instruct.",
        )
    return _repository(key, name, revision, settings).folder(need)


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", name, re.ASCII)) and not Path(name).exists()


def _repository(key: str, name: str, revision: str, settings: ModelSettings) -> Repository:
    client = OnModelScope if is_switched_on("USE_MODELSCOPE_HUB") else OnHuggingFace
    return _opened_once(client, key, name, revision, settings)


@cache
def _opened_once(client: type[Repository], key: str, name: str, revision: str, settings: ModelSettings) -> Repository:
    return client(key, name, revision, settings)
