"""Finds the parts of any causal language model, whatever its family calls them."""

from typing import Any

from peft import PeftModel
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

# A module whose attributes are read by name. torch types each of them as `Tensor | Module`, which tells nothing.
AnyModule = Any
LINEAR_LAYERS = (nn.Linear, Conv1D)


def unwrap(model: nn.Module) -> PreTrainedModel:
    """The transformers model, with any adapters in place inside it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def text_config(model: nn.Module) -> PreTrainedConfig:
    return unwrap(model).config.get_text_config(decoder=True)


def vision_tower(model: nn.Module) -> AnyModule | None:
    inner = unwrap(model)
    if getattr(getattr(inner, "config", None), "vision_config", None) is None:
        return None
    tower = inner.get_encoder("image")
    return None if tower in (inner, inner.base_model) else tower


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return _largest_stack(model if vision_tower(model) is None else unwrap(model).get_decoder())


def tower_layers(model: nn.Module) -> list[nn.Module]:
    tower = vision_tower(model)
    return [] if tower is None else _largest_stack(tower)


def _largest_stack(module: nn.Module) -> list[nn.Module]:
    stacks: list[AnyModule] = [part for part in module.modules() if isinstance(part, nn.ModuleList)]
    return list(max(stacks, key=count_parameters, default=[]))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def sliding_window(config: PreTrainedConfig, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None
