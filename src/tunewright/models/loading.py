"""Reads a model's config and weights, and puts them on the device in their training dtypes."""

import copy
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from tunewright.errors import RecipeError
from tunewright.hub import model_folder
from tunewright.recipe.settings import ModelSettings


def load_config(settings: ModelSettings) -> PreTrainedConfig:
    folder = model_folder(settings, weights=False)
    where = f"model_name_or_path: {settings.model_name_or_path}"
    try:
        fields, _ = PreTrainedConfig.get_config_dict(folder)
        native = fields.get("model_type") in CONFIG_MAPPING
        if not native and "auto_map" in fields and not settings.trust_remote_code:
            raise RecipeError(f"{where} needs its own Python code.", "If you trust it, set trust_remote_code: true.")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code and not native)
    except (OSError, ValueError) as error:
        raise RecipeError(f"{where} has no usable config.json.", str(error).splitlines()[0]) from error
    if native and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise RecipeError(f"{where} is a {config.model_type} model.", "Only causal language models can be trained.")
    if method := (getattr(config, "quantization_config", None) or {}).get("quant_method"):
        raise RecipeError(f"{where} is quantised with {method}.", "Train from its 16-bit checkpoint.")
    return config


def _is_remote(config: PreTrainedConfig) -> bool:
    """A config of the model's own code exists only if the recipe trusted that code."""
    return type(config).__module__.startswith("transformers_modules.")


def random_model(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=_is_remote(config))


def pretrained_model(folder: Path, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """On the host, so that a checkpoint is cast before it reaches a chip that lacks its dtype."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=copy.deepcopy(config),
            dtype=dtype,
            trust_remote_code=_is_remote(config),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (OSError, SafetensorError) as error:
        raise RecipeError(
            f"The weights in {folder} cannot be read: {str(error).splitlines()[0]}", "Download or copy them again."
        ) from error
    # transformers would fill these with random numbers and carry on.
    if absent := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise RecipeError(
            f"The weights in {folder} do not match its config.json: {len(absent)} are missing or of another shape, "
            f"such as {absent[0]}.",
            "Check that model_name_or_path is a whole causal language model.",
        )
    return model


def place(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Trainable weights go to fp32. If the model was loaded in fp32 for their sake, the frozen ones go to `dtype`."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    if all(parameter.dtype == torch.float32 for parameter in frozen):
        for parameter in frozen:
            parameter.data = parameter.data.to(dtype)
    model.to(device)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
