"""Loads the tuned model as training left it, then makes it quick to generate with."""

from contextlib import suppress
from pathlib import Path

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.data.encoding import Encoder
from tunewright.devices import Device
from tunewright.devices.cpu import lay_out
from tunewright.hub import adapter_folder
from tunewright.models.anatomy import AnyModule, decoder_layers, unwrap
from tunewright.models.assembly import base_model
from tunewright.models.tuning.adapters import with_adapter
from tunewright.models.tuning.new_tokens import grow_vocabulary, new_token_ids, require_same_tokens
from tunewright.models.tuning.trainable import trained_whole
from tunewright.models.weights.loading import load_config
from tunewright.models.weights.positions import stretched
from tunewright.models.weights.quantization import is_quantised, keep_differentiable
from tunewright.recipe import Recipe

LEAST_KEPT = 0.95  # of an adapter's change to a weight, after rounding
SAMPLED_ROWS = 16
USUAL_ROWS = 32


class Weights:
    """Making one checks the config and the adapters, and reads no weight."""

    def __init__(self, recipe: Recipe, encoder: Encoder) -> None:
        self.recipe = recipe
        self.adapters: list[Path] = [adapter_folder(name, recipe.model) for name in recipe.tuning.adapter_name_or_path]
        self.config: PreTrainedConfig = stretched(load_config(recipe.model), recipe, self.adapters)
        new_tokens = new_token_ids(recipe.model, encoder.tokenizer, self.config)
        require_same_tokens(self.adapters, encoder.tokenizer, new_tokens)
        self.rows = max(new_tokens, default=0) + 1  # that the vocabulary needs at least

    def base(self, dtype: torch.dtype, quantise: bool = True) -> PreTrainedModel:
        """What the last adapter was trained on: any earlier ones are merged, and under QLoRA it is quantised."""
        recipe = self.recipe
        if not quantise:
            recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"quantization_bit": None})})
        whole = trained_whole(recipe.tuning, self.adapters[-1], self.config) if self.adapters else ()
        model = base_model(recipe, self.config, dtype, self.adapters[:-1], whole)
        grow_vocabulary(model, self.rows)
        return model.eval()

    def adapted(self, base: PreTrainedModel) -> PreTrainedModel:
        """`base` itself, with the last adapter's layers inside it."""
        return unwrap(with_adapter(base, self.adapters[-1])).eval() if self.adapters else base


@torch.no_grad()
def for_generation(model: PreTrainedModel, device: Device, dtype: torch.dtype) -> PreTrainedModel:
    nn.Module.to(model, device.torch_device)  # transformers' own `to` may refuse a quantised model
    for layer in decoder_layers(model):
        _merge_adapters(layer)
    for parameter in model.parameters():
        if parameter.requires_grad:  # what is left of the adapter, which is saved in fp32
            parameter.data = parameter.data.to(dtype)
    if getattr(model.config.get_text_config(decoder=True), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default leaves the cap out
    if device.card.is_host:
        keep_differentiable(model)  # the kernel that it would switch to fails on some widths
        _lay_out_linear_layers(model, device)
    return model.requires_grad_(False)


def _merge_adapters(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer) and _merges_without_loss(child):
            child.merge()
            child = child.base_layer
            setattr(module, name, child)
            if isinstance(child, BaseTunerLayer):  # adapters of stacked experts wrap each other
                return _merge_adapters(module)
        _merge_adapters(child)
    return None


def _merges_without_loss(layer: AnyModule) -> bool:
    return not (is_quantised(layer.get_base_layer()) or is_faint(layer))


@torch.no_grad()
def is_faint(module: AnyModule) -> bool:
    """Whether merging would round away much of what the adapters in `module` change, as judged on a few rows of each.

    A weight lies on its format's grid, so a change of under half a step is lost whole.
    """
    kept = wanted = 0.0
    for layer in module.modules():
        if type(layer) is lora.Linear and not layer.fan_in_fan_out:
            weight = layer.base_layer.weight[:SAMPLED_ROWS]
            up, down = layer.lora_B["default"].weight[:SAMPLED_ROWS], layer.lora_A["default"].weight
            change = up @ down * layer.scaling["default"]
            rounded = (weight + change).to(weight.dtype).float() - weight.float()
            kept += float((rounded * change).sum())
            wanted += float(change.square().sum())
    return kept < LEAST_KEPT * wanted


def _lay_out_linear_layers(model: nn.Module, device: Device) -> None:
    """oneDNN would lay each weight out anew in every call, which at a few rows costs as much as the product."""
    layers = [module for module in model.modules() if type(module) is nn.Linear]
    if 2 * sum(layer.weight.nbytes for layer in layers) > device.free_bytes():  # they are copied
        return
    with suppress(RuntimeError, AttributeError):  # a build of torch without oneDNN, or a dtype that this CPU lacks
        for layer in layers:
            vars(layer)["forward"] = lay_out(layer.weight, layer.bias, USUAL_ROWS)
