"""Resolves the names under `dataset` and `eval_dataset`: entries of dataset_info.json, paths, or hub ids."""

import json
import os
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tunewright.data.layouts import COLUMNS, TAGS
from tunewright.data.sources.remote import fetch_registry
from tunewright.data.sources.text import open_text
from tunewright.errors import DataError
from tunewright.recipe import ModelSettings, is_switched_on
from tunewright.recipe.section import expand_home

REGISTRY = "dataset_info.json"
Origin = Literal["file", "cloud", "huggingface", "modelscope", "openmind"]


class MissingData(DataError):
    """The recipe names data that is not on this machine."""


class Entry(BaseModel):
    """A data set as dataset_info.json describes it. Other fields, such as the old `file_sha1`, mean nothing."""

    model_config = ConfigDict(frozen=True)

    origin: Origin
    location: str
    registered: bool = False
    formatting: Literal["alpaca", "sharegpt", "openai"] | None = None
    ranking: bool = False
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: int | None = Field(default=None, ge=1, le=100_000_000)
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}


def find_entries(names: tuple[str, ...], dataset_dir: str, model: ModelSettings) -> dict[str, Entry]:
    """A name listed twice counts once. The registry wins over a file of the same name."""
    if not names:
        return {}
    if dataset_dir == "ONLINE":
        return {name: Entry(origin=_preferred_hub(), location=name) for name in names}
    folder = Path(dataset_dir)
    remote = dataset_dir.startswith("REMOTE:")
    path = fetch_registry(dataset_dir.removeprefix("REMOTE:"), REGISTRY, model) if remote else folder / REGISTRY
    registry = _read_registry(path) if os.path.isfile(path) else {}  # noqa: PTH113
    return {
        name: _registered(name, registry[name], path, folder) if name in registry else _bare(name, registry, path)
        for name in names
    }


def _read_registry(path: Path) -> dict[str, Any]:
    try:
        with open_text(path, note=lambda _: None) as file:
            registry = json.load(file)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}.",
            "Look for a missing or extra comma just before that place.",
        ) from None
    except (OSError, RecursionError, ValueError) as error:
        raise DataError(f"{path} cannot be read: {error}") from None
    if not isinstance(registry, dict):
        raise DataError(f"{path} is not an object of named data sets.", 'Write {"name": {"file_name": "..."}}.')
    return registry


def _bare(name: str, registry: dict[str, Any], registry_path: Path) -> Entry:
    for path in (Path(name), registry_path.parent / name):
        if os.path.exists(path):  # noqa: PTH110  Path.exists raises on a name too long to be a path
            return Entry(origin="file", location=str(path))
    if not os.path.isfile(registry_path):  # noqa: PTH113
        raise MissingData(
            f"The data set {name!r} is not a file, and there is no {registry_path} to look it up in.",
            f"Give the path of a data file, or set dataset_dir to the folder that holds {REGISTRY}.",
        )
    nearest = get_close_matches(name, registry, n=1)
    raise MissingData(
        f"The data set {name!r} is neither a file nor a name in {registry_path}.",
        f"Did you mean {nearest[0]!r}?" if nearest else "Add it there, or give the path of a data file.",
    )


def _registered(name: str, fields: Any, registry_path: Path, folder: Path) -> Entry:
    where = f"{name!r} in {registry_path}"
    fields = {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else {}
    origin, location = _origin(fields, where)
    try:
        entry = Entry.model_validate(fields | {"origin": origin, "location": location, "registered": True})
    except ValidationError as error:
        fault = error.errors()[0]
        raise DataError(f"{where} has a bad {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
    for block, given, known in (("columns", entry.columns, COLUMNS), ("tags", entry.tags, TAGS)):
        if unknown := sorted(given.keys() - set(known)):
            raise DataError(f"{where} has {unknown[0]!r} under {block}.", f"The keys there are {', '.join(known)}.")
    if origin != "file":
        return entry
    path = folder / expand_home(entry.location)
    if not os.path.exists(path):  # noqa: PTH110
        raise MissingData(f"{where} points to {path}, which does not exist.", "file_name is relative to dataset_dir.")
    return entry.model_copy(update={"location": str(path)})


def _origin(fields: dict[str, Any], where: str) -> tuple[Origin, Any]:
    hubs: dict[Origin, str] = {"huggingface": "hf_hub_url", "modelscope": "ms_hub_url", "openmind": "om_hub_url"}
    for hub in (_preferred_hub(), *hubs):
        if hubs[hub] in fields:
            return hub, fields[hubs[hub]]
    if "script_url" in fields:
        raise DataError(
            f"{where} uses script_url, and the datasets library no longer runs loading scripts.",
            "Save its rows as JSON Lines, and name that file under file_name.",
        )
    if "cloud_file_name" in fields:
        return "cloud", fields["cloud_file_name"]
    if "file_name" not in fields:
        raise DataError(f"{where} does not say where its rows are.", "Give it a file_name or an hf_hub_url.")
    return "file", fields["file_name"]


def _preferred_hub() -> Origin:
    switches: dict[Origin, str] = {"modelscope": "USE_MODELSCOPE_HUB", "openmind": "USE_OPENMIND_HUB"}
    return next((hub for hub, variable in switches.items() if is_switched_on(variable)), "huggingface")
