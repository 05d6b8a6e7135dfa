"""`rope_scaling`: stretches a model's rotary positions to reach `cutoff_len`."""

import copy
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedConfig

from tunewright.errors import RecipeError
from tunewright.hub import STRETCH_FILE
from tunewright.recipe import Recipe

logger = logging.getLogger(__name__)

_FIELDS = ("rope_parameters", "max_position_embeddings", "rope_stretched")


def stretched(config: PreTrainedConfig, recipe: Recipe, adapters: Sequence[Path]) -> PreTrainedConfig:
    """A copy with the positions that the adapters were trained on, stretched further if the recipe needs it."""
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    for file in (folder / STRETCH_FILE for folder in adapters):
        if file.is_file():
            try:
                saved = json.loads(file.read_bytes())
                text.update({name: saved[name] for name in _FIELDS})
            except (ValueError, KeyError, TypeError) as error:
                raise RecipeError(f"adapter_name_or_path: {file} is damaged.", "Copy the adapter again.") from error
    if recipe.model.rope_scaling != "none":
        _stretch(text, recipe.model.rope_scaling, recipe.encoding.cutoff_len)
    return config


def save_stretch(text: PreTrainedConfig, folder: Path) -> None:
    """An adapter has no config of the model, and would otherwise be served on positions that it never saw."""
    if getattr(text, "rope_stretched", False):
        (folder / STRETCH_FILE).write_text(json.dumps({name: getattr(text, name) for name in _FIELDS}, indent=2))


def _stretch(config: PreTrainedConfig, kind: str, length: int) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)  # layers with a window never see far
    if "rope_theta" not in rope:
        raise RecipeError(f"rope_scaling: {config.model_type} models have no rotary positions.", "Remove the key.")
    own, factor, native = rope.get("rope_type", "default"), rope.get("factor", 1), config.max_position_embeddings
    if own != "dynamic" and length <= native:
        logger.info("rope_scaling is not needed: the model's %d positions cover cutoff_len.", native)
        return
    if own not in ("default", kind):
        raise RecipeError(
            f"rope_scaling: the model's positions are already stretched, by {own}, to {native}.",
            "Lower cutoff_len to that, or name the same method.",
        )
    native = rope.get("original_max_position_embeddings") or (int(native / factor) if own == "linear" else native)
    factor = float(max(factor, math.ceil(length / native)))
    rope |= {"rope_type": kind, "factor": factor}
    if kind in ("yarn", "llama3"):
        rope["original_max_position_embeddings"] = native
    if own != kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if kind != "dynamic":  # which starts where the model's positions end, so a larger number would turn it off
        config.max_position_embeddings = int(native * factor)
    config.rope_stretched = True
    logger.info("Positions are stretched %g times from %d, by %s scaling.", factor, native, kind)
