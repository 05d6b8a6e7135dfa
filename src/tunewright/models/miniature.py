"""A shrunken copy of any architecture, with random weights, that takes a step in milliseconds.

It keeps every kind of layer and the width of a head. Windows and soft-caps shrink with it, so that a few dozen tokens
reach them, and whatever is random at run time is switched off, so that two runs can be compared.
"""

import copy
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from tunewright.models.anatomy import count_parameters, decoder_layers
from tunewright.models.weights.loading import random_model

logger = logging.getLogger(__name__)

VOCABULARY = 256
MEDIA_TOKENS = {"image": 1, "video": 2}  # which text never has
MAX_PARAMETERS = 400_000_000
# The most that a setting may be, by the pattern of its name.
CEILINGS = {
    r"vocab_size\w*|\w+_vocab_size": VOCABULARY,
    r"\w*(moe|expert)\w*(intermediate|ffn_hidden)\w*": 16,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|d?_?ff": 128,
    r"\w+_token_(id|index)": 3,
    r"(moe_)?(n|num)_(local_|routed_)?experts": 16,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k|n_group|num_expert_group": 2,
    r"topk_group": 1,
    r"linear_num_(key_)?heads": 2,
    r"linear_num_value_heads": 4,
    r"sliding_window(_size)?|window_size|attention_chunk_size|floor_scale|index_topk": 12,
    r"(mamba_)?chunk_size": 16,
    r"\w*soft_?cap\w*": 1.0,
    r"\w*(drop(out)?(_\w+)?|jitter\w*)": 0.0,
}
# Two layers: LLaVA reads the last but one, and in Qwen one has windows and one feeds the language model's layers.
TOWER = {"num_hidden_layers": 2, "depth": 2, "fullatt_block_indexes": [1], "deepstack_visual_indexes": [0]}
TOWER_SIZES = ("embed_dim", "hidden_size"), ("num_heads", "num_attention_heads")


def miniatures(config: PreTrainedConfig, skeleton: nn.Module) -> Iterator[PreTrainedModel]:
    """Smallest first. Sizes that depend on each other can break a copy, so the caller tries each until one runs."""
    layers = decoder_layers(skeleton)
    depth = _depth_with_every_kind(config.get_text_config(decoder=True), layers)
    for narrow, kept in (True, depth), (False, depth), (True, len(layers)):
        try:
            small = _shrink(config, narrow, kept, len(layers))
            with torch.device("meta"):
                if count_parameters(random_model(small)) > MAX_PARAMETERS:
                    continue
            yield random_model(small)
        except Exception:
            logger.debug("No miniature with narrow=%s and %d layers", narrow, kept, exc_info=True)


def stand_in_config() -> PreTrainedConfig:
    """A tiny Llama, to try a device when there is no model, or none that can be shrunk."""
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return AutoConfig.for_model("llama", vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)


@torch.no_grad()
def stir(model: nn.Module) -> None:
    """Moves weights off the zeros and ones that would hide a fault, onto values that every dtype holds exactly."""
    # Gemma 3n and 4 leave their scores unscaled. With random weights the softmax then magnifies even fp32's rounding.
    unscaled: list[Any] = [
        part for part in model.modules() if hasattr(part, "q_norm") and vars(part).get("scaling") == 1
    ]
    damped = {attention.q_norm.weight: attention.head_dim**-0.5 for attention in unscaled}
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
        parameter.mul_(damped.get(parameter, 1))
        parameter.copy_((parameter.view(torch.int32) & -0x10000).view(torch.float32))  # bf16's bits
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


def _per_layer(value: Any, layers: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == layers


def _depth_with_every_kind(config: PreTrainedConfig, layers: list[nn.Module]) -> int:
    lists = [value for value in vars(config).values() if _per_layer(value, len(layers))]
    kinds = [
        repr(([values[index] for values in lists], [type(module) for module in layer.modules()]))
        for index, layer in enumerate(layers)
    ]
    return min(len(layers), max(2, *(kinds.index(kind) + 1 for kind in kinds)))


def _shrink(config: PreTrainedConfig, narrow: bool, kept: int, layers: int) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    parts = [part for name in config.sub_configs if isinstance(part := getattr(config, name, None), PreTrainedConfig)]
    text = config.get_text_config(decoder=True)
    overrides = text.to_dict().get("per_layer_config")  # sizes that differ from layer to layer
    if overrides:
        text.per_layer_config = None
    for part in [config, *parts]:
        is_tower = part is not config and part is not text
        for name, value in vars(part).items():
            if not (is_tower and name == "window_size"):  # there it is in pixels
                vars(part)[name] = _capped(name, value[:kept] if part is text and _per_layer(value, layers) else value)
        if is_tower:
            vars(part).update({name: value for name, value in TOWER.items() if name in vars(part)})

    def assign(name: str, value: int) -> None:
        for key in name, text.attribute_map.get(name), f"decoder_{name.removeprefix('num_').removeprefix('hidden_')}":
            if key in vars(text):
                vars(text)[key] = value

    assign("num_hidden_layers", kept)
    if narrow:
        heads = text.num_attention_heads
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        small_kv_heads = min(kv_heads, 2)
        small_heads = small_kv_heads * min(heads // kv_heads, 2)
        assign("hidden_size", text.hidden_size // heads * small_heads // 8 * 8 or text.hidden_size)
        assign("num_attention_heads", small_heads)
        assign("num_key_value_heads", small_kv_heads)
        if "mamba_d_head" in vars(text):
            assign("mamba_n_heads", int(text.mamba_expand * text.hidden_size) // text.mamba_d_head)
        if tower := getattr(config, "vision_config", None):
            _narrow_tower(vars(tower), text.hidden_size)
    if overrides:
        text.per_layer_config = {
            int(layer): {
                name: _capped(name, value) for name, value in sizes.items() if not (narrow and "heads" in name)
            }
            for layer, sizes in overrides.items()
            if int(layer) < kept
        }
    return config


def _narrow_tower(sizes: dict[str, Any], output: int) -> None:
    """Its patches stay as they are, so that it takes what the real processor makes."""
    width, heads = (next(filter(sizes.get, names), None) for names in TOWER_SIZES)
    if "out_hidden_size" in sizes or width == "embed_dim":  # the projector is inside
        sizes["out_hidden_size" if "out_hidden_size" in sizes else "hidden_size"] = output
    if width and heads:
        sizes[width], sizes[heads] = sizes[width] // sizes[heads] * 2, 2


def _capped(name: str, value: Any) -> Any:
    if value is not None and (medium := re.fullmatch(r"(image|video)_token_(id|index)", name)):
        return MEDIA_TOKENS[medium[1]]
    if isinstance(value, list):
        return [_capped(name, item) for item in value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        for pattern, ceiling in CEILINGS.items():
            if re.fullmatch(pattern, name):
                return type(value)(min(value, ceiling))
    return value
