"""Tells a model's tower, projector and language model apart."""

from typing import Any

from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from tunewright.models.anatomy import unwrap, vision_tower
from tunewright.recipe import TuningSettings


def model_class(config: PreTrainedConfig) -> Any | None:
    """The Auto class that builds the whole model, or None if it cannot be trained."""
    if config.model_type not in CONFIG_MAPPING or type(config).__module__.startswith("transformers_modules."):
        return AutoModelForCausalLM  # the model's own code says what it is
    sees = getattr(config, "vision_config", None) is not None and not config.is_encoder_decoder
    if sees and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else None


def vision_parts(model: nn.Module) -> list[nn.Module]:
    """The modules outside the language model, none of them inside another. Empty for a text model."""
    tower, projector = _tower_and_projector(model)
    return tower + projector


def frozen_parts(model: nn.Module, settings: TuningSettings) -> list[nn.Module]:
    """The modules that the three freeze_* keys keep as they are, with all that is inside them."""
    tower, projector = _tower_and_projector(model)
    if not tower:
        return []
    inner = unwrap(model)
    language_model = [inner.get_decoder(), inner.get_output_embeddings()]
    parts = [
        (tower, settings.freeze_vision_tower),
        (projector, settings.freeze_multi_modal_projector),
        (language_model, settings.freeze_language_model),
    ]
    return [module for modules, is_frozen in parts if is_frozen for module in modules]


def _tower_and_projector(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    inner, tower = unwrap(model), vision_tower(model)
    if tower is None:
        return [], []
    known = tower, inner.get_decoder(), inner.get_output_embeddings()
    beside = [part for part in inner.base_model.children() if part not in known]
    if merger := getattr(tower, "merger", None):  # Qwen's projector is the tower's last module
        return [part for part in tower.children() if part is not merger], [merger, *beside]
    return [tower], beside
