"""Reads a model's config and weights, and puts them on the device in their training dtypes."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from tunewright.data.encoding.chatglm import chatglm_generation
from tunewright.errors import RecipeError
from tunewright.hub import model_folder, weight_files
from tunewright.models.reward import HEAD, add_reward_head, is_reward_config, load_reward_head
from tunewright.models.vision import model_class
from tunewright.models.weights import chatglm
from tunewright.models.weights.quantization import require_quantiser
from tunewright.recipe import ModelSettings, OptimizerSettings


def load_config(settings: ModelSettings) -> PreTrainedConfig:
    """A class of transformers is preferred to the model's own code, even if that is trusted."""
    require_quantiser(settings)
    folder = model_folder(settings, weights=False)
    where = f"model_name_or_path: {settings.model_name_or_path}"
    try:
        fields, _ = PreTrainedConfig.get_config_dict(folder)
        if generation := chatglm_generation(folder):
            return chatglm.native_config(fields, generation, where)
        native = fields.get("model_type") in CONFIG_MAPPING
        if not native and "auto_map" in fields and not settings.trust_remote_code:
            raise RecipeError(f"{where} needs its own Python code.", "If you trust it, set trust_remote_code: true.")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code and not native)
    except KeyError as error:
        raise RecipeError(f"{where} has no {error} in its config.json.", "Fetch the file again.") from error
    except (OSError, ValueError) as error:
        raise RecipeError(f"{where} has no usable config.json.", str(error).splitlines()[0]) from error
    if model_class(config) is None:
        raise RecipeError(f"{where} is a {config.model_type} model.", "Only causal language models can be trained.")
    if method := (getattr(config, "quantization_config", None) or {}).get("quant_method"):
        raise RecipeError(
            f"{where} is quantised with {method}.", "Give its 16-bit checkpoint, with quantization_bit: 4 for QLoRA."
        )
    return config


def _is_remote(config: PreTrainedConfig) -> bool:
    """A config of the model's own code exists only if the recipe trusted that code."""
    return type(config).__module__.startswith("transformers_modules.")


def random_model(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    auto: Any = model_class(config)
    model = auto.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=_is_remote(config))
    if is_reward_config(config):
        add_reward_head(model)
    return model


def skeleton_of(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return random_model(config)


def pretrained_model(folder: Path, config: PreTrainedConfig, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """On the host, so that a checkpoint is cast before it reaches a chip that lacks its dtype."""
    options |= {"config": copy.deepcopy(config), "dtype": dtype}
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        if chatglm_generation(folder):
            tensors = dict(chatglm.native_checkpoint(folder, config))
            model, report = type(skeleton_of(config)).from_pretrained(None, state_dict=tensors, **options)
            with suppress(OSError):
                model.generation_config = GenerationConfig.from_pretrained(folder)
        else:
            auto: Any = model_class(config)
            model, report = auto.from_pretrained(folder, trust_remote_code=_is_remote(config), **options)
        if is_reward_config(config) and not load_reward_head(model, weight_files(folder)):
            report["missing_keys"] = [*report["missing_keys"], f"{HEAD}.weight"]
    except (OSError, EOFError, SafetensorError, UnpicklingError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):  # how torch meets a cut file
            raise
        reason = str(error).partition("\n")[0]
        raise RecipeError(
            f"The weights in {folder} cannot be read: {reason}", "Download or copy them again."
        ) from error
    # transformers would fill these with random numbers and carry on.
    if absent := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise RecipeError(
            f"The weights in {folder} do not match its config.json: {len(absent)} are missing or of another shape, "
            f"such as {absent[0]}.",
            "Check that model_name_or_path is a whole causal language model.",
        )
    return model


def dtype_for_trainable(settings: OptimizerSettings, dtype: torch.dtype) -> torch.dtype:
    """`pure_bf16` holds only where the run computes in bf16. fp16 weights would lose most updates."""
    return dtype if settings.pure_bf16 and dtype == torch.bfloat16 else torch.float32


def place(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    trainable_dtype: torch.dtype = torch.float32,
    threads: int = 1,
) -> None:
    """If the model was loaded in fp32 for the sake of its trainable weights, the frozen ones go to `dtype`."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    if all(parameter.dtype == torch.float32 for parameter in frozen):
        for parameter in frozen:
            parameter.data = parameter.data.to(dtype)

    def move(parameter: nn.Parameter) -> None:
        parameter.data = parameter.data.to(device).to(trainable_dtype if parameter.requires_grad else parameter.dtype)

    ordinary = [parameter for parameter in model.parameters() if type(parameter) is nn.Parameter]
    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(move, ordinary))
    model.to(device)  # buffers, and quantised weights with their scales
