"""Merges adapters, if need be with the weights on disk, so that a model larger than memory can be exported.

transformers maps a checkpoint's files, and reads a weight only when it is used. Writing to such a weight copies it
into memory. Given a `scratch` folder, each weight is first moved to a file there that is mapped for writing, and PEFT
merges in place.
"""

import copy
import uuid
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunewright.inference.weights import Weights
from tunewright.models.adapters import merged
from tunewright.models.quantization import dequantised, is_quantised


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


def merge(model: PreTrainedModel, adapter: Path | None, dtype: torch.dtype, scratch: Path | None) -> PreTrainedModel:
    changes_dtype = model.dtype != dtype
    if adapter:
        _store_weights(model, torch.float32 if changes_dtype else None, scratch)  # so the sum is rounded only once
        model = merged(model, adapter)
    if changes_dtype and model.dtype != dtype:
        _store_weights(model, dtype, scratch)
    return model


def _store_weights(model: nn.Module, dtype: torch.dtype | None, scratch: Path | None) -> None:
    for weight in model.parameters():
        weight.data = _stored(weight.data.to(dtype or weight.dtype), scratch)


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
