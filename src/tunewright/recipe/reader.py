"""From a file, a mapping or a command line to a `Recipe`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunewright.errors import RecipeError
from tunewright.recipe.catalogue import OTHER_TRACKERS, REFUSED_VALUES
from tunewright.recipe.dialects import translate
from tunewright.recipe.documents import as_mapping, read_document
from tunewright.recipe.draft import Draft, same
from tunewright.recipe.flags import split_command_line
from tunewright.recipe.keys import reject_unknown, set_aside, suggestion
from tunewright.recipe.section import Section, as_switch, choices, split_list
from tunewright.recipe.settings import FIELDS, SECTIONS, Recipe
from tunewright.recipe.sharding import read_sharding


def read_arguments(argv: Sequence[str]) -> Recipe:
    """Reads a YAML or JSON file, flags, or both, followed by any `key=value`."""
    command = split_command_line(argv)
    draft = _draft_from(command.file or {})
    for key, value in command.values:
        draft.overlay({key: value})
    return _finish(draft)


def read_recipe(source: str | os.PathLike[str] | Mapping[str, Any], /, **overrides: Any) -> Recipe:
    """Reads a YAML or JSON file, or a mapping of the same keys."""
    draft = _draft_from(source)
    draft.overlay(overrides)
    return _finish(draft)


def _draft_from(source: str | os.PathLike[str] | Mapping[str, Any]) -> Draft:
    draft = Draft()
    if isinstance(source, Mapping):
        draft.overlay(source)
    else:
        values, lines = read_document(Path(source))
        draft.overlay(values, os.fspath(source), lines)
    return draft


def _finish(draft: Draft) -> Recipe:
    reject_unknown(draft)
    translate(draft)
    read_sharding(draft)
    set_aside(draft)
    _read_trackers(draft)
    _settle_implied(draft)
    _settle_intervals(draft)
    _keep_whole_what_cannot_be_sharded(draft)
    sections = _build_sections(draft)
    recipe = Recipe.model_validate({**sections, "refusals": draft.refusals})
    values = {key: value for section in sections.values() for key, value in section}
    draft.ignored += [draft.name(key) for key in recipe.idle_keys() if values[key] != FIELDS[key].default]
    if draft.ignored:
        draft.notes.append(f"These have no effect here: {', '.join(dict.fromkeys(draft.ignored))}.")
    return recipe.model_copy(update={"notes": tuple(draft.notes)})


def _read_trackers(draft: Draft) -> None:
    value = draft.values.get("report_to", ())
    trackers = [str(name).lower() for name in split_list(value.replace("，", ",") if isinstance(value, str) else value)]
    known = ("tensorboard", "none", "all", *OTHER_TRACKERS)
    for name in trackers:
        if name not in known:
            hint = suggestion(name, known)
            raise RecipeError(f"{draft.where('report_to')} has no tracker {name}.{hint}", "Use tensorboard or none.")
    if others := [name for name in trackers if name not in ("tensorboard", "none")]:
        draft.notes.append(
            f"report_to: {', '.join(others)} is left out. Metrics go to trainer_log.jsonl, and to tensorboard if named."
        )
    draft.values["report_to"] = ["tensorboard"] if "tensorboard" in trackers else []


def _settle_implied(draft: Draft) -> None:
    """Writes out what other keys imply, so that no later part has to work it out."""
    values = draft.values
    pretrains = same(values.get("stage"), "pt")
    values["packing"] = draft.peek("neat_packing", bool) or draft.peek("packing", bool, pretrains)
    if as_switch(values.get("resume_from_checkpoint")) is not None:
        del values["resume_from_checkpoint"]
    if "lr_scheduler_kwargs" in values:
        values["lr_scheduler_kwargs"] = as_mapping(values["lr_scheduler_kwargs"], "lr_scheduler_kwargs")
    if "loraplus_lr_ratio" in values and not same(values.get("finetuning_type", "lora"), "lora"):
        del values["loraplus_lr_ratio"]
        draft.ignored.append("loraplus_lr_ratio")


def _settle_intervals(draft: Draft) -> None:
    values = draft.values
    # transformers takes these zeros as "never", and as "when logging".
    for kind in ("logging", "save"):
        if draft.peek(f"{kind}_steps", float, 1) <= 0:
            del values[f"{kind}_steps"]
            if same(values.get(f"{kind}_strategy", "steps"), "steps"):
                values[f"{kind}_strategy"] = "no"
    if draft.peek("eval_steps", float) == 0:
        del values["eval_steps"]
    strategy = str(values.get("eval_strategy")).lower()
    if strategy in ("steps", "epoch"):
        values["do_eval"] = True
    if strategy == "steps":
        values.setdefault("eval_steps", draft.peek("logging_steps", float, FIELDS["logging_steps"].default))


def _keep_whole_what_cannot_be_sharded(draft: Draft) -> None:
    values = draft.values
    if not same(values.get("quantization_bit") or "none", "none"):
        whole = "Quantised weights"
    elif not same(values.get("optim", "adamw"), "adamw"):
        whole = f"The state of optim: {values['optim']}"
    else:
        return
    if any(str(values.get(key)).lower() not in ("none", "auto") for key in ("sharding", "offload")):
        draft.notes.append(f"{whole} cannot be sharded or offloaded, so each card holds the whole model.")
    values.update(sharding="none", offload="none", engine="fsdp", deepspeed_options={})


def _build_sections(draft: Draft) -> dict[str, Section]:
    sections, faults = {}, []
    for name, section in SECTIONS.items():
        try:
            sections[name] = section(**{key: draft.values[key] for key in section.model_fields if key in draft.values})
        except ValidationError as error:
            # The first fault of each key: a list with a bad item is also reported as too short.
            by_key = {fault["loc"][:1]: fault for fault in reversed(error.errors())}
            faults += [_describe(draft, fault) for fault in reversed(by_key.values())]
    if faults:
        raise RecipeError("\n".join(faults))
    return sections


def _describe(draft: Draft, fault: Mapping[str, Any]) -> str:
    if not fault["loc"]:
        return f"{fault['ctx']['error']}."
    key = fault["loc"][0]
    if fault["type"] == "missing":
        return f"{key} is missing. {FIELDS[key].description}"
    options = (*choices(FIELDS[key]), *REFUSED_VALUES.get(key, ()))
    return draft.fault(key, fault) + (suggestion(str(fault["input"]), options) if options else "")
