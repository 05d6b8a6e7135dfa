"""What makes two runs the same: all that decides the weights, under the user's own keys."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewright.hub import Need, fault_in, weights_fingerprint
from tunewright.recipe import SECRET_KEYS, Recipe

if TYPE_CHECKING:
    from tunewright.training.order import Order

_WHERE_FROM = {"model_name_or_path", "cache_dir", "trust_remote_code", *SECRET_KEYS}
_WEIGHTS = "starting weights"


def what_is_learned(recipe: Recipe, data_fingerprint: str, order: "Order") -> dict[str, Any]:
    """Settings left at their defaults are left out, so that a release that adds one still resumes older runs."""
    preference, stage = recipe.preference, recipe.encoding.stage
    if preference.ref_model:
        preference = preference.model_copy(update={"ref_model": _whole_path(preference.ref_model)})
    return {
        "model_name_or_path": _whole_path(recipe.model.model_name_or_path),
        **recipe.encoding.model_dump(include={"stage"}, exclude_defaults=True),
        **preference.model_dump(mode="json", include=preference.keys_in_use(stage), exclude_defaults=True),
        **recipe.model.model_dump(mode="json", exclude=_WHERE_FROM, exclude_defaults=True),
        **recipe.tuning.model_dump(mode="json", exclude_defaults=True),
        **recipe.optimizer.model_dump(mode="json", exclude_defaults=True),
        **recipe.schedule.model_dump(
            include={"seed", "disable_shuffling", "dataloader_drop_last"}, exclude_defaults=True
        ),
        "data": data_fingerprint,
        "samples per step": order.samples_per_step,
        "steps": order.steps,
        **({_WEIGHTS: weights} if (weights := _starting_weights(recipe)) else {}),
    }


def _starting_weights(recipe: Recipe) -> dict[str, str]:
    """By local folder. An earlier stage that is run again leaves other weights under the same path."""
    preference = recipe.preference
    sources = [(recipe.model.model_name_or_path, recipe.tuning.adapter_name_or_path)]
    if preference.ref_model and preference.needs_reference(recipe.encoding.stage):
        sources.append((preference.ref_model, preference.ref_model_adapters))
    needs: dict[str, Need] = {model: "weights" for model, _ in sources}
    needs |= {adapter: "adapter" for _, adapters in sources for adapter in adapters}
    return {
        _whole_path(name): weights_fingerprint(Path(name), need)
        for name, need in needs.items()
        if Path(name).is_dir() and not fault_in(Path(name), need)
    }


def _whole_path(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    keys = [key for key in before | now if before.get(key) != now.get(key) and key not in ("continues", _WEIGHTS)]
    other_data = "other data, or another template or cutoff_len"
    changes = [other_data if key == "data" else f"{key} was {before.get(key, 'the default')}" for key in keys]
    # Weights that have gone make no other run: that of full tuning no longer needs them.
    found = now.get(_WEIGHTS, {})
    replaced = [path for path, digest in before.get(_WEIGHTS, {}).items() if found.get(path, digest) != digest]
    return "; ".join(changes + [f"{path} held other weights" for path in replaced])
