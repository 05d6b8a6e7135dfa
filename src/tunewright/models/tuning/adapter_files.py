"""Reads an adapter's folder, ours or another trainer's, under the names of the native model."""

from pathlib import Path
from pickle import UnpicklingError

from peft import LoraConfig, PeftConfig
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedConfig

from tunewright.errors import RecipeError
from tunewright.models.weights import chatglm

CHECK_THE_PAIR = "Check that its files are whole, and that it was trained on this model."


def adapter_tensors(folder: Path, model_config: PreTrainedConfig) -> dict[str, Tensor]:
    try:
        saved = load_peft_weights(str(folder), device="cpu", local_files_only=True)
    except (OSError, ValueError, RuntimeError, EOFError, UnpicklingError, SafetensorError) as error:
        raise unloadable(folder, error) from error
    converted = (chatglm.native_tensors(model_config, name, tensor) for name, tensor in saved.items())
    return {name: tensor for parts in converted for name, tensor in parts.items()}


def saved_config(folder: Path) -> LoraConfig:
    try:
        config = PeftConfig.from_pretrained(folder)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise RecipeError(f"adapter_name_or_path: {folder} has no usable adapter_config.json.", str(error)) from error
    if not isinstance(config, LoraConfig):
        raise RecipeError(f"adapter_name_or_path: {folder} is a {config.peft_type.value} adapter.", "Use a LoRA one.")
    return config


def adapter_config(folder: Path, model_config: PreTrainedConfig) -> LoraConfig:
    """Ready to train."""
    config = saved_config(folder)
    config.inference_mode, config.base_model_name_or_path = False, None  # PEFT warns when the base has moved
    if model_config.model_type == "glm" and isinstance(config.target_modules, set):
        config.target_modules = set(chatglm.native_modules(config.target_modules))
        config.modules_to_save = list(chatglm.native_modules(config.modules_to_save or ())) or None
        if chatglm.shares_down(adapter_tensors(folder, model_config)):
            config.target_modules.add(chatglm.JOINED)
    return config


def unloadable(folder: Path, error: Exception) -> RecipeError:
    detail = " ".join(str(error).split())[:300]
    return RecipeError(f"The adapter in {folder} cannot be loaded: {detail}", CHECK_THE_PAIR)
