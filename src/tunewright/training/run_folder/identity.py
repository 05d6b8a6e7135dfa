"""What makes two runs the same: all that decides the weights, under the user's own keys."""

from typing import TYPE_CHECKING, Any

from tunewright.recipe import SECRET_KEYS, Recipe
from tunewright.training.run_folder.starting_weights import (
    FINGERPRINTS,
    START_KEYS,
    as_setting,
    found,
    names_in,
    recorded,
)

if TYPE_CHECKING:
    from tunewright.training.order import Order

_HOW_FETCHED = {"cache_dir", "trust_remote_code", *SECRET_KEYS}


def what_is_learned(recipe: Recipe, data_fingerprint: str, order: "Order") -> dict[str, Any]:
    """Settings left at their defaults are left out, so that a release that adds one still resumes older runs."""
    preference, stage = recipe.preference, recipe.encoding.stage
    learns = {
        **recipe.encoding.model_dump(include={"stage"}, exclude_defaults=True),
        **preference.model_dump(mode="json", include=preference.keys_in_use(stage), exclude_defaults=True),
        **recipe.model.model_dump(mode="json", exclude=_HOW_FETCHED, exclude_defaults=True),
        **recipe.tuning.model_dump(mode="json", exclude_defaults=True),
        **recipe.optimizer.model_dump(mode="json", exclude_defaults=True),
        **recipe.schedule.model_dump(
            include={"seed", "disable_shuffling", "dataloader_drop_last"}, exclude_defaults=True
        ),
        "data": data_fingerprint,
        "samples per step": order.samples_per_step,
        "steps": order.steps,
    }
    for key in START_KEYS:
        if names := names_in(learns, key):
            learns[key] = as_setting(key, names)
            reads_weights = key != "model_name_or_path" or not recipe.model.train_from_scratch
            if reads_weights and any(fingerprints := [found(name, key).fingerprint for name in names]):
                learns.setdefault(FINGERPRINTS, {})[key] = fingerprints
    return learns


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    keys = [key for key in before | now if key not in ("continues", FINGERPRINTS)]
    return "; ".join(filter(None, (_difference(key, before, now) for key in keys)))


def _difference(key: str, before: dict[str, Any], now: dict[str, Any]) -> str | None:
    if key in START_KEYS:
        old, new = recorded(before, key), recorded(now, key)
        changed = [then.name for then, start in zip(old, new, strict=False) if not then.matches(start)]
        if changed and names_in(before, key) == names_in(now, key):
            return f"{changed[0]} held other weights"
        return f"{key} was {','.join(names_in(before, key)) or 'unset'}" if changed or len(old) != len(new) else None
    if before.get(key) == now.get(key):
        return None
    other_data = "other data, or another template or cutoff_len"
    return other_data if key == "data" else f"{key} was {before.get(key, 'the default')}"
