"""QLoRA: the decoder's frozen linear layers are held in 4 or 8 bits by bitsandbytes."""

import re
from collections.abc import Collection
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from tunewright.errors import RecipeError
from tunewright.models.anatomy import LINEAR_LAYERS, AnyModule, decoder_layers
from tunewright.recipe import ModelSettings


def require_quantiser(settings: ModelSettings) -> None:
    if settings.quantization_bit and not find_spec("bitsandbytes"):
        raise RecipeError("quantization_bit needs bitsandbytes.", "Run: pip install 'tunewright[quantization]'")


def quantisable(model: nn.Module, trained_whole: Collection[str] = ()) -> set[nn.Module]:
    """Embeddings, the head, a vision tower and experts that are stacked in one tensor keep their 16 bits."""
    whole = [
        module for name, module in model.named_modules() if any(f".{name}".endswith(f".{w}") for w in trained_whole)
    ]
    inside = {module for layer in decoder_layers(model) for module in layer.modules()}
    inside -= {part for module in whole for part in module.modules()}
    return {module for module in inside if type(module) in LINEAR_LAYERS}


def loading_options(
    skeleton: nn.Module, settings: ModelSettings, dtype: torch.dtype, trained_whole: Collection[str], on_host: bool
) -> dict[str, Any]:
    """For `from_pretrained`, which then quantises each weight as it is read, on the current card if there is one."""
    chosen = quantisable(skeleton, trained_whole)
    linear = {name: module for name, module in skeleton.named_modules() if isinstance(module, LINEAR_LAYERS)}
    config = BitsAndBytesConfig(
        load_in_4bit=settings.quantization_bit == 4,
        load_in_8bit=settings.quantization_bit == 8,
        bnb_4bit_quant_type=settings.quantization_type,
        bnb_4bit_use_double_quant=settings.double_quantization,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[f"{re.escape(name)}$" for name, module in linear.items() if module not in chosen],
    )
    return {"quantization_config": config, "device_map": "cpu" if on_host else None}


def keep_differentiable(model: nn.Module) -> None:
    """On some CPUs an evaluation repacks 4-bit weights for a kernel that has no gradient, and training then stalls."""
    for module in filter(is_quantised, model.modules()):
        vars(module)["support_avx512bf16_for_cpu"] = False


def require_frozen_biases(model: nn.Module) -> None:
    """bitsandbytes' own forward turns a layer's bias into 16 bits for good, and small updates would be lost."""
    if any(
        parameter.requires_grad for layer in filter(is_quantised, model.modules()) for parameter in layer.parameters()
    ):
        raise RecipeError("lora_bias cannot train the biases of this model's quantised layers.", "Set lora_bias: none.")


def is_quantised(layer: nn.Module) -> bool:
    return type(layer).__module__ == "bitsandbytes.nn.modules"


def dequantised(layer: AnyModule, dtype: torch.dtype) -> Tensor:
    """The layer's weight: [outputs, inputs]."""
    from bitsandbytes.functional import dequantize_4bit

    weight = layer.weight
    if weight.dtype != torch.int8:
        return dequantize_4bit(weight.data, weight.quant_state).to(dtype)
    scales = layer.state.SCB if weight.SCB is None else weight.SCB  # the layer's first call moves them
    return weight.data.to(dtype).mul_(scales[:, None] / 127)
