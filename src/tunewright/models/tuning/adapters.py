"""Attaches, merges and writes LoRA adapters."""

import copy
from pathlib import Path

import torch
from peft import (
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunewright.errors import RecipeError
from tunewright.models.anatomy import text_config, unwrap
from tunewright.models.reward import ADAPTER_TASK, HEAD, add_reward_head, reward_head
from tunewright.models.tuning import pissa
from tunewright.models.tuning.adapter_files import (
    CHECK_THE_PAIR,
    adapter_config,
    adapter_tensors,
    saved_config,
    unloadable,
)
from tunewright.models.tuning.new_tokens import grow_vocabulary, is_tied, vocabulary_layers
from tunewright.models.weights import chatglm
from tunewright.models.weights.positions import save_stretch


def attach(model: PreTrainedModel, config: LoraConfig, folder: Path) -> PeftModel:
    """The structure of the adapter in `folder`, without its weights."""
    if config.task_type == ADAPTER_TASK:
        add_reward_head(model)
        config.task_type = "CAUSAL_LM"
    if reward_head(model) is not None:
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), HEAD]))
    try:
        return get_peft_model(model, config)
    except (ValueError, IndexError) as error:
        raise RecipeError(f"adapter_name_or_path: {folder} was made for another model.", str(error)) from error


def with_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    """The model grows if the adapter has rows for new tokens."""
    config = adapter_config(folder, model.config)
    grow_vocabulary(model, _rows_needed(model, config, adapter_tensors(folder, model.config)))
    changes_base = str(config.init_lora_weights).startswith(("pissa", "olora"))
    if changes_base and getattr(model, "is_quantized", False):
        raise RecipeError(
            f"quantization_bit: {folder} starts from {config.init_lora_weights}, which needs 16-bit weights.",
            "Remove the key, or set create_new_adapter: true to merge the adapter first.",
        )
    tuned = attach(model, config, folder)
    if changes_base:
        pissa.remember_start(tuned)
    load_adapter_weights(tuned, folder)
    return tuned


def merged(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """An adapter that changed only one side of tied embeddings unties them, so the merge computes what it did."""
    was_tied, dtypes = is_tied(model), {parameter.dtype for parameter in model.parameters()}
    tuned = with_adapter(model, folder)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = any(hasattr(layer, "lora_A") for layer in (embedding, head))
    if was_tied and adapted and not tuned.peft_config["default"].ensure_weight_tying:
        head = getattr(head, "base_layer", head)
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    model = tuned.merge_and_unload()
    if was_tied and not is_tied(model):
        model.config.tie_word_embeddings = text_config(model).tie_word_embeddings = False
    if len(dtypes) == 1:  # modules that were trained whole come back in fp32
        for parameter in model.parameters():
            parameter.data = parameter.data.to(*dtypes)
    return model


def trained_rows(config: LoraConfig) -> set[int]:
    indices = config.trainable_token_indices or []
    return {row for rows in (indices.values() if isinstance(indices, dict) else [indices]) for row in rows}


def _rows_needed(model: PreTrainedModel, config: LoraConfig, tensors: dict[str, Tensor]) -> int:
    rows = len(model.get_input_embeddings().weight)
    rows += sum(row >= rows for row in trained_rows(config))
    for layer in vocabulary_layers(model):
        for ending, axis in ("weight", 0), ("lora_B.weight", 0), ("lora_embedding_A", 1):
            if (tensor := tensors.get(f"base_model.model.{layer}.{ending}")) is not None:
                rows = max(rows, tensor.shape[axis])
    return rows


def load_adapter_weights(model: PeftModel, folder: Path) -> None:
    """Fills the model's adapter from `folder`. PEFT alone only warns when names do not match."""
    saved = adapter_tensors(folder, unwrap(model).config)
    if (head := reward_head(model)) is not None and saved_config(folder).task_type != ADAPTER_TASK:
        saved[f"base_model.model.{HEAD}.weight"] = head.weight.detach()  # a language model's adapter brings none
    for parameter in model.parameters():
        if parameter.requires_grad:  # or the saved fp32 values would be rounded on the way in
            parameter.data = parameter.data.to(torch.float32)
    try:
        pissa.from_plain(model, saved)
        result = set_peft_model_state_dict(model, saved)
    except (ValueError, KeyError, RuntimeError) as error:
        raise unloadable(folder, error) from error
    if strays := [*result.unexpected_keys, *(name for name in result.missing_keys if ".lora_" in name)]:
        raise RecipeError(f"The adapter in {folder} does not match the model at {strays[0]}.", CHECK_THE_PAIR)


def write_adapter(model: PeftModel, base_name: str, folder: Path, state: dict[str, Tensor] | None) -> int:
    """Returns how many weights the folder must hold."""
    config = copy.deepcopy(model.peft_config["default"])
    config.base_model_name_or_path, config.inference_mode = base_name, True  # not this machine's copy of the base
    if reward_head(model) is not None:
        config.task_type = ADAPTER_TASK
    if text_config(model).model_type == "glm" and isinstance(config.target_modules, set):
        config.target_modules.discard(chatglm.JOINED)
    # Copies, as a file cannot hold one tensor under two names.
    tensors = {
        name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in get_peft_model_state_dict(model, state, save_embedding_layers=False).items()
    }
    pissa.to_plain(model, tensors, config)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    save_stretch(text_config(model), folder)
    # Shapes alone: given shards, PEFT would gather them, and wait for ranks that are not here.
    shapes = {
        name: torch.empty(getattr(tensor, "ds_shape", tensor.shape), device="meta")
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
    return sum(one.numel() for one in get_peft_model_state_dict(model, shapes, save_embedding_layers=False).values())
