"""ChatGLM2, ChatGLM3 and GLM-4 in their original layout, read as transformers' `GlmForCausalLM`.

The arithmetic is the same. Names differ, and the original has one layer, `query_key_value`, for q, k and v. An adapter
on that layer is three adapters that share their A matrix.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_utils import load_state_dict

from tunewright.errors import RecipeError
from tunewright.hub import weight_files

# Left among an adapter's targets, where it matches no module, it says that q, k and v share their A.
JOINED = "query_key_value"
PARTS = ("q_proj", "k_proj", "v_proj")

_NAMES = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.encoder.layers": "model.layers",
    "transformer.output_layer": "lm_head",
    "word_embeddings": "embed_tokens",
    "final_layernorm": "norm",
    "output_layer": "lm_head",
    "self_attention": "self_attn",
    "dense": "o_proj",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}
# What the native class takes for granted, with the original's default for each.
_ASSUMED = {
    "rmsnorm": (True, True),
    "post_layer_norm": (True, True),
    "multi_query_attention": (True, False),
    "apply_residual_connection_post_layernorm": (False, False),
    "add_bias_linear": (False, False),
    "hidden_dropout": (False, False),
    "quantization_bit": (False, False),
    "pre_seq_len": (False, False),
    "vision_config": (False, False),
}


def native_config(fields: Mapping[str, Any], generation: int, where: str) -> PreTrainedConfig:
    remedy = "Use a 16-bit text checkpoint of ChatGLM2, ChatGLM3 or GLM-4; quantization_bit quantises it as it loads."
    if "padded_vocab_size" not in fields:
        raise RecipeError(f"{where} is the first ChatGLM, which transformers has no class for.", remedy)
    for name, (assumed, default) in _ASSUMED.items():
        if bool(fields.get(name, default)) != assumed:
            raise RecipeError(f"{where} sets {name} in a way that transformers' GLM class cannot follow.", remedy)

    rope, ratio = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}, fields.get("rope_ratio", 1)
    if ratio != 1:  # ChatGLM2 divides positions by it, and later generations multiply the base
        rope |= {"rope_type": "linear", "factor": float(ratio)} if generation == 2 else {"rope_theta": 1e4 * ratio}
    return AutoConfig.for_model(
        "glm",
        vocab_size=fields["padded_vocab_size"],
        hidden_size=fields["hidden_size"],
        intermediate_size=fields["ffn_hidden_size"],
        num_hidden_layers=fields["num_layers"],
        num_attention_heads=fields["num_attention_heads"],
        num_key_value_heads=fields["multi_query_group_num"],
        head_dim=fields["kv_channels"],
        max_position_embeddings=fields["seq_length"],
        rms_norm_eps=fields["layernorm_epsilon"],
        attention_bias=fields.get("add_qkv_bias", False),
        attention_dropout=fields.get("attention_dropout", 0.0),
        pad_token_id=fields.get("pad_token_id", 0),
        eos_token_id=fields.get("eos_token_id", 2),
        rope_parameters=rope,
        dtype=fields.get("dtype") or fields.get("torch_dtype"),
        joined_qkv=True,  # so that `lora_target: all` means what it did
    )


def _renamed(name: str) -> str:
    name = f".{name}."
    for old, new in _NAMES.items():
        name = name.replace(f".{old}.", f".{new}.")
    return name[1:-1]


def native_modules(names: Iterable[str]) -> tuple[str, ...]:
    """Names of modules, whole or short. Native ones stay as they are."""
    return tuple(dict.fromkeys(_renamed(name).replace(JOINED, part) for name in names for part in PARTS))


def native_tensors(config: PreTrainedConfig, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """What one tensor of a checkpoint or an adapter becomes: nothing, itself, or its q, k and v parts."""
    if config.model_type != "glm":
        return {name: tensor}
    if name.endswith("rotary_pos_emb.inv_freq"):
        return {}
    name = _renamed(name)
    if JOINED not in name:
        return {name: tensor}
    rows = [config.num_attention_heads * config.head_dim, *[config.num_key_value_heads * config.head_dim] * 2]
    # Rows that do not add up are left for the loader to report.
    parts = [tensor] * 3 if ".lora_A." in name else tensor.tensor_split([rows[0], rows[0] + rows[1]])
    return {name.replace(JOINED, new): part.clone() for new, part in zip(PARTS, parts, strict=True)}


def native_checkpoint(folder: Path, config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors under native names, memory-mapped, file after file."""
    for file in weight_files(folder):
        for name, tensor in load_state_dict(str(file)).items():
            yield from native_tensors(config, name, tensor).items()


def shares_down(adapter: Mapping[str, Tensor]) -> bool:
    """Whether q, k and v have the same A in every layer of a saved adapter."""
    queries = [name for name in adapter if name.endswith("q_proj.lora_A.weight")]
    pairs = [(adapter[name], adapter.get(name.replace("q_proj", part))) for name in queries for part in PARTS[1:]]
    return bool(pairs) and all(other is not None and torch.equal(query, other) for query, other in pairs)


def tie_joined_adapters(model: nn.Module) -> None:
    if not isinstance(model, PeftModel) or JOINED not in model.peft_config["default"].target_modules:
        return
    for module in list(model.modules()):
        query, *others = (getattr(module, part, None) for part in PARTS)
        if isinstance(query, lora.LoraLayer):
            for other in others:
                if isinstance(other, lora.LoraLayer):
                    other.lora_A["default"] = query.lora_A["default"]
