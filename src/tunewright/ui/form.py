"""Between a form and a recipe. Each field holds text as a command line would, and an empty one is unset."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from tunewright.credentials import names_a_secret
from tunewright.errors import RecipeError
from tunewright.recipe import FIELDS, read_recipe
from tunewright.recipe.catalogue import RENAMED
from tunewright.recipe.draft import spelling
from tunewright.recipe.section import accepts, split_list
from tunewright.ui.runs import Workspace, is_inside

OTHER = "other_keys"  # the field for `key=value` lines
Form = Mapping[str, Any]


def is_secret(key: str) -> bool:
    return names_a_secret(_today(key))


def as_text(value: Any) -> str:
    if isinstance(value, list | tuple) and not any("," in str(item) for item in value):
        return ",".join(map(as_text, value))
    if value is None or value == {}:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str).removesuffix(".0")


def options(key: str) -> list[str]:
    """What a key with few values can be."""
    field = FIELDS[key]
    if accepts(field, bool):
        null_is_a_choice = accepts(field, type(None)) and field.default is not None
        return ["true", "false", "null"] if null_is_a_choice else ["true", "false"]
    literals = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    return [str(option) for literal in literals for option in get_args(literal)]


def given(form: Form) -> dict[str, Any]:
    """The keys that the form sets."""
    values = {key: value for key, value in form.items() if key != OTHER and value and str(value).strip()}
    for line in filter(str.strip, (form.get(OTHER) or "").splitlines()):
        key, equals, value = line.partition("=")
        if not equals:
            raise RecipeError(f"{OTHER}: write each line as key=value.")
        if is_secret(key):
            raise RecipeError(
                f"{OTHER}: {_today(key)} would be saved.", "Set HF_TOKEN or MODELSCOPE_API_TOKEN instead."
            )
        if _today(key) in values:
            raise RecipeError(f"{OTHER}: {_today(key)} is set twice.", "Keep the one you mean.")
        values[spelling(key)] = value.strip()
    return values


def filled(document: Mapping[str, Any]) -> dict[str, Any]:
    """The form for a recipe as it was written, without its secrets."""
    form: dict[str, Any] = {}
    others = []
    for written, value in document.items():
        key, text = _today(written), as_text(value)
        if key == "enable_thinking" and value is None:  # the one key whose null is not its default
            text = "null"
        elif value is False and key in FIELDS and "no" in options(key):  # as a YAML 1.1 tool rewrites it
            text = "no"
        if is_secret(key) or not text:
            continue
        if key == "dataset":
            form[key] = split_list(value)
        elif key in FIELDS and not options(key):
            form[key] = text
        elif key in FIELDS and text.lower() in options(key):
            form[key] = text.lower()
        else:
            others.append(f"{written}={text}")
    return form | {OTHER: "\n".join(others)}


def checked(values: Mapping[str, Any], workspace: Workspace, *, to_train: bool = True) -> dict[str, Any]:
    """The values as a file should hold them, if the recipe is sound and keeps to the UI's folders."""
    recipe = read_recipe(values)
    data, folders = recipe.data, (workspace.data_dir, workspace.runs_dir)
    named = {"dataset": data.dataset, "eval_dataset": data.eval_dataset, "dataset_dir": (data.dataset_dir,)}
    for key, names in named.items():
        for path in (place / name for name in names for place in (Path(), Path(data.dataset_dir))):
            with suppress(OSError):
                if path.exists() and not is_inside(path, *folders):
                    remedy = "Upload the data, or start the UI with another --data-dir."
                    raise RecipeError(f"{key}: {path} is outside {workspace.data_dir}.", remedy)
    if not to_train:
        recipe.check_data_keys()
        if not data.dataset:
            raise RecipeError("dataset is missing.", "Choose a data set, or upload a file.")
    else:
        recipe.check_trainable()
        if not is_inside(Path(str(recipe.output.output_dir), ".."), workspace.runs_dir):
            remedy = "Choose one, or start the UI with another --runs-dir."
            raise RecipeError(f"output_dir must be a folder inside {workspace.runs_dir}.", remedy)
    typed, resolved = dict(values), recipe.resolved()
    for key in values:
        if isinstance(resolved.get(key), int | float | dict):
            with suppress(ValueError, TypeError):
                typed[key] = json.loads(values[key])
    return typed


def faults_by_key(error: str) -> dict[str, str]:
    """Our messages about a setting open with its key."""
    lines = (line.strip() for line in error.splitlines())
    keyed = ((_today(re.split(r"\W", line)[0]), line) for line in lines)
    return {key: line for key, line in keyed if key in FIELDS or key == OTHER}


def flags(values: Mapping[str, Any]) -> list[str]:
    return [f"--{key}={as_text(value)}" for key, value in values.items()]


def command_line(values: Mapping[str, Any]) -> str:
    return " \\\n  ".join(["tunewright train", *map(shlex.quote, flags(values))])


def _today(key: str) -> str:
    return RENAMED.get(spelling(key), spelling(key))
