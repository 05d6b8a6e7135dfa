"""Merges an adapter, if need be with the weights on disk, so that a model larger than memory can be exported.

transformers maps a checkpoint's files, and reads a weight only when it is used. Given a `scratch` folder, each weight
that changes goes to a file there that is mapped for writing. Plain LoRA layers are summed here, one at a time, and an
adapter that has anything else is merged by PEFT.
"""

import copy
import uuid
from collections.abc import Iterable
from pathlib import Path

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunewright.inference.weights import Weights, is_faint
from tunewright.models.tuning.adapters import merged
from tunewright.models.weights.quantization import dequantised, is_quantised

NOISE_VALUES = 65521  # then they repeat; a prime, so that no two rows get the same


def trained_base(weights: Weights, dtype: torch.dtype, scratch: Path | None) -> PreTrainedModel:
    """Under QLoRA the adapter learnt to correct rounded weights, so those are the ones to merge it into."""
    model = weights.base(dtype, quantise=False)
    if weights.adapters and weights.recipe.model.quantization_bit:
        for name, layer in weights.base(dtype).named_modules():
            if is_quantised(layer):
                target, weight = model.get_submodule(name), dequantised(layer, dtype)
                target.weight.data = _stored(weight.T if isinstance(target, Conv1D) else weight, scratch)
    return model


def twin_of(model: PreTrainedModel) -> PreTrainedModel:
    """Other modules around the same memory."""
    return copy.deepcopy(model, {id(weight): nn.Parameter(weight.data, False) for weight in model.parameters()})


def merge(
    model: PreTrainedModel, adapted: PreTrainedModel, adapter: Path | None, dtype: torch.dtype, scratch: Path | None
) -> PreTrainedModel:
    """`adapted` is the twin of `model` that carries `adapter`. Each sum is rounded only once, to `dtype`."""
    layers = _plain_layers(model, adapted)
    needs_peft = _has_more_than(layers.values(), model, adapted)
    # Rounding to the nearest would undo changes of under half a step. By chance, they survive on average.
    by_chance = model.dtype == dtype == torch.bfloat16 and is_faint(adapted)
    chance, sums = torch.Generator().manual_seed(0), {}
    if by_chance or not needs_peft:
        for name, layer in layers.items():
            exact = _merged_weight(layer)
            sums[name] = _stored(_rounded_by_chance(exact, chance) if by_chance else exact.to(dtype), scratch)

    changes_dtype = model.dtype != dtype
    if adapter and needs_peft:
        for weight in model.parameters():
            weight.data = _stored(weight.data.float() if changes_dtype else weight.data, scratch)
        model = merged(model, adapter)
    for name, weight in model.named_parameters():
        if name in sums:
            weight.data = sums[name]
        elif changes_dtype and weight.dtype != dtype:
            weight.data = _stored(weight.data.to(dtype), scratch)
    return model


def _plain_layers(model: PreTrainedModel, adapted: PreTrainedModel) -> dict[str, lora.Linear]:
    """Those that only add B @ A to a weight of `model`, by that weight's name. The head's may be the embedding too."""
    names = {weight.data_ptr(): name for name, weight in model.named_parameters()}
    return {
        names[layer.base_layer.weight.data_ptr()]: layer
        for layer in adapted.modules()
        if type(layer) is lora.Linear
        and not layer.lora_variant
        and layer.base_layer.weight.data_ptr() in names
        and layer is not adapted.get_output_embeddings()
    }


def _has_more_than(layers: Iterable[lora.Linear], model: PreTrainedModel, adapted: PreTrainedModel) -> bool:
    """Whether `adapted` has a weight that is neither the model's own nor the A or B of one of `layers`."""
    factors = [side["default"].weight for layer in layers for side in (layer.lora_A, layer.lora_B)]
    known = {weight.data_ptr() for weight in [*model.parameters(), *factors]}
    return any(weight.data_ptr() not in known for weight in adapted.parameters())


@torch.no_grad()
def _merged_weight(layer: lora.Linear) -> Tensor:
    """In fp32. The product accumulates onto the weight: PEFT's `get_delta_weight` takes three more passes."""
    up, down = layer.lora_B["default"].weight.float(), layer.lora_A["default"].weight.float()
    factors = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
    return layer.base_layer.weight.to(torch.float32, copy=True).addmm_(*factors, alpha=layer.scaling["default"])


def _rounded_by_chance(weight: Tensor, chance: torch.Generator) -> Tensor:
    """bf16 is the upper half of fp32. The larger the lower half, the likelier that added noise carries out of it."""
    rounded = torch.empty(weight.shape, dtype=torch.bfloat16)
    noise = torch.randint(2**16, (min(weight.numel(), NOISE_VALUES),), generator=chance, dtype=torch.int32)
    sources, targets = weight.flatten().view(torch.int32), rounded.view(-1).view(torch.int16)
    for source, target in zip(sources.split(NOISE_VALUES), targets.split(NOISE_VALUES), strict=True):
        target.copy_((source + noise[: len(source)]) >> 16)
    return rounded


def _stored(tensor: Tensor, scratch: Path | None) -> Tensor:
    """A file is written in full before it is mapped, so a full disk is an error and not a crash."""
    tensor = tensor.contiguous()
    if scratch is None:
        return tensor
    file = scratch / uuid.uuid4().hex
    file.write_bytes(tensor.view(-1).view(torch.uint8).numpy().data)
    mapped = torch.from_file(str(file), shared=True, size=tensor.numel(), dtype=tensor.dtype)
    file.unlink()  # the space returns when the weight is let go, even after a kill
    return mapped.view(tensor.shape)
